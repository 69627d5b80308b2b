"""Kanana-V's vision tower and abstractor, and Llama's layer with a packed forward pass."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.vision_utils import get_vision_position_ids

from omniweave.modeling.attention_kernels import Segments, to_device
from omniweave.modeling.elementwise import rms_norm
from omniweave.modeling.kanana_v.configuration import KananaVProjectorConfig, KananaVVisionConfig
from omniweave.modeling.kernels import specialise
from omniweave.modeling.layers import PatchProjection, packed_attention, vision_block
from omniweave.modeling.linear import LowRankMap, apply_map
from omniweave.modeling.mlp import gated_mlp

Grids = Sequence[tuple[int, ...]]


class KananaVDecoderLayer(LlamaDecoderLayer):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "layout" not in kwargs:
            return super().forward(hidden_states, *args, **kwargs)
        rows = packed_attention(self, hidden_states, kwargs["position_embeddings"], kwargs["layout"], kwargs["kept"])
        normed = rms_norm(self.post_attention_layernorm, rows)
        return rows + gated_mlp(self.mlp, normed, recompute=self.gradient_checkpointing and self.training), None


class KananaVVisionBlock(qwen2_vl.Qwen2VLVisionBlock):
    def forward(self, hidden_states: Tensor, segments: Segments | None = None, **kwargs: Any) -> Tensor:
        if segments is None:
            return super().forward(hidden_states, **kwargs)
        mlp = self.mlp.fc1, self.mlp.act, self.mlp.fc2
        return vision_block(self, mlp, hidden_states, kwargs["position_embeddings"], segments)


class KananaVVisionModel(qwen2_vl.Qwen2VLPreTrainedModel):
    """Qwen2-VL's ViT, with no merger and no final norm."""

    config: KananaVVisionConfig
    config_class = KananaVVisionConfig
    input_modalities = ("image",)
    _input_embed_layer = "patch_embed"
    _no_split_modules = ["KananaVVisionBlock"]

    def __init__(self, config: KananaVVisionConfig) -> None:
        super().__init__(config)
        sizes = config.patch_size, config.temporal_patch_size, config.in_channels, config.embed_dim
        self.patch_embed = qwen2_vl.PatchEmbed(*sizes)
        self.rotary_emb = qwen2_vl.Qwen2VLVisionRotaryEmbedding(config)
        self.blocks = nn.ModuleList(KananaVVisionBlock(config) for _ in range(config.depth))
        self.post_init()
        specialise(self.patch_embed.proj, PatchProjection)

    def forward(self, patches: Tensor, grids: Grids, depth: int, packed: bool) -> Tensor:
        """The hidden state after `depth` blocks. Unless `packed`, attention is the config's implementation."""
        segments = Segments.bidirectional(np.prod(grids, axis=1))
        positions = get_vision_position_ids(torch.tensor(grids), self.config.spatial_merge_size).numpy()
        rows = self.patch_embed(patches)
        angles = self.rotary_emb(rows, to_device(positions, rows.device))
        bounds = segments.tensor("query_bounds", rows.device)
        for block in self.blocks[:depth]:
            rows = block(rows, cu_seqlens=bounds, position_embeddings=angles, segments=segments if packed else None)
        return rows


class _Pointwise(nn.Conv2d):
    """A 1x1 convolution on (pixels, channels)."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_map(LowRankMap(self.weight.flatten(1)), input, self.bias)


class _ConvNorm(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.bn = nn.LayerNorm(conv.out_channels, eps=1e-5)

    def forward(self, rows: Tensor, grids: Grids) -> Tensor:
        if isinstance(self.conv, _Pointwise):
            return self.bn(self.conv(rows))
        return self.bn(torch.cat([_as_rows(self.conv(image)) for image in _as_images(rows, grids)]))


class _SqueezeExcite(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = _Pointwise(width, inner, 1), _Pointwise(inner, width, 1)

    def forward(self, rows: Tensor, grids: Grids) -> Tensor:
        images = rows.split([math.prod(grid) for grid in grids])
        gates = self.fc2(F.silu(self.fc1(torch.stack([image.mean(0) for image in images])))).sigmoid()
        return torch.cat([image * gate for image, gate in zip(images, gates, strict=True)])


class _Bottleneck(nn.Module):
    """RegNet's block. The pixels of all images are rows of one matrix, and no image sees another."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1 = _ConvNorm(_Pointwise(inputs, width, 1, bias=False))
        self.conv2 = _ConvNorm(nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False))
        self.se = _SqueezeExcite(width, round(inputs / 4))
        self.conv3 = _ConvNorm(_Pointwise(width, width, 1, bias=False))
        self.downsample = _ConvNorm(_Pointwise(inputs, width, 1, bias=False)) if inputs != width else None

    def forward(self, rows: Tensor, grids: Grids) -> Tensor:
        shortcut = rows if self.downsample is None else self.downsample(rows, grids)
        rows = F.silu(self.conv2(F.silu(self.conv1(rows, grids)), grids))
        return F.silu(self.conv3(self.se(rows, grids), grids) + shortcut)


class KananaVAbstractor(nn.Module):
    """The dynamic C-Abstractor.

    It reads each image's patches as a raster although they come in merge-window order. The weights were trained on
    that shuffled grid, so it must not be corrected.
    """

    def __init__(self, config: KananaVProjectorConfig) -> None:
        super().__init__()
        self.merge_size, self.table_side = config.merge_size, math.isqrt(config.pos_emb_size)
        width, merged = config.encoder_hidden_size, config.merge_size**2
        self.pos_emb = nn.Parameter(torch.empty(1, self.table_side**2, width)) if config.pos_emb else None
        self.prenorm = nn.LayerNorm(width, eps=1e-6) if config.prenorm else None

        def stage(inputs: int) -> nn.ModuleDict:
            widths = [inputs] + [config.hidden_size] * (config.depth - 1)
            return nn.ModuleDict({f"b{n + 1}": _Bottleneck(widths[n], config.hidden_size) for n in range(config.depth)})

        self.net = nn.ModuleList(
            [stage(width), nn.PixelUnshuffle(config.merge_size), stage(merged * config.hidden_size)]
        )
        output = config.output_hidden_size
        self.readout = nn.Sequential(nn.Linear(config.hidden_size if config.depth else merged * width, output))
        for _ in range(config.mlp_depth - 1):
            self.readout.extend([nn.SiLU(), nn.Linear(output, output)])  # type: ignore[arg-type]

    def forward(self, rows: Tensor, grids: Grids) -> Tensor:
        first_stage: Any = self.net[0]
        second_stage: Any = self.net[2]
        rows = rows if self.prenorm is None else self.prenorm(rows)
        if self.pos_emb is not None:
            tables = {grid: self._position_table(self.pos_emb, grid) for grid in set(grids)}
            rows = rows + torch.cat([tables[grid] for grid in grids])
        for block in first_stage.values():
            rows = block(rows, grids)
        rows = torch.cat([_as_rows(self.net[1](image)) for image in _as_images(rows, grids)])
        grids = [(1, height // self.merge_size, width // self.merge_size) for _, height, width in grids]
        for block in second_stage.values():
            rows = block(rows, grids)
        return self.readout(rows)

    def _position_table(self, table: Tensor, grid: tuple[int, ...]) -> Tensor:
        if grid[1:] == (self.table_side, self.table_side):
            return table[0]
        (square,) = _as_images(table[0].float(), [(1, self.table_side, self.table_side)])
        return _as_rows(F.interpolate(square, grid[1:], mode="bicubic", antialias=True)).to(table.dtype)


def _as_images(rows: Tensor, grids: Grids) -> list[Tensor]:
    """(1, channels, height, width) for each image."""
    images = rows.split([math.prod(grid) for grid in grids])
    return [image.unflatten(0, grid).permute(0, 3, 1, 2) for image, grid in zip(images, grids, strict=True)]


def _as_rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)

"""The packed forward pass of the layers that the models share with each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from omniweave.modeling.attention import attention
from omniweave.modeling.attention_kernels import Segments
from omniweave.modeling.batch import Layout
from omniweave.modeling.elementwise import rms_norm, rotary, swiglu
from omniweave.modeling.kernels import is_bare
from omniweave.modeling.linear import LowRankMap, apply_map, project

_CPU_MLP_ROWS = 1024


def packed_attention(
    layer: Any, rows: Tensor, angles: tuple[Tensor, Tensor], layout: Layout, kept: list[Any]
) -> Tensor:
    """The first half of a pre-norm decoder layer, residual included."""
    return rows + self_attention(layer.self_attn, rms_norm(layer.input_layernorm, rows), angles, layout, kept)


def self_attention(
    block: Any, normed: Tensor, angles: tuple[Tensor, Tensor] | None, layout: Layout, kept: list[Any]
) -> Tensor:
    q, k, v = (
        project(each, normed).unflatten(1, (-1, block.head_dim)) for each in (block.q_proj, block.k_proj, block.v_proj)
    )
    if hasattr(block, "q_norm"):
        q, k = rms_norm(block.q_norm, q), rms_norm(block.k_norm, k)
    if angles is not None:
        q, k = rotary(q, *angles), rotary(k, *angles)
    return project(block.o_proj, attention(q, k, v, layout.segments, block.scaling, layout.shard, kept))


def in_runs(mlp: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """On CPU, runs of rows keep the wide temporaries small, and give the matrix library the same shapes each time."""
    return (
        torch.cat([mlp(run) for run in rows.split(_CPU_MLP_ROWS)])
        if rows.is_cpu and len(rows) > _CPU_MLP_ROWS
        else mlp(rows)
    )


def gated_mlp(mlp: Any, rows: Tensor) -> Tensor:
    if not is_bare(mlp) or not isinstance(getattr(mlp, "act_fn", None), nn.SiLU | SiLUActivation):
        return mlp(rows)
    return in_runs(
        lambda run: project(mlp.down_proj, swiglu(project(mlp.gate_proj, run), project(mlp.up_proj, run))), rows
    )


def vision_block(
    block: Any,
    mlp: tuple[nn.Module, nn.Module, nn.Module],
    rows: Tensor,
    angles: tuple[Tensor, Tensor],
    segments: Segments,
) -> Tensor:
    """A ViT block whose attention, within each image or group of frames, is one call for all of them."""
    attn, (widen, activation, narrow) = block.attn, mlp
    q, k, v = project(attn.qkv, block.norm1(rows)).unflatten(1, (3, attn.num_heads, -1)).unbind(1)
    rows = rows + project(attn.proj, attention(rotary(q, *angles), rotary(k, *angles), v, segments, attn.scaling))
    return rows + project(narrow, activation(project(widen, block.norm2(rows))))


class PatchProjection(nn.Conv3d):
    """A convolution over exactly one patch is a matrix product, and much faster as one."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_map(LowRankMap(self.weight.flatten(1)), input.flatten(1), self.bias)[..., None, None, None]

"""The packed forward pass of the layers that the models share with each other."""

from typing import Any

from torch import Tensor, nn

from omniweave.modeling.attention import attention
from omniweave.modeling.attention_kernels import Segments
from omniweave.modeling.batch import Layout
from omniweave.modeling.elementwise import rms_norm, rotary
from omniweave.modeling.linear import LowRankMap, apply_map, project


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

"""Attention within the samples of a pack. Shared prefixes and context parallelism differ only in `Segments`."""

from typing import Any

import torch
from torch import Tensor

from omniweave.modeling.attention_kernels import Segments, kernel_for
from omniweave.modeling.context_parallel import Shard
from omniweave.modeling.kernels import compute_dtype


def _keys_and_values(k: Tensor, v: Tensor, segments: Segments, shard: Shard | None) -> tuple[Tensor, ...]:
    if segments.key_rows is None:
        return k, v
    both = torch.stack([k, v], 1)
    both = both if shard is None else shard.gather(both)
    return both.index_select(0, segments.tensor("key_rows", k.device)).unbind(1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        scale: float,
        shard: Shard | None,
        kept: list[Any],
    ) -> Tensor:
        kernel = kernel_for(q.device, q.dtype, q.shape[-1], segments.causal)
        if not kept:
            keys, values = _keys_and_values(k, v, segments, shard)
            kept += kernel.forward(q, keys, values, segments, scale)
        # Only this rank's keys are saved, and the others' are fetched again, so memory falls with the group's size.
        ctx.save_for_backward(q, k, v, *kept)
        ctx.settings = kernel, segments, scale, shard
        return kept[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        q, k, v, *saved = ctx.saved_tensors
        kernel, segments, scale, shard = ctx.settings
        keys = _keys_and_values(k, v, segments, shard)
        grad_q, grad_k, grad_v = kernel.backward(grad.contiguous(), q, *keys, saved, segments, scale)
        del keys
        if segments.key_rows is not None:
            rows = len(k) if shard is None else shard.size * shard.slots
            both = k.new_zeros(rows, 2, *k.shape[1:], dtype=torch.float32)
            for index, each in enumerate((grad_k, grad_v)):
                both[:, index].index_add_(0, segments.tensor("key_rows", k.device), each.float())
            both = both.to(k.dtype)
            grad_k, grad_v = (both if shard is None else shard.scatter_sum(both)[: len(k)]).unbind(1)
        return grad_q, grad_k, grad_v, None, None, None, None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    shard: Shard | None = None,
    kept: list[Any] | None = None,
) -> Tensor:
    """(rows, heads, size) in, (rows, heads * size) out.

    `kept` starts empty and receives the result. A checkpoint replays its layer with the same list, and so repeats
    neither the attention nor its communication.
    """
    dtype = compute_dtype(v)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return _Attention.apply(q, k, v, segments, scale, shard, [] if kept is None else kept).flatten(1)

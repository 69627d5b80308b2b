"""Causal attention as plain products, a block of queries at a time, for processors on which oneDNN is faster.

torch's own CPU kernel multiplies with MKL, and skips no masked keys within 512 of the diagonal. Sizes are rounded up,
since oneDNN builds and keeps a kernel of half a megabyte for each shape. Tensors are one segment's (rows, heads, size).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omniweave.modeling.kernels import onednn_times

_BLOCK_SIZES = 128, 64, 32
_MOST_SCORES = 2**21


def _rounded_keys(count: int) -> int:
    """One of four sizes between two powers of two."""
    return count + -count % max(64, 1 << max(0, count.bit_length() - 3))


class _Block(NamedTuple):
    """Some queries' heads that share one head of keys. They are the rows of one product."""

    queries: slice
    heads: slice
    size: int
    key_head: int
    keys: slice

    def take(self, rows: Tensor) -> Tensor:
        own = rows[self.queries, self.heads]
        return F.pad(own, (0, 0, 0, 0, 0, self.size - len(own))).flatten(0, 1)

    def put(self, rows: Tensor, values: Tensor) -> None:
        own = rows[self.queries, self.heads]
        own.copy_(values.unflatten(0, (self.size, -1))[: len(own)])


class CausalBlocks:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        self.q, self.key_count, self.scale = q, len(k), scale
        group = q.shape[1] // k.shape[1]
        fitting = (size for size in _BLOCK_SIZES if 3 * size <= len(q) and size * group * len(k) <= _MOST_SCORES)
        self.size, self.earlier = next(fitting, _BLOCK_SIZES[-1]), len(k) - len(q)
        padding = _rounded_keys(len(k) + -len(q) % self.size) - len(k)
        self.k, self.v = (F.pad(each.transpose(0, 1), (0, 0, 0, padding)).contiguous() for each in (k * scale, v))

    def _weights(self) -> Iterator[tuple[_Block, Tensor, Tensor]]:
        """Each block with its queries and its attention weights."""
        size, group = self.size, self.q.shape[1] // len(self.k)
        future = self.q.new_full((size, size), -torch.inf).triu_(1)[:, None]
        # The largest block comes first, so that each fits in the memory that the last one freed.
        for start in reversed(range(0, len(self.q), size)):
            first, keys = self.earlier + start, slice(_rounded_keys(self.earlier + start + size))
            for head in range(len(self.k)):
                block = _Block(slice(start, start + size), slice(head * group, (head + 1) * group), size, head, keys)
                scores = onednn_times(queries := block.take(self.q), self.k[head, keys])
                scores.view(size, group, -1)[:, :, first : first + size] += future
                scores[:, first + size :] = -torch.inf
                yield block, queries, torch.softmax(scores, -1, out=scores)

    def forward(self, out: Tensor) -> None:
        for block, _, weights in self._weights():
            block.put(out, onednn_times(weights, self.v[block.key_head, block.keys].T))

    def backward(self, grad: Tensor, grad_q: Tensor) -> tuple[Tensor, Tensor]:
        """Fills in `grad_q`, and returns the gradients of the keys and the values."""
        grad_k, grad_v = self.k.new_zeros(2, *self.k.mT.shape)
        for block, queries, weights in self._weights():
            head, keys, own = block.key_head, block.keys, block.take(grad)
            scores = onednn_times(own, self.v[head, keys])
            torch.ops.aten._softmax_backward_data(scores, weights, -1, scores.dtype, grad_input=scores)
            block.put(grad_q, onednn_times(scores, self.k[head, keys].T))
            grad_k[head, :, keys] += onednn_times(queries.T, scores.T)
            grad_v[head, :, keys] += onednn_times(own.T, weights.T)
        return grad_k.mul_(self.scale).permute(2, 0, 1)[: self.key_count], grad_v.permute(2, 0, 1)[: self.key_count]

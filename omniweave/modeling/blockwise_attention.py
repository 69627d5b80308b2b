"""Causal attention as plain products, a block of queries at a time, for processors on which oneDNN is faster.

torch's own CPU kernel multiplies with MKL, and skips no masked keys within 512 of the diagonal. Sizes are rounded up,
since oneDNN builds a kernel for each shape. Tensors are one segment's (rows, heads, size).
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from omniweave.modeling.kernels import onednn_times

_QUERY_STEP, _KEY_STEP = 32, 64
_MOST_QUERIES, _MOST_SCORES = 128, 2**22


def _by_key_head(rows: Tensor, key_heads: int, length: int) -> Tensor:
    """(key heads, length x heads per key head, size): the queries that share keys are rows of one product."""
    padded = F.pad(rows, (0, 0, 0, 0, 0, length - len(rows)))
    return padded.unflatten(1, (key_heads, -1)).transpose(0, 1).reshape(key_heads, -1, rows.shape[2]).contiguous()


class CausalBlocks:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        self.shape, self.key_count, self.scale = q.shape, len(k), scale
        self.key_heads, self.group = k.shape[1], q.shape[1] // k.shape[1]
        self.length = len(q) + -len(q) % _QUERY_STEP
        self.earlier = len(k) - len(q)
        self.q = _by_key_head(q * scale, self.key_heads, self.length)
        self.k, self.v = (_by_key_head(each, self.key_heads, self._keys_for(self.length)) for each in (k, v))

    def _keys_for(self, queries: int) -> int:
        return self.earlier + queries + -(self.earlier + queries) % _KEY_STEP

    def _weights(self) -> Iterator[tuple[int, slice, slice, Tensor]]:
        """A key head, a block's rows, the keys that it can see, and its attention weights."""
        fitting = _MOST_SCORES // (self.group * self.key_count) // _QUERY_STEP * _QUERY_STEP
        size = min(_MOST_QUERIES, max(_QUERY_STEP, fitting))
        future = self.q.new_full((size, size + _KEY_STEP), -torch.inf).triu_(1)[:, None]
        for head in range(self.key_heads):
            for start in range(0, self.length, size):
                stop = min(start + size, self.length)
                rows, keys = slice(start * self.group, stop * self.group), slice(self._keys_for(stop))
                scores = onednn_times(self.q[head, rows], self.k[head, keys])
                recent = scores.view(stop - start, self.group, -1)[:, :, self.earlier + start :]
                recent += future[: stop - start, :, : recent.shape[2]]
                yield head, rows, keys, torch.softmax(scores, -1, out=scores)

    def _as_queries(self, by_head: Tensor) -> Tensor:
        return by_head.unflatten(1, (-1, self.group)).transpose(0, 1)[: self.shape[0]].reshape(self.shape)

    def forward(self) -> Tensor:
        out = torch.empty_like(self.q)
        for head, rows, keys, weights in self._weights():
            out[head, rows] = onednn_times(weights, self.v[head, keys].T)
        return self._as_queries(out)

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad, grad_q = _by_key_head(grad, self.key_heads, self.length), torch.empty_like(self.q)
        grad_k, grad_v = self.k.new_zeros(2, *self.k.mT.shape)
        for head, rows, keys, weights in self._weights():
            scores = onednn_times(grad[head, rows], self.v[head, keys])
            torch.ops.aten._softmax_backward_data(scores, weights, -1, scores.dtype, grad_input=scores)
            grad_q[head, rows] = onednn_times(scores, self.k[head, keys].T)
            grad_k[head, :, keys] += onednn_times(self.q[head, rows].T, scores.T)
            grad_v[head, :, keys] += onednn_times(grad[head, rows].T, weights.T)
        grad_k, grad_v = (each.permute(2, 0, 1)[: self.key_count] for each in (grad_k, grad_v))
        return self._as_queries(grad_q).mul_(self.scale), grad_k, grad_v

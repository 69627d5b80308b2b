"""Variable-length attention as a forward and a backward kernel, for each kind of device.

Tensors are (rows, heads, size), with fewer key heads than query heads allowed. In a causal segment the queries
are the last of its keys.
"""

import functools
import importlib.util
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right

from omniweave.modeling.blockwise_attention import CausalBlocks
from omniweave.modeling.kernels import prefers_onednn

_aten = torch.ops.aten


@dataclass
class Segments:
    """Which keys each run of queries attends to. Host arrays, so that no kernel waits for the device."""

    query_bounds: np.ndarray
    key_bounds: np.ndarray
    causal: bool
    key_rows: np.ndarray | None = None  # the keys of all segments, as rows of the keys given; None for all in order
    _on_device: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def bidirectional(cls, lengths: np.ndarray) -> "Segments":
        bounds = np.r_[0, np.cumsum(lengths)]
        return cls(bounds, bounds, causal=False)

    def tensor(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._on_device:
            self._on_device[name, device] = to_device(getattr(self, name).astype(np.int32), device)
        return self._on_device[name, device]

    def spans(self) -> Iterator[tuple[slice, slice]]:
        queries, keys = (itertools.pairwise(bounds.tolist()) for bounds in (self.query_bounds, self.key_bounds))
        return zip(itertools.starmap(slice, queries), itertools.starmap(slice, keys), strict=True)

    def varlen_arguments(self, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
        longest = int(np.diff(self.query_bounds).max()), int(np.diff(self.key_bounds).max())
        return self.tensor("query_bounds", device), self.tensor("key_bounds", device), *longest


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _heads_first(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]


def _rows_first(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)


class Kernel:
    """SDPA segment by segment, computed again for the backward pass: for devices and dtypes with nothing better."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, ...]:
        """The output, then whatever else `backward` needs."""
        outputs = []
        for queries, keys in segments.spans():
            query = _heads_first(q[queries])
            key, value = (_heads_first(each[keys]).repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
            mask = causal_lower_right(query.shape[2], key.shape[2]) if segments.causal else None
            outputs.append(_rows_first(F.scaled_dot_product_attention(query, key, value, mask, scale=scale)))
        return (torch.cat(outputs),)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Any, segments: Segments, scale: float
    ) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            q, k, v = (each.detach().requires_grad_() for each in (q, k, v))
            return torch.autograd.grad(self.forward(q, k, v, segments, scale), (q, k, v), grad)


class _CpuKernel(Kernel):
    """The operator behind SDPA on CPU. It skips masked keys only 512 at a time, and aligns its mask at the top left."""

    _RUN, _SHORT = 128, 768

    def _calls(self, segments: Segments, like: Tensor) -> Iterator[tuple[slice, slice, dict[str, Any], bool]]:
        """Queries, keys, the operator's masking, and whether the call adds to the one before it."""
        for queries, keys in segments.spans():
            count = queries.stop - queries.start
            own = keys.stop - count
            if segments.causal and keys.stop - keys.start <= self._SHORT:
                cuts = np.linspace(0, count, max(1, round(count / self._RUN)) + 1).astype(int).tolist()
                for start, stop in itertools.pairwise(cuts):
                    seen = own - keys.start + start
                    mask = like.new_full((stop - start, seen + stop - start), -torch.inf).triu_(seen + 1)
                    run = slice(queries.start + start, queries.start + stop)
                    yield run, slice(keys.start, own + stop), {"is_causal": False, "attn_mask": mask}, False
            elif not segments.causal or own == keys.start:
                yield queries, keys, {"is_causal": segments.causal}, False
            else:
                yield queries, slice(own, keys.stop), {"is_causal": True}, False
                yield queries, slice(keys.start, own), {"is_causal": False}, True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, ...]:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))
        for queries, keys, masking, adds in self._calls(segments, q):
            inputs = map(_heads_first, (q[queries], k[keys], v[keys]))
            results = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, scale=scale, **masking)
            part, part_lse = map(_rows_first, results)
            if adds:
                part = out[queries].lerp(part, (part_lse - lse[queries]).sigmoid()[..., None].to(part.dtype))
                part_lse = torch.logaddexp(part_lse, lse[queries])
            out[queries], lse[queries] = part, part_lse
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Any, segments: Segments, scale: float
    ) -> tuple[Tensor, ...]:
        out, lse = saved
        grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        for queries, keys, masking, adds in self._calls(segments, q):
            inputs = map(_heads_first, (grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]))
            grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, 0.0, scale=scale, **masking)
            part, for_keys, for_values = map(_rows_first, grads)
            grad_q[queries] = part.add_(grad_q[queries]) if adds else part
            grad_k[keys] += for_keys
            grad_v[keys] += for_values
        return grad_q, grad_k, grad_v


class _BlockwiseKernel(Kernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, ...]:
        out = q.new_empty(q.shape)
        for queries, keys in segments.spans():
            CausalBlocks(q[queries], k[keys], v[keys], scale).forward(out[queries])
        return (out,)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Any, segments: Segments, scale: float
    ) -> tuple[Tensor, ...]:
        grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        for queries, keys in segments.spans():
            blocks = CausalBlocks(q[queries], k[keys], v[keys], scale)
            grad_k[keys], grad_v[keys] = blocks.backward(grad[queries], grad_q[queries])
        return grad_q, grad_k, grad_v


class _TorchVarlenKernel(Kernel):
    """The operators behind `torch.nn.attention.varlen`, which take grouped heads in every supported torch."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, ...]:
        bounds = segments.varlen_arguments(q.device)
        return _aten._flash_attention_forward(q, k, v, *bounds, 0.0, segments.causal, False, scale=scale)[:4]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Any, segments: Segments, scale: float
    ) -> tuple[Tensor, ...]:
        out, lse, *random_state = saved
        bounds = segments.varlen_arguments(q.device)
        return _aten._flash_attention_backward(
            grad, q, k, v, out, lse, *bounds, 0.0, segments.causal, *random_state, scale=scale
        )


class _FlashAttnKernel(Kernel):
    def __init__(self) -> None:
        self.interface = importlib.import_module("flash_attn.flash_attn_interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, ...]:
        bounds = segments.varlen_arguments(q.device)
        return self.interface._flash_attn_varlen_forward(q, k, v, *bounds, 0.0, scale, segments.causal)[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Any, segments: Segments, scale: float
    ) -> tuple[Tensor, ...]:
        grads = tuple(each.new_empty(each.shape) for each in (q, k, v))
        bounds = segments.varlen_arguments(q.device)
        plain = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}
        deterministic = torch.are_deterministic_algorithms_enabled()
        self.interface._flash_attn_varlen_backward(
            grad, q, k, v, *saved, *grads, *bounds, 0.0, scale, segments.causal, **plain, deterministic=deterministic
        )
        return grads


@functools.cache
def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int, causal: bool) -> Kernel:
    if device.type == "cpu":
        # With no keys to skip, or with narrow heads, torch's kernel is as fast.
        return _BlockwiseKernel() if causal and head_size >= 64 and prefers_onednn(device, dtype) else _CpuKernel()
    is_half = dtype in (torch.bfloat16, torch.float16)
    if device.type == "cuda" and is_half and head_size % 8 == 0 and torch.cuda.get_device_capability(device)[0] >= 8:
        return _FlashAttnKernel() if importlib.util.find_spec("flash_attn_2_cuda") else _TorchVarlenKernel()
    return Kernel()

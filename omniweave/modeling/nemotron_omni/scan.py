"""Mamba-2's convolution and scan within the samples of a pack.

With mamba_ssm and causal_conv1d installed, CUDA runs their kernels. The plain versions cut each sample into chunks
of its own, so nothing is padded or masked, and one chunk's temporaries stay in the processor's cache.
"""

import functools
import importlib.util
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omniweave.modeling.attention_kernels import to_device

_CPU_CHUNK, _DEVICE_CHUNK = 64, 256  # a GPU would wait for the launches of small ones
_LEAST_LOG_DECAY = -50.0  # nothing beside float32's rounding, and products with subnormal numbers are slow


@dataclass
class Sequences:
    """The boundaries of the samples among the tokens."""

    bounds: np.ndarray
    _numbers: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    def spans(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.bounds.tolist())))

    def chunks(self, size: int) -> list[tuple[slice, bool]]:
        """Each with whether its sample goes on after it."""
        return [
            (slice(start, min(start + size, span.stop)), start + size < span.stop)
            for span in self.spans()
            for start in range(span.start, span.stop, size)
        ]

    def numbers(self, device: torch.device) -> Tensor:
        """The kernels' `seq_idx`."""
        if device not in self._numbers:
            lengths = np.diff(self.bounds)
            self._numbers[device] = to_device(np.arange(len(lengths), dtype=np.int32).repeat(lengths), device)[None]
        return self._numbers[device]


@functools.cache
def _kernel(device_type: str, module: str, name: str) -> Any:
    is_there = device_type == "cuda" and importlib.util.find_spec(module.partition(".")[0])
    return getattr(importlib.import_module(module), name) if is_there else None


def _convolved(rows: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    result = torch.addcmul(bias, rows, taps[0])
    for lag in range(1, len(taps)):
        result[lag:].addcmul_(rows[:-lag], taps[lag])
    return result


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor, bias: Tensor, spans: list[slice]) -> Tensor:
        ctx.save_for_backward(rows, taps, bias)
        ctx.spans, result = spans, rows.new_empty(rows.shape)
        for span in spans:
            result[span] = F.silu(_convolved(rows[span], taps, bias), inplace=True)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        rows, taps, bias = ctx.saved_tensors
        grad_rows, grad_taps, grad_bias = rows.new_empty(rows.shape), torch.zeros_like(taps), torch.zeros_like(bias)
        for span in ctx.spans:
            own = rows[span]
            pre = _convolved(own, taps, bias)
            grad_pre = torch.ops.aten.silu_backward(grad[span].to(pre.dtype), pre)
            grad_own = torch.mul(grad_pre, taps[0], out=pre)
            for lag in range(1, len(taps)):
                grad_own[:-lag].addcmul_(grad_pre[lag:], taps[lag])
            grad_rows[span] = grad_own
            if any(ctx.needs_input_grad[1:]):
                grad_bias += grad_pre.sum(0)
                for lag in range(min(len(taps), len(own))):
                    grad_taps[lag] += (grad_pre[lag:] * own[: len(own) - lag]).sum(0)
        return grad_rows, grad_taps, grad_bias, None


def causal_convolution(rows: Tensor, weight: Tensor, bias: Tensor | None, sequences: Sequences) -> Tensor:
    """SiLU of a depthwise convolution of (tokens, channels) with (channels, width)."""
    kernel = _kernel(rows.device.type, "causal_conv1d", "causal_conv1d_fn")
    if kernel and rows.shape[1] % 8 == 0 and 2 <= weight.shape[1] <= 4:
        channels_first = rows.contiguous()[None].mT
        return kernel(channels_first, weight, bias, seq_idx=sequences.numbers(rows.device), activation="silu")[0].T
    taps = weight.float().T.flip(0).contiguous()
    return _Convolution.apply(
        rows, taps, torch.zeros_like(taps[0]) if bias is None else bias.float(), sequences.spans()
    )


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp(_LEAST_LOG_DECAY, 0).exp_()


class _Chunk:
    """What both passes compute for a chunk. A state is (groups, state size, heads in a group x head size)."""

    def __init__(self, span: slice, x: Tensor, steps: Tensor, logs: Tensor, b: Tensor, c: Tensor) -> None:
        self.x, self.steps = x[span].float(), steps[span, :, None]
        self.b, self.c = (each[span].float().transpose(0, 1) for each in (b, c))
        self.inputs = self.x * self.steps
        elapsed = logs[span].T.cumsum(1)
        self.since_start, self.until_end = (_decay(each).T[..., None] for each in (elapsed, elapsed[:, -1:] - elapsed))
        self.decays = _decay(elapsed[:, :, None] - elapsed[:, None]).unflatten(0, (len(self.b), -1))
        self.scores = (self.c @ self.b.mT).tril_()[:, None]

    def mixing(self) -> Tensor:
        """(heads, tokens, tokens): how much of each input is in each output."""
        return (self.decays * self.scores).flatten(0, 1)

    def by_group(self, heads: Tensor) -> Tensor:
        return heads.reshape(len(heads), len(self.b), -1).transpose(0, 1)

    def by_head(self, groups: Tensor) -> Tensor:
        return groups.transpose(0, 1).reshape(self.x.shape)

    def state_heads(self, state: Tensor) -> Tensor:
        return state.unflatten(2, (-1, self.x.shape[2]))

    def carried(self, state: Tensor) -> Tensor:
        """What is left of a state at the chunk's end."""
        return (self.state_heads(state) * self.since_start[-1].view(len(state), 1, -1, 1)).flatten(2)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: list[tuple[slice, bool]], skip: Tensor, *inputs: Tensor) -> Tensor:
        result, state = inputs[0].new_empty(inputs[0].shape), None
        states: list[Tensor | None] = []
        for span, goes_on in chunks:
            states += [state] if any(ctx.needs_input_grad) else []
            chunk = _Chunk(span, *inputs)
            y = (chunk.x * skip[:, None]).add_((chunk.mixing() @ chunk.inputs.transpose(0, 1)).transpose(0, 1))
            result[span] = y if state is None else y.addcmul_(chunk.by_head(chunk.c @ state), chunk.since_start)
            if goes_on:
                added = chunk.b.mT, chunk.by_group(chunk.inputs.mul_(chunk.until_end))
                state = torch.bmm(*added) if state is None else chunk.carried(state).baddbmm_(*added)
            else:
                state = None
        ctx.save_for_backward(skip, *inputs, *states)
        ctx.chunks = chunks
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        skip, *saved = ctx.saved_tensors
        inputs, states = saved[:5], saved[5:]
        grads, grad_skip, grad_state = [each.new_empty(each.shape) for each in inputs], torch.zeros_like(skip), None
        with torch.autocast(grad.device.type, enabled=False):
            for (span, _), state in zip(reversed(ctx.chunks), reversed(states), strict=True):
                chunk, grad_y = _Chunk(span, *inputs), grad[span].float()
                (grad_inputs, *others), grad_state = _chunk_backward(chunk, grad_y, state, grad_state)
                grad_steps = (grad_inputs * chunk.x).sum(2)
                grad_x = (grad_y * skip[:, None]).addcmul_(grad_inputs, chunk.steps)
                for total, own in zip(grads, (grad_x, grad_steps, *others), strict=True):
                    total[span] = own
                if ctx.needs_input_grad[1]:
                    grad_skip += (grad_y * chunk.x).sum((0, 2))
        return None, grad_skip, *grads


def _chunk_backward(
    chunk: _Chunk, grad: Tensor, state: Tensor | None, grad_next: Tensor | None
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """The gradients of the scaled inputs, the log decays, B and C; and that of the state which the chunk received."""
    grad_inputs = (chunk.mixing().mT @ grad.transpose(0, 1)).transpose(0, 1)
    pairs = (grad.transpose(0, 1) @ chunk.inputs.permute(1, 2, 0)).view_as(chunk.decays).mul_(chunk.decays)
    grad_scores = pairs.sum(1).tril_()
    grad_b, grad_c = grad_scores.mT @ chunk.c, grad_scores @ chunk.b
    # A token's own input does not decay, and would only add rounding to this difference.
    pairs = pairs.mul_(chunk.scores.tril(-1)).flatten(0, 1)
    grad_elapsed, grad_state = (pairs.sum(2) - pairs.sum(1)).T, None
    if state is not None:
        grad_read = grad * chunk.since_start
        grad_elapsed += (grad_read * chunk.by_head(chunk.c @ state)).sum(2)
        grad_c.baddbmm_(chunk.by_group(grad_read), state.mT)
        grad_state = chunk.c.mT @ chunk.by_group(grad_read)
    grad_logs = grad_elapsed.flip(0).cumsum(0).flip(0)
    if grad_next is not None:
        grad_written = chunk.by_head(chunk.b @ grad_next).mul_(chunk.until_end)
        grad_logs[1:] += (grad_written * chunk.inputs).sum(2).cumsum(0)[:-1]
        grad_b.baddbmm_(chunk.by_group(chunk.inputs * chunk.until_end), grad_next.mT)
        grad_inputs = grad_written.add_(grad_inputs)
        if state is not None and grad_state is not None:
            carried = chunk.carried(grad_next)
            grad_state += carried
            grad_logs += chunk.state_heads(carried.mul_(state).sum(1, keepdim=True)).sum(3).flatten()
    return (grad_inputs, grad_logs, grad_b.transpose(0, 1), grad_c.transpose(0, 1)), grad_state


def scan(
    x: Tensor, steps: Tensor, rates: Tensor, b: Tensor, c: Tensor, skip: Tensor, sequences: Sequences, kernel_chunk: int
) -> Tensor:
    """Each head's `state = exp(step * rate) * state + step * outer(b, x)` and `y = c @ state + skip * x`.

    `x` is (tokens, heads, size), `b` and `c` are (tokens, groups, state size). `steps`, which is (tokens, heads),
    `rates` and `skip` are float32.
    """
    kernel = _kernel(x.device.type, "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    if kernel and x.dtype != torch.float32:  # Triton would round float32 products to TF32
        numbers = sequences.numbers(x.device)
        return kernel(x[None], steps[None], rates, b[None], c[None], kernel_chunk, D=skip, seq_idx=numbers)[0]
    with torch.autocast(x.device.type, enabled=False):
        chunks = sequences.chunks(_CPU_CHUNK if x.is_cpu else _DEVICE_CHUNK)
        return _Scan.apply(chunks, skip, x, steps, steps * rates, b, c)

"""A dense SwiGLU MLP that saves at most its two pre-activations, and in a checkpointed layer nothing but its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from omniweave.modeling.elementwise import fused_gate_backward, gate
from omniweave.modeling.kernels import compute_dtype, deferred, is_bare
from omniweave.modeling.linear import DENSE, LowRankMap, as_map

# On CPU, runs of rows keep the wide temporaries in the cache, and give the matrix library the same shapes each time.
_CPU_ROWS, _DEVICE_ROWS = 1024, 16_384


def _runs(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(_CPU_ROWS if rows.is_cpu else _DEVICE_ROWS)


def in_runs(mlp: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return _joined([mlp(run) for run in _runs(rows)])


def _joined(runs: list[Tensor]) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(runs)


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pres: list[Tensor], rows: Tensor, *factors: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, *factors, *pres)
        return torch.empty_like(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        rows, *saved = ctx.saved_tensors
        *widening, narrowing = (LowRankMap(*saved[first : first + 3]) for first in (0, 3, 6))
        needed, pres = ctx.needs_input_grad[2:], saved[9:]
        grad_rows = []
        totals: list[Any] = [None] * 9
        for number, (run, grad_out) in enumerate(zip(_runs(rows), _runs(grad.contiguous()), strict=True)):
            gates, ups = pres[2 * number : 2 * number + 2] or (each.apply(DENSE, run) for each in widening)
            grad_active, low = narrowing.input_gradient(DENSE, grad_out)
            last = narrowing.gradients(DENSE, gate(gates, ups) if any(needed[6:]) else ups, grad_out, low, needed[6:])
            parts = []
            grads: list[Tensor | None] = []
            for linear, grad_pre in zip(widening, fused_gate_backward(gates, ups, grad_active), strict=True):
                part, low = linear.input_gradient(DENSE, grad_pre)
                grads += linear.gradients(DENSE, run, grad_pre, low, needed[len(grads) :])
                parts.append(part)
            grad_rows.append(parts[0].add_(parts[1]))
            totals = [new if old is None else old.add_(new) for old, new in zip(totals, grads + last, strict=True)]
        return None, _joined(grad_rows), *totals


def gated_mlp(mlp: Any, rows: Tensor, recompute: bool = False) -> Tensor:
    """With `recompute`, the backward pass widens each run of rows again. A checkpoint's replay then has nothing to do
    here, so that costs no more than replaying, and only one run's temporaries exist at a time."""
    if not is_bare(mlp) or not isinstance(getattr(mlp, "act_fn", None), nn.SiLU | SiLUActivation):
        return mlp(rows)
    found = [as_map(each) for each in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    maps = [each[0].to(compute_dtype(each[0].weight)) for each in found if each is not None and each[1] is None]
    if len(maps) < 3:
        return mlp(rows)
    (*widening, narrowing), rows = maps, rows.to(maps[0].weight.dtype)
    keeps = torch.is_grad_enabled() and not recompute
    with torch.no_grad():
        pres = [each.apply(DENSE, run) for run in _runs(rows) for each in widening] if keeps else []

    def finish() -> Tensor:
        wide = iter(pres or (each.apply(DENSE, run) for run in _runs(rows) for each in widening))
        return _joined([narrowing.apply(DENSE, gate(gates, ups)) for gates, ups in zip(wide, wide, strict=True)])

    return deferred(_GatedMLP.apply(pres, rows, *(factor for each in maps for factor in each)), finish)

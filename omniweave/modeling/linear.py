"""Linear maps with a low-rank update, applied as two thin products. Dense layers and experts share the arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from omniweave.modeling.kernels import LONG_PRODUCT, compute_dtype, deferred, is_bare, times


class Products:
    """How rows meet one matrix. `experts.py` has the variant for a stack of them."""

    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        return times(rows, weight)

    def add_times(self, total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        return total.addmm_(rows, weight.T)

    def outer(self, grad: Tensor, rows: Tensor) -> Tensor:
        """The gradient of `times` with respect to its weight."""
        # The row count is the inner size here, and only a long product repays a kernel built for it.
        return times(grad.T, rows.T) if grad.numel() * rows.shape[1] >= LONG_PRODUCT else grad.T @ rows


class LowRankMap(NamedTuple):
    """`weight + up @ down`, never formed. Each may have a leading axis of experts."""

    weight: Tensor
    down: Tensor | None = None
    up: Tensor | None = None

    def to(self, dtype: torch.dtype) -> "LowRankMap":
        return LowRankMap(*(None if each is None else each.to(dtype) for each in self))  # type: ignore[arg-type]

    def select(self, experts: int | slice) -> "LowRankMap":
        return LowRankMap(*(None if each is None else each[experts] for each in self))  # type: ignore[arg-type]

    def apply(self, products: Products, rows: Tensor) -> Tensor:
        result = products.times(rows, self.weight)
        if self.down is None or self.up is None:
            return result
        return products.add_times(result, products.times(rows, self.down), self.up)

    def input_gradient(self, products: Products, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradient of the rows, and of their low-rank image for `gradients`."""
        result = products.times(grad, self.weight.mT)
        if self.down is None or self.up is None:
            return result, None
        grad_low = products.times(grad, self.up.mT)
        return products.add_times(result, grad_low, self.down.mT), grad_low

    def gradients(
        self, products: Products, rows: Tensor, grad: Tensor, grad_low: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        grads: list[Tensor | None] = [products.outer(grad, rows) if needed[0] else None, None, None]
        if needed[1] and self.up is not None:
            grads[1] = products.outer(products.times(grad, self.up.mT) if grad_low is None else grad_low, rows)
        if needed[2] and self.down is not None:
            grads[2] = products.outer(grad, products.times(rows, self.down))
        return grads


DENSE = Products()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
        # A frozen map needs no rows in the backward pass.
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[1:]) else None, weight, down, up)
        return rows.new_empty(len(rows), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        rows, *factors = ctx.saved_tensors
        linear, grad = LowRankMap(*factors), grad.contiguous()
        grad_rows, grad_low = linear.input_gradient(DENSE, grad) if ctx.needs_input_grad[0] else (None, None)
        return grad_rows, *linear.gradients(DENSE, rows, grad, grad_low, ctx.needs_input_grad[1:])


def active_adapters(layer: Any) -> list[str] | None:
    """The adapters to apply as factors, or None when PEFT's own forward has something else to do."""
    if not is_bare(layer) or layer.merged or layer.lora_variant:
        return None
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    is_plain = all(
        isinstance(layer.lora_dropout[name], nn.Identity)
        and not layer.lora_bias[name]
        and is_bare(layer.lora_A[name])
        and is_bare(layer.lora_B[name])
        for name in names
    )
    return names if is_plain else None


def as_map(module: Any) -> tuple[LowRankMap, Tensor | None] | None:
    adapters = active_adapters(module) if type(module) is lora.Linear else []
    base = module.base_layer if type(module) is lora.Linear else module
    if adapters is None or len(adapters) > 1 or type(base) is not nn.Linear or not is_bare(base):
        return None
    if not adapters:
        return LowRankMap(base.weight), base.bias
    (name,) = adapters
    return LowRankMap(
        base.weight, module.lora_A[name].weight, module.lora_B[name].weight * module.scaling[name]
    ), base.bias


def apply_map(linear: LowRankMap, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = compute_dtype(linear.weight)
    rows, linear = rows.to(dtype), linear.to(dtype)
    result = deferred(_Linear.apply(rows, *linear), lambda: linear.apply(DENSE, rows))
    return result if bias is None else result.add_(bias)


def project(module: nn.Module, rows: Tensor) -> Tensor:
    """`module(rows)` for a linear layer, with or without LoRA."""
    found = as_map(module)
    return module(rows) if found is None else apply_map(found[0], rows, found[1])

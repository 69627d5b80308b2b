"""A mixture of experts with a hand-written backward pass, and LoRA applied as factors.

It saves its input and one pre-activation, where autograd would save several copies of every token per expert.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.integrations.moe import ExpertsInterface

from omniweave.modeling.elementwise import gate, gate_backward, square_positive
from omniweave.modeling.kernels import compute_dtype, deferred, fused
from omniweave.modeling.linear import LowRankMap, active_adapters
from omniweave.modeling.routing import ALIGNMENT, Routing, route

EXPERTS_IMPLEMENTATION = "omniweave"


def _gate_and_scale(pre: Tensor, scale: Tensor) -> Tensor:
    gates, ups = pre.chunk(2, -1)
    return gate(gates, ups, scale)


@fused
def _gate_and_scale_backward(pre: Tensor, grad: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gates, ups = pre.chunk(2, -1)
    gated, scaled = F.silu(gates), grad * scale
    unscaled = gated * ups
    grad_scale = (unscaled * grad).sum(-1, keepdim=True)
    return unscaled.mul_(scale), torch.cat(gate_backward(gates, ups, scaled, gated), -1), grad_scale


@fused
def _square_and_scale_backward(pre: Tensor, grad: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    positive = pre.relu()
    half_grad = positive * grad
    grad_scale = (half_grad * positive).sum(-1, keepdim=True)
    return positive.square_().mul_(scale), half_grad.mul_(2 * scale), grad_scale


class Activation(NamedTuple):
    """Of an expert's pre-activation, times its routing weight."""

    forward: Callable[[Tensor, Tensor], Tensor]
    # The activation again, and the gradients of the pre-activation and of the weight.
    backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


SWIGLU = Activation(_gate_and_scale, _gate_and_scale_backward)
SQUARED_RELU = Activation(square_positive, _square_and_scale_backward)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        routing: Routing,
        activation: Activation,
        pres: list[Tensor],
        rows: Tensor,
        scales: Tensor,
        *factors: Any,
    ) -> Tensor:
        ctx.routing, ctx.activation = routing, activation
        ctx.save_for_backward(rows, scales, *factors, *pres)
        return torch.empty_like(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        rows, scales, *saved = ctx.saved_tensors
        routing, needed, factors, pres = ctx.routing, ctx.needs_input_grad[5:], saved[:6], saved[6:]
        grad_rows, grad_scales, grad_factors = None, torch.empty_like(scales), [None] * 6
        for (experts, span, products), pre in zip(routing.groups, pres, strict=True):
            first, second = LowRankMap(*factors[:3]).select(experts), LowRankMap(*factors[3:]).select(experts)
            grad_out = grad.index_select(0, routing.tokens[span])
            grad_active, second_low = second.input_gradient(products, grad_out)
            active, grad_pre, grad_scales[span] = ctx.activation.backward(pre, grad_active, scales[span])
            second_grads = second.gradients(products, active, grad_out, second_low, needed[3:])
            del grad_out, grad_active, active

            grad_in, first_low = first.input_gradient(products, grad_pre)
            grad_rows = routing.add_to_tokens(grad_rows, grad_in, span)
            del grad_in
            inputs = rows.index_select(0, routing.tokens[span]) if any(needed[:3]) else rows
            for index, each in enumerate(first.gradients(products, inputs, grad_pre, first_low, needed) + second_grads):
                if each is not None:
                    grad_factors[index] = routing.store(grad_factors[index], factors[index], experts, each)
        assert grad_rows is not None
        return None, None, None, grad_rows.to(rows.dtype), grad_scales, *grad_factors


def mixture(
    rows: Tensor, choices: Tensor, weights: Tensor, up: LowRankMap, down: LowRankMap, activation: Activation = SWIGLU
) -> Tensor:
    """The weighted sum of each row's chosen experts. `choices` and `weights` are (rows, top_k)."""
    dtype = compute_dtype(up.weight)
    rows, up, down = rows.to(dtype), up.to(dtype), down.to(dtype)
    routing = route(choices, down.weight)
    scales, groups = routing.scales(weights.to(dtype)), routing.groups
    with torch.no_grad():
        pres = [
            up.select(experts).apply(products, rows.index_select(0, routing.tokens[span]))
            for experts, span, products in groups
        ]

    def finish() -> Tensor:
        total = None
        for (experts, span, products), pre in zip(groups, pres, strict=True):
            outputs = down.select(experts).apply(products, activation.forward(pre, scales[span]))
            total = routing.add_to_tokens(total, outputs, span)
        assert total is not None
        return total.to(dtype)

    return deferred(_Experts.apply(routing, activation, pres, rows, scales, *up, *down), finish)


def _experts_forward(module: Any, rows: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    factors = module.__dict__.get("_lora_factors", {})
    first, activation = ("gate_up_proj", SWIGLU) if module.has_gate else ("up_proj", SQUARED_RELU)
    up, down = (LowRankMap(getattr(module, name), *factors.get(name, ())) for name in (first, "down_proj"))
    return mixture(rows, choices, weights, up, down, activation).to(rows.dtype)


ExpertsInterface.register(EXPERTS_IMPLEMENTATION, _experts_forward)


def can_replace_experts(config: Any, text_config: Any) -> bool:
    """Whether nothing that the user asked for needs upstream's implementation. Ask before the model is built."""
    parallel = getattr(config, "distributed_config", None)
    is_ordinary = getattr(config, "quantization_config", None) is None and getattr(parallel, "tp_size", 1) == 1
    return text_config._experts_implementation is None and is_ordinary


@contextlib.contextmanager
def factored_adapters(experts: Any) -> Iterator[nn.Module]:
    """The module to call in place of `experts`, with PEFT's adapters as factors rather than summed into the weights.

    The factors wait on the module during the call, because expert parallelism passes on no further arguments.
    """
    wrappers, base = [], experts
    while isinstance(base, ParamWrapper):
        wrappers.append((base, active_adapters(base)))
        base = base.base_layer
    is_ours = getattr(getattr(base, "config", None), "_experts_implementation", None) == EXPERTS_IMPLEMENTATION
    if not is_ours or any(names is None for _, names in wrappers):
        yield experts
        return
    base._lora_factors = {each.parameter_name: _factors(each, names, base) for each, names in wrappers if names}
    try:
        yield base
    finally:
        del base._lora_factors


def _factors(wrapper: Any, adapters: list[str], experts: Any) -> tuple[Tensor, Tensor]:
    """(experts, rank, in) and (experts, out, rank) for this rank's experts. Several adapters side by side add up."""
    pieces = [wrapper.get_delta_factors(name) for name in adapters]
    downs, ups = [down * scaling for _, down, scaling in pieces], [up for up, _, _ in pieces]
    # These are as large as the adapter, so each copy, and the one that its gradient makes, is worth avoiding.
    down, up = (downs[0], ups[0]) if len(pieces) == 1 else (torch.cat(downs, 1), torch.cat(ups, 2))
    if experts.num_experts < wrapper.num_experts:
        first = wrapper.get_param().device_mesh.get_local_rank("ep") * experts.num_experts
        down, up = (each.narrow(0, first, experts.num_experts) for each in (down, up))
    if down.is_cuda and (padding := -down.shape[1] % ALIGNMENT):
        down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding))
    return down.contiguous(), up.contiguous()

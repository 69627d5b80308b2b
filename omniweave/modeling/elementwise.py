"""RMSNorm, rotary embedding and the activations, each saving only its input for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omniweave.modeling.kernels import fused, is_bare


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
    return (norm.square() / rows.shape[-1] + eps).rsqrt()


@fused
def _norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (rows * _inverse_rms(rows, eps)).to(torch.promote_types(rows.dtype, weight.dtype)).mul_(weight)


@fused
def _norm_backward(rows: Tensor, grad: Tensor, weight: Tensor, eps: float, for_weight: bool) -> tuple[Tensor, Any]:
    scale = _inverse_rms(rows, eps)
    grad_weight = (rows * scale).mul_(grad).sum_to_size(weight.shape).to(weight.dtype) if for_weight else None
    weighted = grad.float() * weight
    along_rows = (weighted * rows).mean(-1, keepdim=True) * scale.square()
    return weighted.addcmul_(rows, along_rows, value=-1).mul_(scale).to(rows.dtype), grad_weight


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.eps = eps
        return _norm(rows, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        rows, weight = ctx.saved_tensors
        return *_norm_backward(rows, grad.contiguous(), weight, ctx.eps, ctx.needs_input_grad[1]), None


def rms_norm(module: Any, rows: Tensor) -> Tensor:
    if is_bare(module) and isinstance(module._parameters.get("weight"), nn.Parameter):
        return _RMSNorm.apply(rows, module.weight, module.variance_epsilon)
    return module(rows)


def grouped_rms_norm(rows: Tensor, weight: Tensor, eps: float, group_size: int) -> Tensor:
    """Each run of `group_size` columns is normalised by itself."""
    return _RMSNorm.apply(rows.unflatten(1, (-1, group_size)), weight.view(-1, group_size), eps).flatten(1)


@fused
def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    halves = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat(halves, -1).to(heads.dtype)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotate(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        cos, sin = ctx.angles
        return _rotate(grad.contiguous(), cos, -sin), None, None


def rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is (rows, heads, size); `cos` and `sin` are (rows, size), with two equal halves."""
    half = cos.shape[-1] // 2
    return _Rotary.apply(heads, cos[:, :half].contiguous(), sin[:, :half].contiguous())


@fused
def gate(gates: Tensor, ups: Tensor, scale: Tensor | None = None) -> Tensor:
    """SwiGLU, times a (rows, 1) scale."""
    gated = F.silu(gates).mul_(ups)
    return gated if scale is None else gated.mul_(scale)


def gate_backward(gates: Tensor, ups: Tensor, grad: Tensor, silu: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The gradients of the gates and the ups. `silu` is that of the gates, if it is at hand, and is overwritten."""
    return torch.ops.aten.silu_backward(grad * ups, gates), (F.silu(gates) if silu is None else silu).mul_(grad)


fused_gate_backward = fused(gate_backward)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor) -> Tensor:
        ctx.save_for_backward(gates, ups)
        return gate(gates, ups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        gates, ups = ctx.saved_tensors
        return fused_gate_backward(gates, ups, grad)


def swiglu(gates: Tensor, ups: Tensor) -> Tensor:
    return _SwiGLU.apply(gates, ups)


@fused
def square_positive(pre: Tensor, scale: Tensor | None = None) -> Tensor:
    """Squared ReLU, times a (rows, 1) scale."""
    squares = pre.relu().square_()
    return squares if scale is None else squares.mul_(scale)


@fused
def _square_positive_backward(pre: Tensor, grad: Tensor) -> Tensor:
    return pre.relu().mul_(grad).mul_(2)


class _SquaredReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pre: Tensor) -> Tensor:
        ctx.save_for_backward(pre)
        return square_positive(pre)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _square_positive_backward(ctx.saved_tensors[0], grad)


def squared_relu(pre: Tensor) -> Tensor:
    return _SquaredReLU.apply(pre)

"""The language-model loss without full logits, and the router's balance loss per sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omniweave.modeling.attention_kernels import to_device
from omniweave.modeling.batch import Layout
from omniweave.modeling.kernels import compute_dtype, fused, times

_LOGITS_AT_ONCE = 2**27


@fused
def _losses_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    loss = -log_probabilities.gather(1, targets).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return loss, (log_probabilities.exp_() - is_target.float()).to(logits.dtype)


class _HeadLoss(torch.autograd.Function):
    """Gradients are taken chunk by chunk in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, targets: Tensor, with_grad: bool) -> Tensor:
        total = rows.new_zeros((), dtype=torch.float32)
        grad_rows = torch.empty_like(rows) if with_grad and ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if with_grad and ctx.needs_input_grad[1] else None
        chunk = max(1, _LOGITS_AT_ONCE // len(weight))
        for start in range(0, len(rows), chunk):
            span = slice(start, start + chunk)
            loss, grad_logits = _losses_and_gradient(times(rows[span], weight), targets[span, None])
            total += loss
            if grad_rows is not None:
                grad_rows[span] = times(grad_logits, weight.T)
            if grad_weight is not None:
                grad_weight += grad_logits.T @ rows[span]
        ctx.save_for_backward(grad_rows, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return *(None if each is None else each * grad for each in ctx.saved_tensors), None, None


class Head(nn.Linear):
    """An output head that can return its summed loss. Being the module's own call, it works sharded or offloaded."""

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return super().forward(input)
        dtype = compute_dtype(self.weight)
        return _HeadLoss.apply(
            input.to(dtype), self.weight.to(dtype), targets.to(input.device), torch.is_grad_enabled()
        )


def summed_loss(head: nn.Module, rows: Tensor, targets: Tensor) -> Tensor:
    if isinstance(head, Head):
        return head(rows, targets)
    # PEFT has wrapped the head, so these rows' logits must exist.
    logits = head(rows)
    return F.cross_entropy(logits.float(), targets.to(logits.device), reduction="sum")


def summed_balance_loss(router_logits: Sequence[Tensor], top_k: int, layout: Layout) -> Tensor:
    """This rank's share of the sum over samples of transformers' `load_balancing_loss_func` on each sample alone."""
    device, experts = router_logits[0].device, router_logits[0].shape[1]
    probability, chosen = torch.zeros(2, len(router_logits[0]), experts, device=device)
    for logits in router_logits:
        probabilities = logits.to(device).softmax(-1, dtype=torch.float32)
        probability = probability + probabilities
        chosen = chosen + torch.zeros_like(chosen).scatter_(1, probabilities.topk(top_k).indices, 1)

    rows = np.arange(len(layout.token_indices)) if layout.token_rows is None else layout.token_rows
    token_rows, samples = to_device(rows, device), to_device(layout.sample_indices, device)
    decisions = to_device(np.diff(layout.cu_seqlens) * len(router_logits), device)[:, None]
    probability, chosen = (
        each.new_zeros(len(decisions), experts).index_add(0, samples, each[token_rows]) / decisions
        for each in (probability, chosen)
    )
    # The loss is linear in the probabilities, so only the counts, which have no gradient, need the other ranks.
    chosen = chosen if layout.shard is None else layout.shard.sum(chosen)
    return experts * (probability * chosen).sum()

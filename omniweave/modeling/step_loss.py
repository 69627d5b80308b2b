"""Scale a batch's sums, so that the batches of a step add up to its means over labels, frames and samples."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omniweave.errors import SetupError
from omniweave.modeling.batch import Layout
from omniweave.modeling.loss import summed_balance_loss


def step_losses(
    model: Any, total: Tensor, router_logits: list[Tensor], layout: Layout, items: Any, speech: Tensor | None
) -> dict[str, Tensor]:
    """This rank's share of the step's loss, given the step's number of labels as Trainer passes it."""
    step, samples = layout.step, len(layout.cu_seqlens) - 1
    labels_per_sample, labels_per_frame, losses = step.labels_per_sample, step.labels_per_frame, {}
    if items is not None and step.evaluation_items and not model.training and not torch.is_grad_enabled():
        items, labels_per_sample = step.evaluation_items, step.evaluation_labels_per_sample
        labels_per_frame = step.evaluation_labels_per_frame
    if speech is not None:
        total = total + _frame_weight(layout, labels_per_frame, items) * speech.to(total.device)
    if router_logits:
        if labels_per_sample is None:
            if items is not None and model.training and int(items) != layout.label_count:
                raise SetupError(
                    "the balance loss is a mean over the samples of a whole step, which this batch does not know: "
                    "give Trainer or `packing.loader` the dataset from `packing.pack`, or from `packing.share` "
                    "with count_labels=True"
                )
            labels_per_sample = layout.label_count / max(1, samples)
        config = model.decoder.config
        balance = summed_balance_loss(router_logits, config.num_experts_per_tok, layout).to(total.device)
        total = total + config.router_aux_loss_coef * labels_per_sample * balance
        losses["aux_loss"] = balance.detach() / max(1, samples)

    # Without Trainer nothing undoes the average over ranks, so it is undone here.
    if items is None and step.labels:
        items = step.labels / (dist.get_world_size() if step.in_lockstep else 1)
    elif items is None:
        items = layout.label_count / (1 if layout.shard is None else layout.shard.size)
    items = torch.as_tensor(items).to(total.device, non_blocking=True)
    return {"loss": total / torch.where(items > 0, items, 1), **losses}


def _frame_weight(layout: Layout, labels_per_frame: float | None, items: Any) -> float:
    """What turns a sum over frames into its share of a sum that is then divided by the number of labels."""
    if labels_per_frame is None and layout.speech:
        if items is not None and int(items) != layout.label_count:
            raise SetupError(
                "the speech loss is a mean over the frames of a whole step, which this batch does not know: "
                "give Trainer or `packing.loader` the dataset from `packing.pack`"
            )
        labels_per_frame = layout.label_count / sum(turn.codes.shape[1] + 1 for turn in layout.speech)
    return layout.step.speech_weight * (labels_per_frame or 0)

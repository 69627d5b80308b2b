"""What Accelerate's hooks mean for a stage that a `device_map` has placed."""

from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook

_RECORDERS = "transformers.utils.output_capturing"


def working_device(model: Any) -> torch.device:
    """Where its inputs belong, even when its weights are offloaded."""
    if (device := next(model.parameters()).device).type != "meta":
        return device
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    return next(
        (torch.device(at) for hook in hooks if (at := getattr(hook, "execution_device", None)) is not None), device
    )


def is_watched(module: Any) -> bool:
    """Whether a call does more than compute from the weights.

    A hook that only moves inputs does not, nor do those that transformers leaves behind for `output_hidden_states`.
    """
    mover = getattr(module, "_hf_hook", None)
    is_wrapped = "forward" in module.__dict__ and not (isinstance(mover, AlignDevicesHook) and not mover.offload)
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return is_wrapped or any(getattr(each, "__module__", "") != _RECORDERS for each in hooks)

"""LoRA targets that are safe for each model."""

import re
from typing import Any

from peft import LoraConfig

from omniweave.errors import SetupError
from omniweave.modeling.pretrained import OmniModel


def lora_config(
    model: OmniModel, r: int = 16, experts: bool = True, towers: bool = False, projectors: bool = False, **kwargs: Any
) -> LoraConfig:
    """A plain `LoraConfig` for the decoder's attention, and its Mamba layers if it has any.

    Args:
        experts: adapt the feed-forward layers too: the experts, or a dense model's MLPs.
        towers: adapt the linear layers of the media towers and their projectors.
        projectors: train the projectors whole, as PEFT's `modules_to_save`.
        kwargs: any other field of `LoraConfig`. `lora_alpha` is `2 * r` unless given.
    """
    if not isinstance(model, OmniModel):
        raise SetupError(f"lora_config takes a model from AutoOmniModel, not a {type(model).__name__}")
    targets = model.lora_targets
    # Whole names: for Qwen3-Omni, PEFT cuts a pattern down to endings that the towers and the talker share.
    modules = _matching(model, targets.attention, targets.mlp if experts else None, targets.towers if towers else None)
    settings: dict[str, Any] = {"r": r, "lora_alpha": 2 * r, "target_modules": modules}
    if experts and targets.experts:
        if kwargs.get("lora_dropout") or kwargs.get("use_dora"):
            raise SetupError("PEFT has no dropout or DoRA for experts: leave them out, or pass experts=False")
        decoder = {id(parameter) for parameter in model.decoder.parameters()}
        named = model.named_parameters()
        settings["target_parameters"] = [
            name for name, each in named if id(each) in decoder and name.endswith(targets.experts)
        ]
    if projectors:
        if model.is_distributed_loading_by_transformers:
            raise SetupError(
                "PEFT cannot copy a sharded projector: adapt it with towers=True in place of projectors=True"
            )
        names = _matching(model, targets.projectors)
        settings["modules_to_save"] = [*names, *(kwargs.pop("modules_to_save", None) or [])]
    return LoraConfig(**settings | kwargs)


def freeze_towers(model: OmniModel, keep_projectors: bool = False) -> None:
    for tower in model.towers().values():
        for module in tower.modules:
            module.requires_grad_(False)
    for name in _matching(model, model.lora_targets.projectors if keep_projectors else None):
        model.get_submodule(name).requires_grad_(True)


def _matching(model: OmniModel, *patterns: str | None) -> list[str]:
    return [name for name, _ in model.named_modules() if any(each and re.fullmatch(each, name) for each in patterns)]

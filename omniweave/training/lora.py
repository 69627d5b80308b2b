"""LoRA targets that are safe for each model."""

import re
from typing import Any

from peft import LoraConfig

from omniweave.errors import SetupError
from omniweave.modeling.pretrained import OmniModel
from omniweave.modeling.voice import VoiceLoraConfig


def lora_config(
    model: OmniModel,
    r: int = 16,
    experts: bool = True,
    towers: bool = False,
    projectors: bool = False,
    *,
    talker: bool = False,
    thinker: bool = True,
    **kwargs: Any,
) -> LoraConfig:
    """A plain `LoraConfig` for the decoder's attention, and its Mamba layers if it has any.

    Args:
        experts: adapt the feed-forward layers too: the experts, or a dense model's MLPs.
        towers: adapt the linear layers of the media towers and their projectors.
        projectors: train the projectors whole, as PEFT's `modules_to_save`.
        talker: adapt the talker and its code predictor, and train the voices that `add_voice` has made.
        thinker: False leaves the decoder as it is.
        kwargs: any other field of `LoraConfig`. `lora_alpha` is `2 * r` unless given.
    """
    if not isinstance(model, OmniModel):
        raise SetupError(f"lora_config takes a model from AutoOmniModel, not a {type(model).__name__}")
    targets, new_voices = model.lora_targets, getattr(model, "added_voices", {})
    if talker and not _matching(model, targets.talker):
        raise SetupError("this model has no talker to tune")
    if not talker and (new_voices or not thinker):
        raise SetupError("a new voice, or thinker=False, needs talker=True")
    patterns = [targets.attention, targets.mlp if experts else None] if thinker else []
    patterns += [targets.talker, targets.talker_mlp if experts else None] if talker else []
    # Whole names: for Qwen3-Omni, PEFT cuts a pattern down to endings that the towers and the talker share.
    modules = _matching(model, *patterns, targets.towers if towers else None)
    settings: dict[str, Any] = {"r": r, "lora_alpha": 2 * r, "target_modules": modules}
    if experts and targets.experts:
        if kwargs.get("lora_dropout") or kwargs.get("use_dora"):
            raise SetupError("PEFT has no dropout or DoRA for experts: leave them out, or pass experts=False")
        owners = ([model.decoder] if thinker else []) + ([model.talker] if talker else [])
        owned = {id(parameter) for owner in owners for parameter in owner.parameters()}
        named = model.named_parameters()
        settings["target_parameters"] = [
            name for name, each in named if id(each) in owned and name.endswith(targets.experts)
        ]
    if new_voices:
        if model.is_distributed_loading_by_transformers:
            raise SetupError("PEFT cannot copy sharded voices: add the voice, save the model, and tune that checkpoint")
        kwargs["modules_to_save"] = [*_matching(model, targets.voices), *(kwargs.get("modules_to_save") or [])]
    if projectors:
        if model.is_distributed_loading_by_transformers:
            raise SetupError(
                "PEFT cannot copy a sharded projector: adapt it with towers=True in place of projectors=True"
            )
        names = _matching(model, targets.projectors)
        settings["modules_to_save"] = [*names, *(kwargs.pop("modules_to_save", None) or [])]
    return (
        VoiceLoraConfig(**settings | kwargs, speaker_id=new_voices) if new_voices else LoraConfig(**settings | kwargs)
    )


def freeze_towers(model: OmniModel, keep_projectors: bool = False) -> None:
    for tower in model.towers().values():
        for module in tower.modules:
            module.requires_grad_(False)
    for name in _matching(model, model.lora_targets.projectors if keep_projectors else None):
        model.get_submodule(name).requires_grad_(True)


def _matching(model: OmniModel, *patterns: str | None) -> list[str]:
    return [name for name, _ in model.named_modules() if any(each and re.fullmatch(each, name) for each in patterns)]

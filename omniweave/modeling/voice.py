"""The part of a model that speaks, as the shared forward pass sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor, nn

from omniweave.errors import SetupError
from omniweave.modeling.attention_kernels import to_device
from omniweave.modeling.batch import Layout, SpokenTurn


@dataclass
class VoiceLoraConfig(LoraConfig):
    """Also names the voices whose rows the adapter holds. Stock PEFT loads it, and skips the names with a warning."""

    speaker_id: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Voice:
    model: Any
    module: nn.Module
    head: nn.Module  # unlike its other layers, it shares its name with none, so no adapter reaches it by accident
    listens_at: int  # the number of decoder layers under the hidden states that it takes
    # The loss summed over frames, given a function from the pack's tokens to those hidden states.
    loss: Callable[[Sequence[SpokenTurn], Callable[[Any], Tensor]], Tensor]
    check_speakers: Callable[[Sequence[str]], Any]  # "" is the default voice

    @property
    def is_trainable(self) -> bool:
        return any(each.requires_grad for each in self.module.parameters())

    @property
    def learns_alone(self) -> bool:
        silent = {id(each) for module in self.model.unused_modules() for each in module.parameters()}
        return self.is_trainable and all(id(each) in silent for each in self.model.parameters() if each.requires_grad)

    @property
    def is_asked_for(self) -> bool:
        """A model freezes nothing by itself, so being trainable does not show that the user wants it tuned."""
        is_adapted = any("lora_" in name and each.requires_grad for name, each in self.head.named_parameters())
        return is_adapted or self.learns_alone

    def summed_loss(self, layout: Layout, heard: Tensor | None) -> Tensor:
        """`heard` has the hidden state of each of the decoder's rows. A pack with no media needs none."""

        def hear(tokens: np.ndarray) -> Tensor:
            if heard is None:
                return torch.zeros(0)
            return heard[to_device(tokens if layout.token_rows is None else layout.token_rows[tokens], heard.device)]

        return self.loss(layout.speech, hear)


def refuse_context_parallelism(cp_size: int) -> None:
    if cp_size > 1:
        raise SetupError(
            "context parallelism cannot split speech: set cp_size=1, or speech_weight=0 to tune on text alone"
        )


def require(voice: Voice | None) -> Voice:
    if voice is None:
        raise SetupError("the data has speech, but this model has no talker: set speech_weight=0 to tune on text alone")
    return voice


def voice_for(model: Any, layout: Layout) -> Voice | None:
    """The voice, if this batch's loss has a term for speech. All ranks agree, whatever their own packs hold."""
    step = layout.step
    if not (step.speech_weight and (step.speaks or step.labels_per_frame or layout.speech)):
        return None
    refuse_context_parallelism(1 if layout.shard is None else layout.shard.size)
    voice = require(model.voice())
    if model.training and torch.is_grad_enabled() and not voice.is_trainable:
        raise SetupError(
            "the data has speech, but the talker is frozen. Tune it (--tune both, lora_config(talker=True), or for a "
            "stream on several ranks speech_weight=1), or leave the speech out (--tune thinker, or speech_weight=0)"
        )
    return voice

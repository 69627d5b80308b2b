"""Qwen3-Omni's three stages, each loaded and called alone. `from_pretrained` reads only that stage's weights."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3OmniMoeConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as upstream

from omniweave.errors import DataError, SetupError
from omniweave.modeling.qwen3_omni.modeling import Qwen3OmniForConditionalGeneration
from omniweave.modeling.qwen3_omni.speech import waveform
from omniweave.modeling.qwen3_omni.speech.frames import Talking
from omniweave.modeling.qwen3_omni.speech.sampling import Dice
from omniweave.modeling.qwen3_omni.speech.stream import evaluating, split_arguments
from omniweave.modeling.qwen3_omni.speech.thinker import ThinkerStates, Thinking
from omniweave.modeling.qwen3_omni.speech.voices import voice_ids
from omniweave.processing.rendering import HUB_OPTIONS


def _check_model_type(path: Any, options: dict[str, Any]) -> None:
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    if Qwen3OmniMoeConfig.get_config_dict(path, **hub)[0].get("model_type") != Qwen3OmniMoeConfig.model_type:
        raise SetupError(f"{path} is not a Qwen3-Omni checkpoint; an adapter must be merged first")


class _Part(upstream.Qwen3OmniMoePreTrainedModel):
    """One child of the whole model under its own name, so that a checkpoint's names fit."""

    config: Qwen3OmniMoeConfig
    config_class = Qwen3OmniMoeConfig
    _keys_to_ignore_on_load_unexpected = [r"^(thinker|talker|code2wav)\."]

    def __init__(self, config: Qwen3OmniMoeConfig, stage: str) -> None:
        super().__init__(config)
        if not config.enable_audio_output:
            raise SetupError(f"this checkpoint has no {stage}")
        classes = {
            "talker": upstream.Qwen3OmniMoeTalkerForConditionalGeneration,
            "code2wav": upstream.Qwen3OmniMoeCode2Wav,
        }
        self.add_module(stage, classes[stage]._from_config(getattr(config, f"{stage}_config")))
        self.post_init()

    @classmethod
    def load(cls, path: Any, stage: str, **kwargs: Any) -> Any:
        _check_model_type(path, kwargs)
        part, info = cls.from_pretrained(path, stage, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise SetupError(f"{path} lacks {len(missing)} of the {stage}'s weights: {', '.join(missing[:5])}")
        return getattr(part, stage)


register_checkpoint_conversion_mapping(
    _Part.__name__, get_checkpoint_conversion_mapping("qwen3_omni_moe"), overwrite=True
)


class Thinker:
    """Prompts to text and hidden states. Takes a whole model, with or without an adapter."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    def from_pretrained(cls, path: Any, **kwargs: Any) -> "Thinker":
        _check_model_type(path, kwargs)
        return cls(Qwen3OmniForConditionalGeneration.from_pretrained(path, enable_audio_output=False, **kwargs))

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, seed: int | None = None, **kwargs: Any) -> tuple[Tensor, list[ThinkerStates]]:
        """The ids with their prompts, and each row's states for the talker. Takes `generate`'s arguments."""
        inputs = split_arguments(self.model.config, kwargs | {"input_ids": input_ids})[0]
        thinking = Thinking(self.model, inputs, Dice.pair(seed, len(input_ids))[0], for_talker=True)
        with evaluating(self.model):
            while any(thinking.is_open):
                thinking.step()
            return thinking.sequences, [thinking.states(row) for row in range(len(input_ids))]


class Talker:
    """The thinker's states to codes. Takes a whole model's `talker`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    def from_pretrained(cls, path: Any, **kwargs: Any) -> "Talker":
        return cls(_Part.load(path, "talker", **kwargs))

    def __call__(
        self,
        states: Sequence[ThinkerStates],
        speaker: str | Sequence[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> list[Tensor]:
        """(groups, frames) for each row. Takes `generate`'s `talker_` arguments, with or without that prefix."""
        if not states or not all(isinstance(each, ThinkerStates) for each in states):
            raise DataError("the talker takes the list of states that the thinker returns")
        voices = voice_ids(self.model.config, speaker, len(states))
        options = {name.removeprefix("talker_"): value for name, value in kwargs.items()}
        talking = Talking(self.model, voices, options, Dice.pair(seed, len(states))[1])
        texts = [each.embeddings[len(each.script.opening) :] for each in states]
        nothing = torch.zeros(self.model.config.num_code_groups, 0, dtype=torch.long, device=talking.device)
        frames, spoken = [[nothing] for _ in states], 0
        with evaluating(self.model), contextlib.closing(talking):
            talking.start(states)
            while (codes := talking.frame()) is not None:
                for row, is_open in enumerate(talking.is_open):
                    frames[row] += [codes[row, :, None]] if is_open else []
                spoken += 1
                talking.advance(torch.stack([text[min(spoken, len(text) - 1)] for text in texts]))
        return [torch.cat(each, 1) for each in frames]


class Code2Wav:
    """Codes to 24 kHz waveforms. Takes a whole model's `code2wav`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    def from_pretrained(cls, path: Any, **kwargs: Any) -> "Code2Wav":
        return cls(_Part.load(path, "code2wav", **kwargs))

    def __call__(self, codes: Sequence[Tensor], left_context: int | Sequence[int] = 0) -> list[Tensor]:
        """(samples,) for each row's (groups, frames). Its first `left_context` frames only lead up to the rest."""
        return waveform.decode(self.model, codes, left_context)

    def start(self) -> waveform.WaveformState:
        """A state whose `decode` takes a batch's codes chunk by chunk."""
        return waveform.WaveformState(self.model)

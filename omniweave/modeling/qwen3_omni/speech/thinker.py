"""The thinker's reply a token at a time, and what the talker hears of it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from omniweave.errors import DataError, SetupError
from omniweave.modeling.padded import check_placeholders
from omniweave.modeling.qwen3_omni.speech.decoders import decoder_for
from omniweave.modeling.qwen3_omni.speech.inputs import Script
from omniweave.modeling.qwen3_omni.speech.sampling import Dice, Rules

_MEDIA = (
    *("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw", "video_second_per_grid"),
    *("input_features", "feature_attention_mask"),
)
_TEXT_ONLY = ("inputs_embeds", "cache", "past_key_values", "mm_encoder_outputs", "assistant_model")


@dataclass(frozen=True)
class ThinkerStates:
    """All that the talker needs of the thinker for one reply."""

    script: Script
    embeddings: Tensor  # (rows, width): of the opening, then of the words, their end mark and the pad that follows
    hidden_states: Tensor  # (media tokens, width): at the layer that the talker accepts


class Thinking:
    """A batch's text. The arguments are checked at once, and the work starts with the first `step`."""

    def __init__(self, model: Any, inputs: dict[str, Any], dice: Dice, for_talker: bool) -> None:
        options = {name: value for name, value in inputs.items() if value is not None or name == "eos_token_id"}
        if unusable := [name for name in _TEXT_ONLY if name in options]:
            raise SetupError(
                f"streaming and speech start from input_ids; {unusable[0]} needs generate(return_audio=False)"
            )
        if "input_ids" not in options:
            raise DataError("there are no input_ids: pass what the processor returns")
        self.model, self.dice = model, dice
        samples = model.unpad(model.config, options)
        self.scripts = [Script.of(model.config, each.input_ids, each.media) for each in samples if for_talker]
        self.sequences = options.pop("input_ids")
        self.mask = options.pop("attention_mask", torch.ones_like(self.sequences))
        if not self.mask[:, -1].all():
            raise DataError("a batch for generation must be padded on the left")
        self.positions = options.pop("position_ids", None)
        if self.positions is None:
            self.positions = torch.zeros(3, *self.mask.shape, device=self.mask.device)
            joined = np.concatenate([each.positions for each in samples], 1)
            self.positions[:, self.mask.bool()] = torch.from_numpy(joined).to(self.mask.device)
        self.media = {name: options.pop(name) for name in _MEDIA if name in options}
        self.audio_features, self.streamer = options.pop("audio_features", None), options.pop("streamer", None)
        prompt = {"input_ids": self.sequences, "attention_mask": self.mask, "position_ids": self.positions}
        self.rules = Rules.of(model.thinker, **prompt, **options)

        self.is_open = [True] * len(samples)
        self.words: list[list[int]] = [script.words.tolist() for script in self.scripts]
        self.heard: list[Tensor] = []
        self.decoder: Any = None
        self.unread: Any = None  # the prompt's cache, until the decoder takes it over

    def step(self) -> list[tuple[int, int]]:
        """Make one more token for each row that has not ended, and give those rows and tokens."""
        thinker, config = self.model.thinker, self.rules.config
        hidden = self._read_prompt() if self.sequences.shape == self.mask.shape else self._read_last_token()
        tokens = self.rules.choose(self.sequences, thinker.lm_head(hidden), self.dice)
        was_open = self.is_open
        if not all(was_open):
            pad = config._pad_token_tensor
            tokens[[not each for each in was_open]] = 0 if pad is None else pad
        self.sequences = torch.cat([self.sequences, tokens[:, None]], 1)
        ended = self.rules.is_finished(self.sequences, None).tolist()
        self.is_open = [before and not now for before, now in zip(was_open, ended, strict=True)]
        made = [(row, token) for row, token in enumerate(tokens.tolist()) if was_open[row]]
        for row, token in made:
            # As in transformers, the token that ends a reply is not spoken, even when a limit ended it.
            if self.scripts and self.is_open[row]:
                self.words[row].append(token)
        if self.streamer is not None:
            self.streamer.put(tokens.cpu())
        if not any(self.is_open):
            self.close()
            if self.streamer is not None:
                self.streamer.end()
        return made

    def script(self, row: int) -> Script:
        """With the words so far."""
        return replace(self.scripts[row], words=np.array(self.words[row], np.int64))

    def embed(self, ids: np.ndarray) -> Tensor:
        return self.model.get_input_embeddings()(torch.from_numpy(ids).to(self.sequences.device))

    def states(self, row: int) -> ThinkerStates:
        script = self.script(row)
        text = script.text(self.model.config, len(script.words) + 2)
        return ThinkerStates(script, self.embed(np.r_[script.opening, text]), self.heard[row])

    def close(self) -> None:
        self.decoder = self.unread = None

    def _read_prompt(self) -> Tensor:
        model, ids, inputs = self.model, self.sequences, self.media
        if self.streamer is not None:
            self.streamer.put(ids.cpu())
        if self.audio_features is not None:
            embeddings, is_audio = model.get_input_embeddings()(ids), ids == model.config.thinker_config.audio_token_id
            check_placeholders("audio", int(is_audio.sum()), len(self.audio_features))
            embeddings[is_audio] = self.audio_features.to(embeddings)
            inputs |= {"inputs_embeds": embeddings, "input_features": None}
        self.media, self.audio_features, self.unread = {}, None, DynamicCache(config=model.decoder.config)
        listens = any(len(script.media_tokens) for script in self.scripts)
        outputs = model.thinker.model(
            ids,
            attention_mask=None if self.mask.all() else self.mask,
            position_ids=self.positions,
            cache=self.unread,
            use_cache=True,
            output_hidden_states=[model.config.talker_config.accept_hidden_layer] if listens else False,
            **inputs,
        )
        states = next(each for each in outputs.hidden_states if each is not None) if listens else outputs[0]
        for row, script in enumerate(self.scripts):
            tokens = self.mask[row].nonzero()[:, 0].cpu()[torch.from_numpy(script.media_tokens)]
            self.heard.append(states[row, tokens])
        return outputs.last_hidden_state[:, -1]

    @torch.inference_mode()
    def _read_last_token(self) -> Tensor:
        if self.decoder is None:  # not before, since the first sound needs only the first word
            self.decoder = decoder_for(self.model.decoder, len(self.mask), None, None)
            self.decoder.resume(self.unread, self.mask, self.positions)
            self.unread = None
        return self.decoder.advance(self.model.get_input_embeddings()(self.sequences[:, -1:]))

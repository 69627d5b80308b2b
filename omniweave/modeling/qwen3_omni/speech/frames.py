"""The frame loop: the talker chooses a frame's first code, and the code predictor the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import CompileConfig, DynamicCache

from omniweave.modeling.qwen3_omni.speech.decoders import decoder_for
from omniweave.modeling.qwen3_omni.speech.devices import working_device
from omniweave.modeling.qwen3_omni.speech.inputs import code_tables, codec_openings, talker_rows, text_side
from omniweave.modeling.qwen3_omni.speech.sampling import Dice, Rules, choose_residual
from omniweave.modeling.qwen3_omni.speech.steps import Linear, NotPlain
from omniweave.modeling.qwen3_omni.speech.thinker import ThinkerStates

_PUBLISHED_SETTINGS = {"max_new_tokens": 4096, "do_sample": True, "repetition_penalty": 1.05}
_PUBLISHED_SAMPLING = {"top_k": 50, "top_p": 1.0, "temperature": 0.9}


def _joined(head: Any) -> Any:
    """On CPU, the form of a linear layer that one row passes fastest."""
    try:
        return Linear(head, join=True) if head.weight.is_cpu and not torch.is_autocast_enabled("cpu") else head
    except NotPlain:
        return head


class Talking:
    """A batch's codes. `options` are those of `generate`; work starts with `start`, and `close` frees it."""

    def __init__(self, talker: Any, voices: Sequence[int], options: dict[str, Any], dice: Dice) -> None:
        self.talker, self.voices, self.dice = talker, voices, dice
        self.end = talker.config.codec_eos_token_id
        options = _PUBLISHED_SETTINGS | options
        options = {"eos_token_id": self.end, "pad_token_id": self.end} | options
        options = _PUBLISHED_SAMPLING | options if options["do_sample"] else options
        compiling, never = options.pop("compile_config", None), options.pop("disable_compile", False)
        self.device = working_device(talker)
        if compiling is None and self.device.type == "cuda":
            compiling = CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")
        self.compiling = None if never else compiling
        self.history = torch.full((len(voices), 1), talker.config.codec_bos_id, device=self.device)
        self.rules = Rules.of(talker, input_ids=self.history, attention_mask=torch.ones_like(self.history), **options)
        self.is_open = [True] * len(voices)
        self.decoders: list[Any] = []

    @torch.inference_mode()
    def start(self, states: Sequence[ThinkerStates]) -> None:
        """Read each reply's opening and first word."""
        talker, prompts, positions = self.talker, [], []
        for each, codec in zip(states, codec_openings(talker, self.voices, self.device), strict=True):
            inputs = self._moved(each.embeddings[: len(each.script.opening) + 1]), self._moved(each.hidden_states)
            prompts.append(talker_rows(text_side(talker, inputs[0], each.script.media_rows, inputs[1]), codec))
            positions.append(torch.from_numpy(each.script.all_positions(1).T).to(self.device))
        self.is_open = [len(each.script.words) > 0 for each in states]

        batch, predictor = len(states), talker.code_predictor
        self.tables, self.heads = code_tables(talker), [_joined(each) for each in predictor.lm_head]
        self.decoders = [
            decoder_for(talker.model, batch, None, self.compiling),
            decoder_for(predictor.model, batch, len(self.tables), self.compiling),
        ]
        masks = [torch.ones(len(each), dtype=torch.long, device=self.device) for each in prompts]
        rows, mask, places = (pad_sequence(each, True, padding_side="left") for each in (prompts, masks, positions))
        places, cache = places.permute(2, 0, 1), DynamicCache(config=talker.model.config)
        outputs = talker.model(
            inputs_embeds=rows, attention_mask=mask, position_ids=places, cache=cache, use_cache=True
        )
        self.hidden = outputs.last_hidden_state[:, -1]
        self.decoders[0].resume(cache, mask, places)
        # Beyond the codebook, only the end code may be chosen.
        ids = np.arange(talker.config.text_config.vocab_size)
        self.is_banned = torch.from_numpy((ids >= predictor.config.vocab_size) & (ids != self.end)).to(self.device)

    @torch.inference_mode()
    def frame(self) -> Tensor | None:
        """(batch, groups) codes, which count for the rows that are open afterwards; None when no row is."""
        logits = self.talker.codec_head(self.hidden).to(self.device).masked_fill(self.is_banned, -torch.inf)
        first = self.rules.choose(self.history, logits, self.dice)[:, None]
        self.history = torch.cat([self.history, first], 1)
        ended = (self.rules.is_finished(self.history, None) | (first[:, 0] == self.end)).tolist()
        self.is_open = [before and not now for before, now in zip(self.is_open, ended, strict=True)]
        if not any(self.is_open):
            return None

        predictor, samples = self.decoders[1], self.rules.config.do_sample
        uniforms = self.dice.roll(len(self.heads), self.device).split(1, 1) if samples else [None] * len(self.heads)
        codes, embeddings = [first], [self.tables[0](first).to(self.device)]
        rows = torch.cat([self.hidden[:, None].to(self.device), embeddings[0]], 1)
        predictor.rewind()
        for head, table, uniform in zip(self.heads, self.tables[1:], uniforms, strict=True):
            codes.append(choose_residual(head(predictor.advance(rows)).to(self.device), uniform))
            rows = table(codes[-1]).to(self.device)
            embeddings.append(rows)
        self.sound = torch.cat(embeddings, 1).sum(1)
        return torch.cat(codes, 1)

    @torch.inference_mode()
    def advance(self, words: Tensor) -> None:
        """Read the last frame, with the thinker's (batch, width) embeddings of the next words."""
        rows = self.talker.text_projection(self._moved(words)).to(self.device) + self.sound
        self.hidden = self.decoders[0].advance(rows[:, None])

    def close(self) -> None:
        self.heads = []
        while self.decoders:
            self.decoders.pop().close()

    def _moved(self, states: Tensor) -> Tensor:
        return states.to(self.device, self.talker.model.norm.weight.dtype)

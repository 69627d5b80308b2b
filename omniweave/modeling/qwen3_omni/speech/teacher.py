"""The teacher-forced loss of the talker and its code predictor, for all spoken turns of a pack at once."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as upstream

from omniweave.errors import DataError, SetupError
from omniweave.modeling.attention_kernels import Segments, to_device
from omniweave.modeling.batch import Layout, SpokenTurn
from omniweave.modeling.loss import summed_loss
from omniweave.modeling.qwen3_omni.speech.inputs import Script, code_tables, codec_openings, talker_rows, text_side
from omniweave.modeling.qwen3_omni.speech.voices import voice_ids


@dataclass
class Lesson:
    """The talker's sequences, end to end. Each has its opening, a row for the first word, and one for each frame."""

    lengths: np.ndarray
    frames: np.ndarray
    positions: np.ndarray  # (3, rows)
    media_rows: np.ndarray
    voices: list[int]
    codes: np.ndarray  # (frames, groups)


class Qwen3OmniTalker(upstream.Qwen3OmniMoeTalkerForConditionalGeneration):
    @functools.wraps(upstream.Qwen3OmniMoeTalkerForConditionalGeneration.forward)  # `generate` reads the signature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Teaching goes through the module's own call, so that it works sharded."""
        return self._summed_loss(*args, **kwargs) if "lesson" in kwargs else super().forward(*args, **kwargs)

    def _summed_loss(self, embeddings: Tensor, media_states: Tensor, lesson: Lesson) -> Tensor:
        """Each frame's first code and each end count once, and a frame's other codes once between them."""
        codes = to_device(lesson.codes, embeddings.device)
        sounds = torch.stack([table(group) for table, group in zip(code_tables(self), codes.T, strict=True)], 1)
        texts = text_side(self, embeddings, lesson.media_rows, media_states).split(lesson.lengths.tolist())
        sides = texts, codec_openings(self, lesson.voices, codes.device), sounds.sum(1).split(lesson.frames.tolist())
        hidden = self._decode(torch.cat([talker_rows(*each) for each in zip(*sides, strict=True)]), lesson)

        ends = np.cumsum(lesson.lengths)
        rows = np.concatenate([np.arange(end - count - 1, end) for end, count in zip(ends, lesson.frames, strict=True)])
        firsts = np.insert(lesson.codes[:, 0], np.cumsum(lesson.frames), self.config.codec_eos_token_id)
        hidden = self.model.norm(hidden[to_device(rows, hidden.device)])
        total = summed_loss(self.codec_head, hidden, to_device(firsts, hidden.device))

        before_frames = hidden[to_device(np.flatnonzero(~np.isin(rows, ends - 1)), hidden.device)]
        inputs = torch.cat([before_frames[:, None].to(sounds), sounds[:, :-1]], 1)
        outputs = self.code_predictor.model(inputs_embeds=inputs, use_cache=False).last_hidden_state.unbind(1)
        groups = zip(self.code_predictor.lm_head, outputs[1:], codes.T[1:], strict=True)
        return total + torch.stack([summed_loss(*each).to(total.device) for each in groups]).mean()

    def _decode(self, hidden: Tensor, lesson: Lesson) -> Tensor:
        if self.training and self.model.config.attention_dropout:
            raise SetupError("packed attention has no dropout: set attention_dropout to 0 in the talker's text config")
        bounds = np.r_[0, np.cumsum(lesson.lengths)]
        segments, longest = Segments(bounds, bounds, causal=True), int(lesson.lengths.max())
        layout = Layout(bounds, bounds, longest, 0, np.arange(bounds[-1]), lesson.positions, segments)
        cos, sin = self.model.rotary_emb(hidden, to_device(lesson.positions, hidden.device)[:, None])
        for layer in self.model.layers:
            hidden, _ = layer(hidden, position_embeddings=(cos[0], sin[0]), layout=layout, kept=[])
        return hidden


def speech_loss(model: Any, turns: Sequence[SpokenTurn], hear: Callable[[np.ndarray], Tensor]) -> Tensor:
    """With no turns it is zero, but still reaches every weight: DDP and FSDP wait for each rank to do so."""
    config, own = model.config, model.config.talker_config
    idle_ids = np.array([config.im_start_token_id, config.assistant_token_id, config.tts_pad_token_id])
    idle = SpokenTurn(0, idle_ids, [], min(own.speaker_id), np.zeros((own.num_code_groups, 1), np.int64))
    weight, turns = float(bool(turns)), turns or [idle]
    size = own.code_predictor_config.vocab_size
    if any(len(turn.codes) != own.num_code_groups or turn.codes.max() >= size for turn in turns):
        raise DataError(f"this talker takes {own.num_code_groups} groups of codes below {size}")

    scripts = [Script.of(config, turn.ids, turn.media) for turn in turns]
    frames = np.array([turn.codes.shape[1] for turn in turns])
    ids = [np.r_[each.opening, each.text(config, count + 1)] for each, count in zip(scripts, frames, strict=True)]
    lengths = np.array([len(each) for each in ids])
    starts = np.cumsum(lengths) - lengths
    lesson = Lesson(
        lengths,
        frames,
        np.concatenate([each.all_positions(count + 1) for each, count in zip(scripts, frames, strict=True)], 1),
        np.concatenate([start + each.media_rows for start, each in zip(starts, scripts, strict=True)]),
        voice_ids(own, [turn.speaker for turn in turns], len(turns)),
        np.concatenate([turn.codes.T for turn in turns]).astype(np.int64),
    )
    embeddings = model.get_input_embeddings()(to_device(np.concatenate(ids), model.device))
    tokens = np.concatenate([turn.start + each.media_tokens for turn, each in zip(turns, scripts, strict=True)])
    heard = hear(tokens).to(embeddings).view(len(tokens), embeddings.shape[1])
    return weight * model.talker(embeddings.to(model.talker.device), heard, lesson=lesson)

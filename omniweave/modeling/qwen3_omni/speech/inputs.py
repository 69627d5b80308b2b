"""What the talker reads, for generation and for teacher forcing alike.

Each row is the sum of a text side, projected from the thinker, and a codec side:

    text    the user's turns   <|im_start|>assistant\\n   pad x 4                 bos   word 0   word 1 ... eos  pad ...
    codec                                                no thought x 3, voice   pad   bos      frame 0 ...

The opening is everything before word 0. Of the thinker's work it takes hidden states at the user's media, and
otherwise only token embeddings.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniweave.errors import DataError
from omniweave.modeling.attention_kernels import to_device
from omniweave.processing.qwen3_omni.positions import mrope_positions
from omniweave.processing.sample import Placement

_HEADER = 3  # <|im_start|>, the role and a newline


@dataclass(frozen=True)
class Script:
    """The text side of one reply."""

    opening: np.ndarray  # token ids
    words: np.ndarray  # the ids of the reply so far
    positions: np.ndarray  # (3, opening)
    media_rows: np.ndarray  # the rows of the opening that take hidden states
    media_tokens: np.ndarray  # and the sample's tokens that give them

    @classmethod
    def of(cls, config: Any, ids: np.ndarray, media: Sequence[Placement]) -> "Script":
        """For the last assistant turn of `ids`, which stop before that turn's end token."""
        is_start, following = ids == config.im_start_token_id, np.r_[ids[1:], -1]
        replies = np.flatnonzero(is_start & (following == config.assistant_token_id))
        if not len(replies) or replies[-1] + _HEADER > len(ids):
            raise DataError("speech needs a prompt that opens an assistant turn: pass add_generation_prompt=True")
        reply = replies[-1]
        turn_starts = np.maximum.accumulate(np.where(is_start, np.arange(len(ids)), 0))
        is_heard = (following[turn_starts] == config.user_token_id) & (np.arange(len(ids)) < reply)
        markers = [*[config.tts_pad_token_id] * 4, config.tts_bos_token_id]
        opening = np.r_[ids[is_heard], ids[reply : reply + _HEADER], markers]

        rows = np.cumsum(is_heard) - 1
        heard = [placed for placed in media if placed.where[0] < reply and is_heard[placed.where[0]]]
        tokens = np.concatenate([np.zeros(0, np.int64), *(placed.where for placed in heard)])
        moved = [replace(placed, where=rows[placed.where]) for placed in heard]
        thinker = config.thinker_config
        positions = mrope_positions(
            len(opening), moved, thinker.vision_config.spatial_merge_size, thinker.position_id_per_seconds
        )
        return cls(opening, ids[reply + _HEADER :], positions, rows[tokens], tokens)

    def text(self, config: Any, rows: int) -> np.ndarray:
        """The ids for this many rows after the opening, once the reply is complete."""
        return np.r_[self.words, config.tts_eos_token_id, np.full(rows, config.tts_pad_token_id)][:rows]

    def all_positions(self, rows: int) -> np.ndarray:
        """The opening's, and those of this many more rows."""
        return np.concatenate([self.positions, self.positions[:, -1:] + np.arange(1, rows + 1, dtype=np.float32)], 1)


def text_side(talker: Any, embeddings: Tensor, media_rows: np.ndarray, media_states: Tensor) -> Tensor:
    rows = talker.text_projection(embeddings)
    heard = talker.hidden_projection(media_states).to(rows)
    return rows.index_copy(0, to_device(media_rows, rows.device), heard)


def codec_openings(talker: Any, voices: Sequence[int], device: torch.device) -> Tensor:
    """(voices, 6, width): the codec side of the opening's last five rows, and of word 0."""
    config = talker.config
    no_thought = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
    ids = np.array([[*no_thought, voice, config.codec_pad_id, config.codec_bos_id] for voice in voices])
    return talker.model.codec_embedding(to_device(ids, device))


def code_tables(talker: Any) -> list[Any]:
    """The embedding of each code group. A frame's codec side is the sum over its groups."""
    return [talker.model.codec_embedding, *talker.code_predictor.model.codec_embedding]


def talker_rows(text: Tensor, *codec: Tensor) -> Tensor:
    """Add the two sides of one reply. The codec side ends where the text side does."""
    sound = torch.cat([each.to(text) for each in codec])
    return torch.cat([text[: -len(sound)], text[-len(sound) :] + sound])

"""Audio as the mel frames that Qwen3-Omni's audio tower takes."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from omniweave.processing.conversation import Source
from omniweave.processing.media import content_digest, decode_audio, require_audio_header
from omniweave.processing.sample import MediaItem

CHUNK_FRAMES = 100  # the convolutions see one chunk at a time
WINDOW_FRAMES = 800  # and attention one window
_COST_PER_TOKEN = 0.5  # of the published audio tower beside the vision tower


def audio_tokens(frames: int) -> int:
    chunks, rest = divmod(frames, CHUNK_FRAMES)
    return 13 * chunks - (-rest // 8)


def mel_frames(samples: np.ndarray, extractor: Any) -> torch.Tensor:
    """(frames, mel bins) of one clip alone, however long. A clip shorter than one transform is padded to it."""
    samples = np.pad(samples, (0, max(0, extractor.n_fft - len(samples))))
    options = {"padding": False, "truncation": False, "return_attention_mask": False}
    features = extractor(samples, sampling_rate=extractor.sampling_rate, **options)["input_features"][0]
    return torch.from_numpy(features).T


@dataclass(frozen=True)
class MelFrames(MediaItem):
    source: Source
    first_frame: int
    extractor: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: Source, extractor: Any) -> Self:
        samples = require_audio_header(source).samples_at(extractor.sampling_rate)
        frames = max(samples, extractor.n_fft) // extractor.hop_length
        return cls("audio", (frames,), audio_tokens(frames), source, 0, extractor)

    def load(self) -> torch.Tensor:
        # Mels are floored relative to the loudest of the whole clip, so a part needs all of it.
        frames = mel_frames(decode_audio(self.source, self.extractor.sampling_rate), self.extractor)
        return frames[self.first_frame : self.first_frame + self.shape[0]]

    def recipe(self) -> tuple[object, ...] | None:
        if self.extractor.dither:
            return None
        settings = [getattr(self.extractor, name) for name in ("sampling_rate", "n_fft", "hop_length", "feature_size")]
        return content_digest(self.source), self.first_frame, self.shape, *settings

    @property
    def cost(self) -> float:
        return _COST_PER_TOKEN * self.tokens

    @property
    def blocks(self) -> int:
        """Runs of four windows, so that a clip under about a minute stays on one rank. The last takes the rest."""
        return max(1, self.shape[0] // (4 * WINDOW_FRAMES))

    def part(self, start: int, stop: int) -> Self:
        first = start * 4 * WINDOW_FRAMES
        frames = (self.shape[0] if stop == self.blocks else stop * 4 * WINDOW_FRAMES) - first
        return replace(self, shape=(frames,), tokens=audio_tokens(frames), first_frame=self.first_frame + first)

"""Audio as the mel frames that Nemotron Omni's sound encoder takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from omniweave.processing.conversation import Source
from omniweave.processing.media import content_digest, decode_audio, require_audio_header
from omniweave.processing.sample import MediaItem

_COST_PER_TOKEN = 0.25  # of the published sound encoder beside the vision tower
_SETTINGS = ("sampling_rate", "n_fft", "hop_length", "win_length", "preemphasis", "feature_size")


def audio_tokens(frames: int, subsampling: int) -> int:
    return -(-frames // subsampling)


def kept_samples(samples: int, extractor: Any, max_seconds: float | None) -> int:
    """Mels are divided by their spread over time, which takes two frames, so a shorter clip is padded."""
    limit = samples if max_seconds is None else round(max_seconds * extractor.sampling_rate)
    return max(min(samples, limit), 2 * extractor.hop_length)


def mel_frames(samples: np.ndarray, length: int, extractor: Any) -> torch.Tensor:
    """(frames, mel bins) of the first `length` samples. The last frame is padding, though it counts for a token."""
    samples = np.pad(samples[:length], (0, max(0, length - len(samples))))
    return extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"][0]


def audio_inputs(clips: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    if not clips:
        return {}
    features = torch.nn.utils.rnn.pad_sequence(list(clips), batch_first=True)
    lengths = torch.tensor([len(clip) - 1 for clip in clips])
    return {"input_features": features, "input_features_mask": torch.arange(features.shape[1]) < lengths[:, None]}


@dataclass(frozen=True)
class SoundClip(MediaItem):
    source: Source
    samples: int  # those that are used
    available: int
    extractor: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: Source, extractor: Any, subsampling: int, max_seconds: float | None) -> Self:
        available = require_audio_header(source).samples_at(extractor.sampling_rate)
        samples = kept_samples(available, extractor, max_seconds)
        frames = 1 + samples // extractor.hop_length
        return cls("audio", (frames,), audio_tokens(frames, subsampling), source, samples, available, extractor)

    def load(self) -> torch.Tensor:
        samples = decode_audio(self.source, self.extractor.sampling_rate, self.samples)
        return mel_frames(samples, self.samples, self.extractor)

    def recipe(self) -> tuple[object, ...]:
        return content_digest(self.source), self.samples, *(getattr(self.extractor, name) for name in _SETTINGS)

    @property
    def cut_seconds(self) -> float:
        return max(0, self.available - self.samples) / self.extractor.sampling_rate

    @property
    def cost(self) -> float:
        return _COST_PER_TOKEN * self.tokens

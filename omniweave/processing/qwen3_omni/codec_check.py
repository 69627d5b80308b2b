"""Whether a decoder understands an encoder's codes: a clip's round trip, beside one with its codes shuffled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torchaudio

from omniweave.errors import DataError
from omniweave.processing.conversation import Source, Speech
from omniweave.processing.media import decode_audio
from omniweave.processing.qwen3_omni.codec import SAMPLING_RATE, SpeechCodes

LEAST_LIKENESS, LEAST_MARGIN = 0.6, 0.3
_HOP, _LAGS = 240, 8  # a decoder may be early or late by up to a frame


@dataclass(frozen=True)
class CodecCheck:
    decoded: np.ndarray
    control: np.ndarray
    likeness: float
    control_likeness: float

    @property
    def matches(self) -> bool:
        return self.likeness >= max(LEAST_LIKENESS, self.control_likeness + LEAST_MARGIN)


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of how two log-mel spectrograms change in time, at the best small lag."""
    mel = torchaudio.transforms.MelSpectrogram(SAMPLING_RATE, 1024, hop_length=_HOP, f_max=4000, n_mels=40)
    length = min(len(first), len(second))
    powers = [mel(torch.from_numpy(each[:length]).float()) for each in (first, second)]
    ours, theirs = ((each + 1e-6 * each.max() + 1e-20).log() for each in powers)

    def centred(logs: torch.Tensor, start: int) -> torch.Tensor:
        part = logs[:, start : start + logs.shape[1] - 2 * _LAGS]
        return (part - part.mean(1, keepdim=True)).flatten()

    lags = range(2 * _LAGS + 1)
    return max(float(torch.cosine_similarity(centred(ours, _LAGS), centred(theirs, lag), 0)) for lag in lags)


def check_codec(clip: Source, encode: SpeechCodes, decode: Callable[[np.ndarray], np.ndarray]) -> CodecCheck:
    original = decode_audio(clip, SAMPLING_RATE)
    if len(original) < 2 * SAMPLING_RATE or not original.any():
        raise DataError("the check needs at least two seconds of speech")
    codes = encode(Speech(clip)).astype(np.int64)
    # Each codebook is shuffled in time on its own, so the control has the same codes and none of their order.
    decoded, control = decode(codes), decode(np.random.default_rng(0).permuted(codes, axis=1))
    return CodecCheck(decoded, control, likeness(original, decoded), likeness(original, control))

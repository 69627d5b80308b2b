"""Target speech as the codes that Qwen3-Omni's talker predicts.

Qwen released no encoder. Users report that code2wav decodes the first sixteen codebooks of Kyutai's Mimi, so that is
the default; `omniweave check-codec` tests the claim on a checkpoint.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from huggingface_hub.constants import HF_HOME
from transformers.utils import logging

from omniweave.errors import DataError, SetupError
from omniweave.processing.conversation import Source, Speech
from omniweave.processing.media import content_digest, decode_audio, file_stamp, require_audio_header

logger = logging.get_logger("transformers.omniweave")

SAMPLING_RATE, FRAME_SAMPLES, GROUPS, CODEBOOK_SIZE = 24_000, 1920, 16, 2048
DEFAULT_ENCODER = "kyutai/mimi"

Encoder = Callable[[np.ndarray], Any]
"""From one clip's float32 samples at 24 kHz, in whole frames, to (16, frames) codes."""


def count_frames(speech: Speech) -> int:
    """Reads only the header of a file."""
    if speech.source is not None:
        return -(-require_audio_header(speech.source).samples_at(SAMPLING_RATE) // FRAME_SAMPLES)
    if len(speech.codes) != GROUPS or max(map(max, speech.codes)) >= CODEBOOK_SIZE:
        raise DataError(f"`codes` must be {GROUPS} lists, one for each codebook, of numbers below {CODEBOOK_SIZE}")
    return len(speech.codes[0])


class MimiEncoder:
    """Loads on first use, so that a run whose clips are all cached never does."""

    def __init__(self, path: str | os.PathLike[str] = DEFAULT_ENCODER, device: str = "cpu") -> None:
        self.path, self.device, self._model = os.fspath(path), device, None
        files = sorted(Path(path).resolve().glob("*.safetensors")) if os.path.isdir(path) else []
        self.name = repr([(str(file), file_stamp(str(file))) for file in files] or self.path)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_model": None}

    @property
    def model(self) -> Any:
        if self._model is None:
            from transformers import MimiModel

            model, info = MimiModel.from_pretrained(self.path, dtype=torch.float32, output_loading_info=True)
            if info["missing_keys"] or model.config.frame_size != FRAME_SAMPLES:
                raise SetupError(f"{self.path} is not a Mimi model with frames of {FRAME_SAMPLES} samples")
            self._model = model.to(self.device)
        return self._model

    @torch.no_grad()
    def __call__(self, samples: np.ndarray) -> torch.Tensor:
        clip = torch.from_numpy(samples)[None, None].to(self.device)
        return self.model.encode(clip, num_quantizers=GROUPS).audio_codes[0].cpu()


class SpeechCodes:
    """Encodes clip by clip, so that no clip's codes depend on another's.

    Codes are kept on disk, by the clip's content and the encoder's `name`. One with no name is run every time.
    """

    def __init__(self, encoder: Encoder | str | os.PathLike[str] | None = None) -> None:
        self.encoder = encoder if callable(encoder) else MimiEncoder(encoder or DEFAULT_ENCODER)
        self.folder = Path(os.environ.get("HF_HOME", HF_HOME), "omniweave", "codes")

    def __call__(self, speech: Speech) -> np.ndarray:
        if speech.source is None:
            return np.array(speech.codes, np.int16)
        if (name := getattr(self.encoder, "name", None)) is None:
            return self._encode(speech.source)
        path = self.folder / f"{xxhash.xxh3_128_hexdigest(repr((name, content_digest(speech.source))).encode())}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(path)
        codes = self._encode(speech.source)
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".partial", delete=False) as file:
                np.save(file, codes)
            os.replace(file.name, path)
        except OSError as error:
            logger.warning_once(f"Speech codes cannot be kept in {self.folder}: {error.strerror}")
        return codes

    def _encode(self, source: Source) -> np.ndarray:
        samples = decode_audio(source, SAMPLING_RATE)
        # Mimi's codes for a part of a frame are reported to teach the talker to end in a burst of noise.
        samples = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))
        codes, shape = torch.as_tensor(self.encoder(samples)).cpu(), (GROUPS, len(samples) // FRAME_SAMPLES)
        if codes.shape != shape or codes.is_floating_point() or codes.min() < 0 or codes.max() >= CODEBOOK_SIZE:
            raise SetupError(
                f"the speech encoder must return {shape} integers from 0 to {CODEBOOK_SIZE - 1} for this clip; "
                f"it returned {tuple(codes.shape)} {codes.dtype}"
            )
        return codes.numpy().astype(np.int16)

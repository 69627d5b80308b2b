"""A reply to a recording that is still arriving.

The audio tower encodes windows of eight seconds independently, so finished ones need not wait. But mels are floored
relative to the loudest of the whole clip, and a louder sound can change an earlier window. So a window's features
are used only if its mels turn out to be the ones that they were made from.
"""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniweave.errors import DataError, SetupError
from omniweave.modeling.qwen3_omni.speech.devices import working_device
from omniweave.modeling.qwen3_omni.speech.stream import StreamEvent, evaluating, wants_audio
from omniweave.modeling.qwen3_omni.speech.voices import voice_ids
from omniweave.processing.media import decode_audio, encode_wav
from omniweave.processing.qwen3_omni.mel import mel_frames

_UPDATE_SECONDS = 2
_ROUNDING = 1e-5  # between mels of the same sound, computed within a shorter and a longer recording


class WindowEncoder:
    """Encodes one growing clip, and repeats only the windows that have changed."""

    def __init__(self, model: Any) -> None:
        config = model.config.thinker_config.audio_config
        self.tower, self.chunk = model.towers()["audio"], 2 * config.n_window
        self.window = config.n_window_infer // self.chunk * self.chunk
        self.known: dict[int, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def encode(self, mels: Tensor) -> Tensor:
        starts = list(range(0, len(mels), self.window))
        if len(starts) > 1 and len(mels) - starts[-1] < self.chunk:
            starts.pop()  # alone, less than one chunk is convolved differently
        for start, end in zip(starts, [*starts[1:], len(mels)], strict=True):
            frames, old = mels[start:end], self.known.get(start)
            if old is None or old[0].shape != frames.shape or (old[0] - frames).abs().max() > _ROUNDING:
                with evaluating(self.tower.modules[0]):
                    on_device = frames.to(working_device(self.tower.modules[0]))
                    self.known[start] = frames.clone(), self.tower.encode(on_device, [(len(frames),)])
        return torch.cat([self.known[start][1] for start in starts])


class _Recording:
    def __init__(self, model: Any, processor: Any, rate: int) -> None:
        self.model, self.processor, self.rate = model, processor, rate
        self.encoder, self.extractor = WindowEncoder(model), processor.feature_extractor

    def catch_up(self, chunks: list[np.ndarray]) -> None:
        if (
            sum(map(len, chunks)) / self.rate * self.extractor.sampling_rate
            < self.encoder.window * self.extractor.hop_length
        ):
            return
        mels = mel_frames(decode_audio(self._file(chunks), self.extractor.sampling_rate), self.extractor)
        # The last few frames still depend on sound to come.
        if finished := (len(mels) - 4) // self.encoder.window * self.encoder.window:
            self.encoder.encode(mels[:finished])

    def reply(self, chunks: list[np.ndarray], history: Sequence[Any], prompt: str, options: dict[str, Any]) -> Any:
        if not chunks:
            raise DataError("the recording holds no sound")
        turn = [{"type": "audio", "audio": self._file(chunks)}, {"type": "text", "text": prompt}]
        inputs = self.processor.encode([[*history, {"role": "user", "content": turn}]])
        masks = inputs["feature_attention_mask"].bool()
        *earlier, last = (padded.T[mask] for padded, mask in zip(inputs["input_features"], masks, strict=True))
        features = [*(WindowEncoder(self.model).encode(each) for each in earlier), self.encoder.encode(last)]
        return self.model.stream(**inputs.to(working_device(self.model)), audio_features=torch.cat(features), **options)

    def _file(self, chunks: list[np.ndarray]) -> bytes:
        return encode_wav(np.concatenate(chunks), self.rate)


def _samples(chunk: Any, first: np.ndarray | None) -> np.ndarray:
    """A copy, since a microphone's driver reuses its buffer."""
    samples = np.array(chunk.cpu().numpy() if isinstance(chunk, Tensor) else chunk)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fi" or (samples.ndim == 2 and samples.shape[1] > 8):
        raise DataError(
            f"a chunk must be (samples,) or (samples, channels) numbers, not {samples.dtype} {samples.shape}"
        )
    if first is not None and samples.size and (samples.dtype, samples.shape[1:]) != (first.dtype, first.shape[1:]):
        raise DataError("all chunks of a recording must have one dtype and one number of channels")
    return samples


async def stream_live(
    model: Any,
    chunks: AsyncIterable[Any],
    processor: Any,
    sampling_rate: int = 16_000,
    history: Sequence[Any] = (),
    prompt: str = "",
    **options: Any,
) -> AsyncGenerator[StreamEvent, None]:
    # Before anyone has spoken in vain.
    if sampling_rate < 1:
        raise SetupError(f"sampling_rate must be positive, not {sampling_rate}")
    if wants_audio(model, dict(options)):
        voice_ids(model.config.talker_config, options.get("speaker"), 1)
    recording, worker = _Recording(model, processor, sampling_rate), ThreadPoolExecutor(1)
    run = functools.partial(asyncio.get_running_loop().run_in_executor, worker)
    received: list[np.ndarray] = []
    fresh, encoding, events = 0, None, None
    try:
        async for chunk in chunks:
            if len(samples := _samples(chunk, received[0] if received else None)):
                received.append(samples)
                fresh += len(samples)
            if fresh >= _UPDATE_SECONDS * sampling_rate and (encoding is None or encoding.done()):
                if encoding is not None:
                    await encoding
                fresh, encoding = 0, run(recording.catch_up, received.copy())
        if encoding is not None:
            await encoding
        events = await run(recording.reply, received, history, prompt, options)
        while (event := await run(next, events, None)) is not None:
            yield event
    finally:
        closed = None if events is None else run(events.close)
        worker.shutdown(wait=False)
        if closed is not None:
            await closed

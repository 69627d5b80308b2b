"""The loop that interleaves thinker, talker and code2wav, and gives their work as it is made."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from omniweave.errors import SetupError
from omniweave.modeling.qwen3_omni.speech.frames import Talking
from omniweave.modeling.qwen3_omni.speech.sampling import Dice
from omniweave.modeling.qwen3_omni.speech.thinker import Thinking
from omniweave.modeling.qwen3_omni.speech.voices import voice_ids
from omniweave.modeling.qwen3_omni.speech.waveform import WaveformState


@dataclass(frozen=True)
class StreamEvent:
    """New text or new sound of one row of the batch."""

    index: int
    text_ids: Tensor | None = None  # (tokens,)
    audio: Tensor | None = None  # (samples,) float32 at 24 kHz
    codes: Tensor | None = None  # (groups, frames), behind `audio`


def wants_audio(model: Any, arguments: dict[str, Any]) -> bool:
    """Takes the arguments that decide it out of `arguments`."""
    asked, mode = arguments.pop("return_audio", None), arguments.pop("generation_mode", None)
    asked = mode != "text" if asked is None and mode is not None else asked
    if asked and not model.has_talker:
        raise SetupError("this model has no talker, so it cannot speak")
    return model.has_talker if asked is None else asked


def split_arguments(config: Any, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The thinker's and the talker's. A name with no prefix is the thinker's."""

    def of(stage: str) -> dict[str, Any]:
        return {name.removeprefix(stage): value for name, value in arguments.items() if name.startswith(stage)}

    # Positions come from the ids, which show where a soundtrack is.
    others = ("thinker_", "talker_", "token2wav_", "use_audio_in_video")
    plain = {name: value for name, value in arguments.items() if not name.startswith(others)}
    thinker = {"eos_token_id": config.im_end_token_id} | plain | of("thinker_")
    if thinker.get("max_new_tokens") is None:
        thinker["max_new_tokens"] = 1024
    shared = {name: plain[name] for name in ("compile_config", "disable_compile") if name in plain}
    return thinker, shared | of("talker_")


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In training mode, checkpointed layers would drop their cache."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Reply:
    """A batch's text and speech. The arguments are checked at once, and `events` does the work."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self.model, speaks = model, wants_audio(model, arguments)
        speaker, seed = arguments.pop("speaker", None), arguments.pop("seed", None)
        self.chunk_frames = arguments.pop("chunk_frames", 10)
        self.first_frames = min(self.chunk_frames, arguments.pop("first_chunk_frames", 1))
        if self.first_frames < 1:
            raise SetupError("chunk_frames and first_chunk_frames must be positive")
        if speaks and isinstance(model.talker.model.norm.weight, DTensor):
            raise SetupError("a sharded model cannot speak: save it, and load it without distributed_config")
        thinker, talker = split_arguments(model.config, arguments)
        rows = 0 if thinker.get("input_ids") is None else len(thinker["input_ids"])
        voices = voice_ids(model.config.talker_config, speaker, rows) if speaks else []
        dice = Dice.pair(seed, rows)
        self.thinking = Thinking(model, thinker, dice[0], speaks)
        self.talking = Talking(model.talker, voices, talker, dice[1]) if speaks else None

    @torch.no_grad()
    def events(self) -> Generator[StreamEvent, None, None]:
        with evaluating(self.model), contextlib.closing(self.thinking):
            yield from self._text()
            if self.talking is not None:
                with contextlib.closing(self.talking):
                    yield from self._speech(self.talking)
            while any(self.thinking.is_open):
                yield from self._text()

    def _text(self) -> Iterator[StreamEvent]:
        for row, token in self.thinking.step():
            yield StreamEvent(row, text_ids=self.thinking.sequences.new_tensor([token]))

    def _speech(self, talking: Talking) -> Iterator[StreamEvent]:
        """The talker takes one word a frame, so the thinker need only keep in step."""
        thinking, config, rows = self.thinking, self.model.config, range(len(self.thinking.is_open))
        talking.start([thinking.states(row) for row in rows])
        waveform, size = WaveformState(self.model.code2wav), self.first_frames
        waiting: list[tuple[Tensor, list[bool]]] = []
        spoken = 0
        while (codes := talking.frame()) is not None:
            waiting.append((codes, talking.is_open))
            if len(waiting) == size:
                yield from _sound(waveform, waiting)
                # Doubling keeps playback fed, while later chunks grow to a size that decodes efficiently.
                waiting, size = [], min(2 * size, self.chunk_frames)
            if any(thinking.is_open):
                yield from self._text()
            spoken += 1
            words = np.array([thinking.script(row).text(config, spoken + 1)[-1] for row in rows])
            talking.advance(thinking.embed(words))
        if waiting:
            yield from _sound(waveform, waiting)


def _sound(waveform: WaveformState, frames: list[tuple[Tensor, list[bool]]]) -> Iterator[StreamEvent]:
    counts = np.sum([is_open for _, is_open in frames], 0)
    stacked = torch.stack([codes for codes, _ in frames], 2)
    codes = [row[:, :count] for row, count in zip(stacked, counts, strict=True)]
    for row, audio in enumerate(waveform.decode(codes)):
        if counts[row]:
            yield StreamEvent(row, audio=audio, codes=codes[row])

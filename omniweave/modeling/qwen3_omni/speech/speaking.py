"""The methods with which Qwen3-Omni speaks."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator
from typing import Any

import torch
from torch import Tensor

from omniweave.errors import SetupError
from omniweave.modeling.qwen3_omni.speech import live, voices
from omniweave.modeling.qwen3_omni.speech.stream import Reply, StreamEvent, split_arguments, wants_audio


class Speaking:
    config: Any
    has_talker: bool
    talker: Any
    thinker: Any
    added_voices: dict[str, int] = {}  # since the checkpoint was read, so an adapter must carry them

    def _with_positions(self, inputs: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def stream(self, input_ids: Tensor | None = None, **kwargs: Any) -> Generator[StreamEvent, None, None]:
        """Text and speech as they are made. Work is done only while the next event is awaited, and `close` frees it.

        Args:
            speaker: the name of a voice, or one for each row.
            seed: row `i` samples as it would alone with `seed + i`. Drawn from torch's generator unless given.
            chunk_frames, first_chunk_frames: chunks of audio double from 1 frame of 80 ms up to 10, unless given.
            return_audio: False gives text alone.
            kwargs: the processor's outputs and `generate`'s arguments; the talker's begin with `talker_`.
        """
        return Reply(self, kwargs | {"input_ids": input_ids}).events()

    def stream_live(
        self, chunks: AsyncIterable[Any], processor: Any, **kwargs: Any
    ) -> AsyncGenerator[StreamEvent, None]:
        """`stream` for a user's turn that is still being recorded. Its finished windows are encoded meanwhile.

        Args:
            chunks: arrays of float or integer samples, (samples,) or (samples, channels).
            sampling_rate: theirs; 16,000 unless given.
            history: the earlier messages.
            prompt: text to follow the recording.
        """
        return live.stream_live(self, chunks, processor, **kwargs)

    def generate_text(self, **kwargs: Any) -> Any:
        return self.generate(**kwargs, return_audio=False)

    def generate(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        """All of `stream` at once, in upstream's form.

        Returns:
            The ids with their prompts. With speech, also (1, 1, samples) for one row, or a list of (samples,) for more.
        """
        speaks, kwargs = wants_audio(self, kwargs), kwargs | {"input_ids": input_ids}
        if not speaks and kwargs.get("seed") is None:
            # Text alone may use all that transformers has, such as beams and a given cache.
            for name in ("speaker", "seed", "chunk_frames", "first_chunk_frames"):
                kwargs.pop(name, None)
            soundtracks = {"use_audio_in_video": kwargs.get("use_audio_in_video", False)}
            return self.thinker.generate(**self._with_positions(split_arguments(self.config, kwargs)[0] | soundtracks))
        reply = Reply(self, {"chunk_frames": 25, "first_chunk_frames": 25, "return_audio": speaks} | kwargs)
        chunks: list[list[Tensor]] = [[] for _ in reply.thinking.sequences]
        for event in reply.events():
            if event.audio is not None:
                chunks[event.index].append(event.audio)
        sequences = reply.thinking.sequences
        if not speaks:
            return sequences
        sounds = [torch.cat(each) if each else torch.zeros(0, device=sequences.device) for each in chunks]
        return sequences, sounds[0][None, None] if len(sounds) == 1 else sounds

    @property
    def voices(self) -> list[str]:
        return sorted(self.config.talker_config.speaker_id or {}) if self.has_talker else []

    def add_voice(self, name: str, like: str | None = None) -> None:
        """A new voice, which sounds `like` another (Ethan unless given) until it is tuned."""
        if hasattr(self, "peft_config"):
            raise SetupError("add the voice before the adapter is made, so that the adapter saves it")
        name = name.strip().lower()
        self.name_voices({name: voices.copy_voice(self._talker_for_voices(), name, like)})

    def name_voices(self, rows: dict[str, int]) -> None:
        """Name rows of the talker's codec embedding, such as those that an adapter brings."""
        talker = self._talker_for_voices()
        named = (talker.config.speaker_id or {}) | rows
        if len(set(named.values())) < len(named):
            raise SetupError(f"this model has other voices in the rows of {', '.join(rows)}")
        self.config.talker_config.speaker_id = talker.config.speaker_id = named
        self.added_voices = self.added_voices | rows

    def _talker_for_voices(self) -> Any:
        if not self.has_talker:
            raise SetupError("this model has no talker, so it can have no voices")
        return self.talker

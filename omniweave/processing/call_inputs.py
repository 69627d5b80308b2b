"""Audio and video files given to a processor's `__call__` or `apply_chat_template`, read as training reads them."""

import os
from typing import Any

from omniweave.errors import SetupError
from omniweave.processing.conversation import Source
from omniweave.processing.media import decode_audio
from omniweave.processing.sources import SourceResolver


class ReadsMediaFiles:
    """Goes before a stock processor among the bases."""

    feature_extractor: Any

    def _decoded_audio(self, clip: Any) -> Any:
        if not isinstance(clip, str | bytes | os.PathLike | dict):
            return clip
        return decode_audio(SourceResolver(os.getcwd()).resolve(clip, "audio"), self.feature_extractor.sampling_rate)

    def _decoded_clips(self, audio: Any) -> list[Any]:
        is_batch = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], float))
        return [self._decoded_audio(clip) for clip in (audio if is_batch else [audio])]

    def _check_sampling_rate(self, options: dict[str, Any]) -> None:
        rate = self.feature_extractor.sampling_rate
        if options.get("sampling_rate", rate) != rate:
            raise SetupError(f'audio arrays must be at {rate} Hz, or given as {{"array": ..., "sampling_rate": ...}}')

    def _multimodal_inputs_from_conversations(self, conversations: Any, *args: Any, **kwargs: Any) -> Any:
        """The stock method would need librosa or torchcodec to read audio files."""

        def decoded(part: dict[str, Any]) -> dict[str, Any]:
            clip = next((part[key] for key in ("audio", "url", "path") if part.get(key) is not None), None)
            return {"type": "audio", "audio": self._decoded_audio(clip)} if part["type"] == "audio" else part

        conversations = [
            [{"content": [*map(decoded, turn["content"])]} for turn in turns if isinstance(turn.get("content"), list)]
            for turns in conversations
        ]
        return super()._multimodal_inputs_from_conversations(conversations, *args, **kwargs)  # type: ignore[misc]


def video_files(videos: Any) -> list[Source]:
    """The videos as sources if all of them are files, and otherwise nothing."""
    nested = videos if isinstance(videos, list | tuple) else [videos]
    flat = [video for entry in nested for video in (entry if isinstance(entry, list | tuple) else [entry])]
    if not all(isinstance(video, str | bytes | os.PathLike) for video in flat):
        return []
    return [SourceResolver(os.getcwd()).resolve(video, "video") for video in flat]

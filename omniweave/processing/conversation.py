"""The one form of a conversation that the rest of the package sees, and its Arrow row."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Source = str | bytes
"""An absolute path, perhaps with a range of its bytes, or the content of a media file."""

MAX_ROW_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Media:
    kind: str  # "image", "audio" or "video"
    source: Source | tuple[Source, ...]  # a tuple holds the frames of a video
    fps: float | None = None  # the rate to sample a video file at, or the rate of its list of frames
    soundtrack: Source | None = None  # equal to `source` for a video's own track

    def sources(self) -> Iterator[Source]:
        yield from self.source if isinstance(self.source, tuple) else [self.source]
        if self.soundtrack is not None:
            yield self.soundtrack


@dataclass(frozen=True)
class Speech:
    """How an assistant turn should sound: a clip, or its codes."""

    source: Source | None = None
    codes: tuple[tuple[int, ...], ...] = ()  # by codebook, then by frame
    speaker: str | None = None


@dataclass(frozen=True)
class Turn:
    role: str  # "system", "user", "assistant" or "tool"
    parts: tuple[str | Media, ...]
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    speech: Speech | None = None


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def media(self) -> list[Media]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]

    @property
    def speech(self) -> list[Speech]:
        return [turn.speech for turn in self.turns if turn.speech is not None]

    def sources(self) -> Iterator[Source]:
        yield from (source for medium in self.media for source in medium.sources())
        yield from (each.source for each in self.speech if each.source is not None)

    def to_row(self) -> dict[str, Any]:
        """The typed-parts dialect, in a shape that has one Arrow schema for every conversation."""
        messages = [
            {
                "role": turn.role,
                "content": [entry for part in (*turn.parts, turn.speech) if part for entry in _part_entries(part)],
                "reasoning_content": turn.reasoning or None,
                "tool_calls": json.dumps(turn.tool_calls) if turn.tool_calls else None,
            }
            for turn in self.turns
        ]
        return {"messages": messages, "tools": json.dumps(self.tools) if self.tools else None}


def _source_entry(source: Source) -> dict[str, Any]:
    return {"path": source} if isinstance(source, str) else {"bytes": source}


def _part_entries(part: str | Media | Speech) -> Iterator[dict[str, Any]]:
    if isinstance(part, str):
        yield {"type": "text", "text": part}
        return
    if isinstance(part, Speech):
        sound = {"codes": [*map(list, part.codes)]} if part.source is None else _source_entry(part.source)
        yield {"type": "audio", **sound, "speaker": part.speaker}
        return
    source = part.source
    entry = (
        {"frames": [_source_entry(frame) for frame in source]} if isinstance(source, tuple) else _source_entry(source)
    )
    if part.kind != "video":
        yield {"type": part.kind, **entry}
    elif part.soundtrack is None or part.soundtrack == source:
        yield {"type": "video", **entry, "fps": part.fps, "use_audio_in_video": part.soundtrack is not None}
    else:
        yield {"type": "video", **entry, "fps": part.fps}
        yield {"type": "audio", **_source_entry(part.soundtrack)}

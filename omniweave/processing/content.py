"""Read a message's content, in any dialect, as text, media and speech."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from omniweave.errors import DataError
from omniweave.processing.conversation import Media, Source, Speech
from omniweave.processing.sources import SourceResolver

KINDS = ("image", "audio", "video")
_TAG = re.compile(r"<(image|audio|video)>")
_PART_KINDS = {
    name: kind for kind in ("text", *KINDS) for name in (kind, f"{kind}_url", f"input_{kind}", f"output_{kind}")
} | {"codes": "audio"}
_SOUNDTRACK_FLAGS = ("use_audio_in_video", "load_audio_from_video", "use_audio")
_MAPPINGS = dict, Mapping  # the abstract class alone is slow to check
_UNSUPPORTED_PART_OPTIONS = ("video_start", "video_end", "audio_start", "audio_end")


class ContentReader:
    """Reads the content of a row's messages in order, handing out the entries of its media lists."""

    def __init__(self, row: Mapping[str, Any], resolver: SourceResolver) -> None:
        self.resolver = resolver
        columns = {kind: first_of(row, f"{kind}s", kind) for kind in KINDS}
        self.unclaimed = {kind: deque(as_list(column)) for kind, column in columns.items()}
        self.listed = {kind: len(entries) for kind, entries in self.unclaimed.items()}
        self.tags = {kind for kind in KINDS if columns[kind] is not None or any(self.listed.values())}

    def read(self, content: Any) -> tuple[str | Media, ...]:
        parts: list[str | Media] = []
        awaits_sound = False
        for entry in self._entries(content):
            kind, previous = _part_kind(entry), parts[-1] if parts else None
            if kind == "text":
                text = as_text(entry.get("text"))
                if not text:
                    continue
                if isinstance(previous, str):
                    parts[-1] = previous + text
                else:
                    parts.append(text)
            elif kind == "audio" and awaits_sound and isinstance(previous, Media):
                own_track = _part_value(entry, kind) is None and not self.listed[kind]
                sound = previous.source if own_track else self._source(entry, kind)
                parts[-1] = replace(previous, soundtrack=_soundtrack(sound))
            else:
                parts.append(self._media(entry, kind))
            awaits_sound = kind == "video" and first_of(entry, *_SOUNDTRACK_FLAGS) is None
        return tuple(parts)

    def read_answer(self, content: Any, message: Mapping[str, Any]) -> tuple[tuple[str | Media, ...], Speech | None]:
        """An assistant's first audio part is its speech."""
        entries = self._entries(content)
        entries += [] if message.get("codes") is None else [{"codes": message["codes"]}]
        place = next((place for place, entry in enumerate(entries) if _part_kind(entry) == "audio"), None)
        if place is None:
            return self.read(entries), None
        entry = entries.pop(place)
        speaker = first_of(entry, "speaker") or first_of(message, "speaker")
        speaker = as_text(speaker or "").strip().lower() or None
        if entry.get("codes") is not None:
            return self.read(entries), Speech(None, _codes(entry["codes"]), speaker)
        source = self._media(entry, "audio").source
        assert not isinstance(source, tuple)
        return self.read(entries), Speech(source, (), speaker)

    def untagged_clips(self) -> tuple[Media, ...]:
        """All of the row's clips, if its messages claimed none."""
        count = self.listed["audio"] if len(self.unclaimed["audio"]) == self.listed["audio"] else 0
        return tuple(self._media({}, "audio") for _ in range(count))

    def check_all_claimed(self) -> None:
        for kind, left in self.unclaimed.items():
            if left:
                listed = self.listed[kind]
                raise DataError(f"the row lists {listed} {kind} file(s) but has {listed - len(left)} <{kind}> tag(s)")

    def _entries(self, content: Any) -> list[Mapping[str, Any]]:
        entries = self._split_at_tags(content) if isinstance(content, str) else as_list(content)
        return [entry if isinstance(entry, _MAPPINGS) else {"type": "text", "text": entry} for entry in entries]

    def _split_at_tags(self, content: str) -> Iterator[dict[str, Any]]:
        for index, piece in enumerate(_TAG.split(content)):
            if index % 2 and piece in self.tags:
                yield {"type": piece, piece: self._claim(piece)}
            else:
                yield {"type": "text", "text": f"<{piece}>" if index % 2 else piece}

    def _claim(self, kind: str) -> Any:
        if not self.unclaimed[kind]:
            raise DataError(
                f"there are more <{kind}> tags than the {self.listed[kind]} {kind} file(s) that the row lists"
            )
        if (entry := self.unclaimed[kind].popleft()) is None:
            raise DataError(f"the row's list of {kind} files has an empty entry")
        return entry

    def _source(self, entry: Mapping[str, Any], kind: str) -> Source | tuple[Source, ...]:
        value = _part_value(entry, kind)
        value = self._claim(kind) if value is None else value
        if kind == "video" and isinstance(value, list | tuple):
            if not value:
                raise DataError("a video's list of frames is empty")
            return tuple(self.resolver.resolve(frame, "image") for frame in value)
        return self.resolver.resolve(value, kind)

    def _media(self, entry: Mapping[str, Any], kind: str) -> Media:
        for option in _UNSUPPORTED_PART_OPTIONS:
            if entry.get(option) is not None:
                raise DataError(f"`{option}` is not supported: cut the file itself")
        if entry.get("codes") is not None:
            raise DataError("`codes` are the speech of an assistant turn, which has at most one")
        source = self._source(entry, kind)
        if kind != "video":
            return Media(kind, source)
        fps = first_of(entry, "sample_fps", "fps")
        if fps is not None and not (isinstance(fps, int | float) and 0 < fps < float("inf")):
            raise DataError(f"`fps` must be a positive number, not {fps!r}")
        wants_sound = first_of(entry, *_SOUNDTRACK_FLAGS)
        if wants_sound not in (None, True, False):
            raise DataError(f"`use_audio_in_video` must be true or false, not {wants_sound!r}")
        return Media(kind, source, fps and float(fps), _soundtrack(source) if wants_sound else None)


def _codes(value: Any) -> tuple[tuple[int, ...], ...]:
    try:
        codes = np.asarray(value)
    except (ValueError, TypeError):
        codes = np.zeros(0)
    if codes.ndim != 2 or not codes.size or codes.dtype.kind not in "iu" or not 0 <= codes.min() <= codes.max() < 2**15:
        raise DataError("`codes` must be a list for each codebook, all of one length, of whole numbers from 0")
    return tuple(map(tuple, codes.tolist()))


def _soundtrack(source: Source | tuple[Source, ...]) -> Source | None:
    return None if isinstance(source, tuple) else source


def _part_kind(entry: Mapping[str, Any]) -> str:
    name = entry.get("type") or next((name for name in _PART_KINDS if entry.get(name) is not None), None)
    if (kind := _PART_KINDS.get(str(name).lower())) is None:
        raise DataError(f"unknown part type {name!r}; use text, image, audio or video")
    return kind


def _part_value(entry: Mapping[str, Any], kind: str) -> Any:
    value = first_of(entry, kind, f"{kind}_url", f"input_{kind}", "frames", "bytes", "path", "url")
    if entry.get("sampling_rate") is not None and not isinstance(value, str | bytes | Mapping | None):
        return {"array": value, "sampling_rate": entry["sampling_rate"]}
    return value


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        if isinstance(value, int | float) and not isinstance(value, bool):
            return str(value)
        raise DataError(f"expected text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text holds half of a character pair ({value[error.start]!a})") from error
    return value


def first_of(mapping: Mapping[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := mapping.get(key)) is not None:
            return value
    return None


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

"""Read a row, in any dialect that people use, as a `Conversation`."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from omniweave.errors import DataError
from omniweave.processing.conversation import Conversation, Media, Source, Speech, Turn
from omniweave.processing.sources import SourceResolver

KINDS = ("image", "audio", "video")
AUDIO_NEEDS_NO_TAG = "omniweave_audio_needs_no_tag"  # a column; in ChatML shards a clip may go unmentioned
PROBLEM = "omniweave_problem"  # the column in which a stored bad row keeps its fault
MAX_CHARACTERS, MAX_DEPTH = 8_000_000, 64
_TAG = re.compile(r"<(image|audio|video)>")
_TOOL_CALL = "tool call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), _TOOL_CALL),
}
_PART_KINDS = {
    name: kind for kind in ("text", *KINDS) for name in (kind, f"{kind}_url", f"input_{kind}", f"output_{kind}")
} | {"codes": "audio"}
_SOUNDTRACK_FLAGS = ("use_audio_in_video", "load_audio_from_video", "use_audio")
_UNSUPPORTED_PART_OPTIONS = ("video_start", "video_end", "audio_start", "audio_end")


def parse_row(row: Any, resolver: SourceResolver) -> Conversation | DataError:
    """The conversation, or what is wrong with the row."""
    if isinstance(row, DataError):
        return row
    if isinstance(row, dict) and row.get(PROBLEM):
        return DataError(row[PROBLEM])
    try:
        return parse_conversation(row, resolver)
    except DataError as error:
        return error
    except RecursionError:
        return DataError("the row is nested too deeply")


def parse_conversation(row: Any, resolver: SourceResolver) -> Conversation:
    """`row` is a list of messages, or a mapping that holds one beside its media lists, tools and system prompt."""
    if isinstance(row, list | tuple):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise DataError(f"a row must be an object with `messages`, not {type(row).__name__}")
    messages = from_json(_first(row, "messages", "conversations", "conversation"), "messages")
    if not isinstance(messages, list | tuple) or not messages:
        raise DataError("the row has no list of `messages` (or `conversations`)")

    reader = _ContentReader(row, resolver)
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        try:
            _add_turn(turns, message, reader)
        except DataError as error:
            raise DataError(f"message {number}: {error}") from error
    if row.get(AUDIO_NEEDS_NO_TAG):
        _insert_after_first_media(turns, reader.untagged_clips())
    reader.check_all_claimed()
    if row.get("system") and turns[0].role != "system":
        turns.insert(0, Turn("system", (_text(row["system"]),)))
    tools = tuple(map(_tool, _as_list(from_json(row.get("tools"), "tools"))))
    size = _characters(tools) + sum(_characters((*turn.parts, turn.reasoning, *turn.tool_calls)) for turn in turns)
    if size > MAX_CHARACTERS:
        raise DataError(f"it has {size:,} characters of text, and the limit is {MAX_CHARACTERS:,}")
    return Conversation(tuple(turns), tools)


def _characters(value: Any, depth: int = 0) -> int:
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth > MAX_DEPTH:
        raise DataError(f"a tool or its arguments are nested more deeply than the limit of {MAX_DEPTH} levels")
    return sum(
        _characters(each, depth + 1) for each in ([*value, *value.values()] if isinstance(value, dict) else value)
    )


def _insert_after_first_media(turns: list[Turn], clips: tuple[Media, ...]) -> None:
    number = next((number for number, turn in enumerate(turns) if turn.role == "user"), 0)
    parts = turns[number].parts
    place = max((place for place, part in enumerate(parts, 1) if isinstance(part, Media)), default=0)
    turns[number] = replace(turns[number], parts=(*parts[:place], *clips, *parts[place:]))


def _add_turn(turns: list[Turn], message: Any, reader: "_ContentReader") -> None:
    if not isinstance(message, Mapping):
        raise DataError(f"expected an object with `role` and `content`, not {type(message).__name__}")
    name, content = _first(message, "role", "from"), _first(message, "content", "value")
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise DataError(f"unknown role {name!r}; use system, user, assistant or tool")
    if role == _TOOL_CALL:
        caller = turns.pop() if turns and turns[-1].role == "assistant" else Turn("assistant", ())
        turns.append(replace(caller, tool_calls=caller.tool_calls + _tool_calls(content)))
        return
    tool_calls = _tool_calls(message.get("tool_calls"))
    if content is None and not tool_calls:
        raise DataError("it has no `content`")
    parts, speech = reader.read_answer(content, message) if role == "assistant" else (reader.read(content), None)
    reasoning = _text(_first(message, "reasoning_content", "reasoning", "thinking") or "")
    if role == "assistant":
        if not all(isinstance(part, str) for part in parts):
            raise DataError("an assistant turn can hold only text, and one clip or set of codes as its speech")
        if parts and str(parts[0]).lstrip().startswith("<think>") and "</think>" in str(parts[0]):
            thought, _, answer = str(parts[0]).lstrip().removeprefix("<think>").partition("</think>")
            reasoning, parts = reasoning or thought, tuple(filter(None, [answer.lstrip("\n")]))
        if speech is not None and not (parts := tuple(filter(None, ["".join(map(str, parts)).strip()]))):
            raise DataError("speech needs its words as the turn's text")
    turns.append(Turn(role, parts, reasoning.strip("\n") if reasoning.strip() else "", tool_calls, speech))


class _ContentReader:
    """Reads the content of a row's messages in order, handing out the entries of its media lists."""

    def __init__(self, row: Mapping[str, Any], resolver: SourceResolver) -> None:
        self.resolver = resolver
        columns = {kind: _first(row, f"{kind}s", kind) for kind in KINDS}
        self.unclaimed = {kind: deque(_as_list(column)) for kind, column in columns.items()}
        self.listed = {kind: len(entries) for kind, entries in self.unclaimed.items()}
        self.tags = {kind for kind in KINDS if columns[kind] is not None or any(self.listed.values())}

    def read(self, content: Any) -> tuple[str | Media, ...]:
        parts: list[str | Media] = []
        awaits_sound = False
        for entry in self._entries(content):
            kind, previous = _part_kind(entry), parts[-1] if parts else None
            if kind == "text":
                text = _text(entry.get("text"))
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
            awaits_sound = kind == "video" and _first(entry, *_SOUNDTRACK_FLAGS) is None
        return tuple(parts)

    def read_answer(self, content: Any, message: Mapping[str, Any]) -> tuple[tuple[str | Media, ...], Speech | None]:
        """An assistant's first audio part is its speech."""
        entries = self._entries(content)
        entries += [] if message.get("codes") is None else [{"codes": message["codes"]}]
        place = next((place for place, entry in enumerate(entries) if _part_kind(entry) == "audio"), None)
        if place is None:
            return self.read(entries), None
        entry = entries.pop(place)
        speaker = _first(entry, "speaker") or _first(message, "speaker")
        speaker = _text(speaker or "").strip().lower() or None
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
        entries = self._split_at_tags(content) if isinstance(content, str) else _as_list(content)
        return [entry if isinstance(entry, Mapping) else {"type": "text", "text": entry} for entry in entries]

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
        fps = _first(entry, "sample_fps", "fps")
        if fps is not None and not (isinstance(fps, int | float) and 0 < fps < float("inf")):
            raise DataError(f"`fps` must be a positive number, not {fps!r}")
        wants_sound = _first(entry, *_SOUNDTRACK_FLAGS)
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
    if str(name).lower() not in _PART_KINDS:
        raise DataError(f"unknown part type {name!r}; use text, image, audio or video")
    return _PART_KINDS[str(name).lower()]


def _part_value(entry: Mapping[str, Any], kind: str) -> Any:
    value = _first(entry, kind, f"{kind}_url", f"input_{kind}", "frames", "bytes", "path", "url")
    if entry.get("sampling_rate") is not None and not isinstance(value, str | bytes | Mapping | None):
        return {"array": value, "sampling_rate": entry["sampling_rate"]}
    return value


def _tool_calls(value: Any) -> tuple[dict[str, Any], ...]:
    calls = []
    for call in _as_list(from_json(value, "a tool call")):
        call = call.get("function") or call if isinstance(call, Mapping) else call
        if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
            raise DataError("a tool call needs a `name` and `arguments`")
        calls.append({"name": call["name"], "arguments": from_json(call.get("arguments"), "tool arguments") or {}})
    return tuple(calls)


def _tool(tool: Any) -> dict[str, Any]:
    tool = from_json(tool, "a tool")
    if not isinstance(tool, Mapping):
        raise DataError("each of `tools` must be a JSON schema object")
    return {"type": "function", "function": tool.get("function") or tool}


def _text(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise DataError(f"expected text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text holds half of a character pair ({value[error.start]!a})") from error
    return value


def from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value or "null") if isinstance(value, str | bytes) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} is not valid JSON: {error}") from error


def _first(mapping: Mapping[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

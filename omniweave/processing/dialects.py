"""Read a row, in any dialect that people use, as a `Conversation`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omniweave.errors import DataError
from omniweave.processing.content import ContentReader, as_list, as_text, first_of
from omniweave.processing.conversation import Conversation, Media, Turn
from omniweave.processing.sources import SourceResolver

AUDIO_NEEDS_NO_TAG = "omniweave_audio_needs_no_tag"  # a column; in ChatML shards a clip may go unmentioned
PROBLEM = "omniweave_problem"  # the column in which a stored bad row keeps its fault
MAX_CHARACTERS, MAX_DEPTH = 8_000_000, 64
_TOOL_CALL = "tool call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), _TOOL_CALL),
}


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
    messages = from_json(first_of(row, "messages", "conversations", "conversation"), "messages")
    if not isinstance(messages, list | tuple) or not messages:
        raise DataError("the row has no list of `messages` (or `conversations`)")

    reader = ContentReader(row, resolver)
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
        turns.insert(0, Turn("system", (as_text(row["system"]),)))
    tools = tuple(map(_tool, as_list(from_json(row.get("tools"), "tools"))))
    size = sum(len(part) for turn in turns for part in (*turn.parts, turn.reasoning) if isinstance(part, str))
    size += _characters((*tools, *(call for turn in turns for call in turn.tool_calls)))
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


def _add_turn(turns: list[Turn], message: Any, reader: ContentReader) -> None:
    if not isinstance(message, Mapping):
        raise DataError(f"expected an object with `role` and `content`, not {type(message).__name__}")
    name, content = first_of(message, "role", "from"), first_of(message, "content", "value")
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
    reasoning = as_text(first_of(message, "reasoning_content", "reasoning", "thinking") or "")
    if role == "assistant":
        if not all(isinstance(part, str) for part in parts):
            raise DataError("an assistant turn can hold only text, and one clip or set of codes as its speech")
        if parts and str(parts[0]).lstrip().startswith("<think>") and "</think>" in str(parts[0]):
            thought, _, answer = str(parts[0]).lstrip().removeprefix("<think>").partition("</think>")
            reasoning, parts = reasoning or thought, tuple(filter(None, [answer.lstrip("\n")]))
        if speech is not None and not (parts := tuple(filter(None, ["".join(map(str, parts)).strip()]))):
            raise DataError("speech needs its words as the turn's text")
    turns.append(Turn(role, parts, reasoning.strip("\n") if reasoning.strip() else "", tool_calls, speech))


def _tool_calls(value: Any) -> tuple[dict[str, Any], ...]:
    if value is None:
        return ()
    calls = []
    for call in as_list(from_json(value, "a tool call")):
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


def from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value or "null") if isinstance(value, str | bytes) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} is not valid JSON: {error}") from error

"""A conversation as the messages that Nemotron Omni's chat template takes."""

import itertools
from collections.abc import Callable
from typing import Any

from omniweave.processing.conversation import Conversation, Media, Turn
from omniweave.processing.rendering import ANSWER, BREAK, MEDIA

_TEMPLATE_ORDER = ("image", "video", "audio")


def template_messages(
    conversation: Conversation, escape: Callable[[str], str], escape_json: Callable[[Any], Any]
) -> list[dict[str, Any]]:
    def hide(text: str) -> str:
        """The template looks for think tags in answers, and deletes "/think" from questions."""
        return escape(text).replace("<think>", f"<{BREAK}think>").replace(f"<{BREAK}/think>", f"</{BREAK}think>")

    turns = conversation.turns
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages = []
    for index, turn in enumerate(turns):
        text = "".join(hide(part) if isinstance(part, str) else MEDIA for part in turn.parts)
        message: dict[str, Any] = {"role": turn.role, "content": _typed_parts(turn, text) or text}
        if turn.role == "assistant":
            # The template keeps reasoning only after the last question. Labels start where a generation prompt ends.
            message["reasoning_content"] = hide(turn.reasoning)
            first = "reasoning_content" if turn.reasoning and index > last_question else "content"
            message[first] = ANSWER + message[first]
            if turn.tool_calls:
                message["tool_calls"] = escape_json(turn.tool_calls)
        messages.append(message)
    return messages


def _typed_parts(turn: Turn, text: str) -> list[dict[str, str]] | None:
    """Given parts, the template lays the media out first and sorted by kind. Interleaved media stays in place."""
    kinds = [part.kind for part in turn.parts if isinstance(part, Media)]
    texts = [each for each in text.split(MEDIA) if each.strip()]
    is_between = bool(texts) and not (text.startswith(texts[0]) or text.endswith(texts[0]))
    is_sorted = all(_TEMPLATE_ORDER.index(a) <= _TEMPLATE_ORDER.index(b) for a, b in itertools.pairwise(kinds))
    if turn.role != "user" or not kinds or not is_sorted or len(texts) > 1 or is_between:
        return None
    return [*({"type": kind} for kind in kinds), {"type": "text", "text": "".join(texts)}]

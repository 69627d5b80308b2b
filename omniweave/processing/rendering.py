"""The one rendering of a conversation that training, inspection and generation share.

The published chat template writes the text. Marks travel through it beside the user's words, so labels and media
follow the structure of the messages and never a search for what a user might also have typed.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import BatchFeature, ProcessorMixin
from transformers.utils import cached_file
from transformers.utils.chat_template_utils import render_jinja_template

from omniweave.errors import DataError
from omniweave.processing.conversation import Conversation, Media, Speech
from omniweave.processing.dialects import parse_conversation
from omniweave.processing.patches import PatchFormat
from omniweave.processing.sample import IGNORED, Placement, Sample, Utterance
from omniweave.processing.sources import SourceResolver

# Unicode reserves these noncharacters for a program's internal use.
BREAK = "\ufdd0"  # hides a token that a user typed
ANSWER = "\ufdd1"  # labels start here, and run through the end token
MEDIA = "\ufdd2"
JOIN = "\ufdd3"  # takes away the newline that the template writes next
_MARKS = re.compile(f"[{BREAK}{ANSWER}{MEDIA}{JOIN}]")
_NOTICE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt", "Notice")
HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def read_notices(source: str | os.PathLike[str], **options: Any) -> dict[str, bytes]:
    """The licence files of a checkpoint, which must travel with whatever is derived from it."""
    options = {key: value for key, value in options.items() if key in HUB_OPTIONS}
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    paths = {name: cached_file(source, name, **options, **quiet) for name in _NOTICE_FILES}
    return {name: Path(path).read_bytes() for name, path in paths.items() if path is not None}


def write_notices(notices: dict[str, bytes], folder: str | os.PathLike[str]) -> None:
    for name, content in notices.items():
        Path(folder, name).write_bytes(content)


class TextEncoder:
    """Tokenizes rendered text, in which only the template's own special tokens become special ids."""

    def __init__(self, tokenizer: Any, cuts: Sequence[str], tags: Sequence[str] = ()) -> None:
        added = tokenizer.added_tokens_decoder
        self.special_ids = {token.content: index for index, token in added.items() if token.special}
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self.typed_tokens = re.compile(_any_of([*self.special_ids, *tags, "</think>"]))
        self.boundaries = re.compile(f"({_any_of([*self.special_ids, *cuts, ANSWER, MEDIA])})")
        self._encode_repeated = functools.lru_cache(1024)(self._encode)

    def escape(self, text: str) -> str:
        return self.typed_tokens.sub(lambda typed: typed[0][0] + BREAK + typed[0][1:], _MARKS.sub("", text))

    def escape_json(self, value: Any) -> Any:
        return json.loads(self.escape(json.dumps(value, ensure_ascii=False, default=str)))

    def split(self, rendered: str) -> list[str]:
        return [piece for piece in self.boundaries.split(rendered.replace(JOIN + "\n", "")) if piece]

    def encode(self, piece: str) -> Sequence[int]:
        if piece in self.special_ids:
            return (self.special_ids[piece],)
        return self._encode_repeated(piece) if len(piece) < 2000 else self._encode(piece)

    def _encode(self, piece: str) -> Sequence[int]:
        # Only the batch call can leave out the offsets.
        return self.backend.encode_batch_fast([piece.replace(BREAK, "")], add_special_tokens=False)[0].ids


def _any_of(words: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


class OmniProcessor(ProcessorMixin):
    """A model's processor supplies `template_messages`, `expand_media`, `media_inputs` and perhaps `positions`."""

    modalities: ClassVar[tuple[str, ...]]
    text_cuts: ClassVar[tuple[str, ...]] = ()  # text that is tokenized apart from its neighbours
    media_tags: ClassVar[tuple[str, ...]] = ()  # what the template writes for a typed part; it counts as MEDIA
    notices: dict[str, bytes] = {}

    def template_messages(self, conversation: Conversation, escape: Callable[[str], str]) -> list[dict[str, Any]]:
        """Messages for the chat template, with MEDIA for each medium and ANSWER where each answer starts."""
        raise NotImplementedError

    def expand_media(self, media: Media) -> tuple[np.ndarray, list[Placement]]:
        """The token ids that stand for a medium, and where its features go among them. Reads only headers."""
        raise NotImplementedError

    def media_inputs(self, media: Sequence[Placement]) -> dict[str, torch.Tensor]:
        """The decoded media under the names that the model's `forward` takes."""
        raise NotImplementedError

    def speech_frames(self, speech: Speech) -> int:
        """The length of an assistant turn's speech. Reads only headers."""
        raise DataError("this model does not speak, so an assistant turn can hold only text")

    def positions(self, length: int, media: Sequence[Placement]) -> np.ndarray:
        return np.arange(length, dtype=np.float32)[None]

    def limit_image_tokens(self, tokens: int) -> None:
        """Shrink images that would take more."""
        size = self.image_processor.size
        size.longest_edge = tokens * PatchFormat.of(self.image_processor).token_side ** 2
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)

    @property
    def template_variables(self) -> dict[str, Any]:
        return self.tokenizer.special_tokens_map

    @property
    def end_token(self) -> str:
        return self.tokenizer.eos_token

    @property
    def text_encoder(self) -> TextEncoder:
        return _text_encoder(self.tokenizer, len(self.tokenizer.added_tokens_decoder), self.text_cuts, self.media_tags)

    def renderer(self, with_positions: bool = True) -> Callable[..., Sample]:
        """`render` with its look-ups done once, for many rows. Measuring them needs no positions."""
        positions = self.positions if with_positions else lambda length, _: np.empty((0, length), np.float32)
        return functools.partial(self._render, self.text_encoder, self.template_variables, self.end_token, positions)

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Sample:
        """Token ids, labels and positions, without decoding any media."""
        return self.renderer()(conversation, add_generation_prompt)

    def _render(
        self,
        encoder: TextEncoder,
        variables: dict[str, Any],
        end_token: str,
        positions: Callable[[int, Sequence[Placement]], np.ndarray],
        conversation: Conversation,
        add_generation_prompt: bool = False,
    ) -> Sample:
        media = conversation.media
        for medium in media:
            if medium.kind not in self.modalities:
                raise DataError(f"this model takes no {medium.kind} input")
        (text,), _ = render_jinja_template(
            conversations=[self.template_messages(conversation, encoder.escape)],
            tools=encoder.escape_json(conversation.tools) if conversation.tools else None,
            chat_template=self.chat_template,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
        for tag in self.media_tags:
            text = text.replace(tag, MEDIA)
        answers = [turn for turn in conversation.turns if turn.role == "assistant"]
        if (text.count(MEDIA), text.count(ANSWER)) != (len(media), len(answers)):
            raise DataError("the chat template leaves out some of this conversation's turns or media")

        ids: list[int] = []
        labels: list[int] = []
        placements: list[Placement] = []
        utterances: list[Utterance] = []
        answering, waiting_media, waiting_answers, speech = False, iter(media), iter(answers), None
        for piece in encoder.split(text):
            if piece == ANSWER:
                answering, speech = True, next(waiting_answers).speech
                continue
            if piece == MEDIA:
                run, placed = self.expand_media(next(waiting_media))
                placements += [Placement(each.item, each.where + len(ids), each.seconds_per_grid) for each in placed]
                new_ids = run.tolist()
            else:
                new_ids = encoder.encode(piece)
            ids += new_ids
            labels += new_ids if answering else [IGNORED] * len(new_ids)
            if answering and piece == end_token:
                answering = False
                if speech is not None and not add_generation_prompt:
                    utterances.append(Utterance(speech, self.speech_frames(speech), len(ids) - 1))
        return Sample(
            np.array(ids, np.int64), np.array(labels, np.int64), positions(len(ids), placements), placements, utterances
        )

    def encode(self, rows: Sequence[Any], add_generation_prompt: bool = True, padding_side: str = "left") -> Any:
        """A padded batch of conversations in any dialect, rendered exactly as training renders them.

        With `add_generation_prompt` it is ready for `generate`; without, it also has `labels`.
        """
        resolver, render = SourceResolver(os.getcwd()), self.renderer()
        samples = [render(parse_conversation(row, resolver), add_generation_prompt) for row in rows]
        if any(sample.utterances for sample in samples):
            raise DataError("a padded batch cannot carry an assistant's speech: train on it with PackingCallback.pack")

        def padded(rows: list[np.ndarray], value: int) -> torch.Tensor:
            tensors = [torch.from_numpy(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, True, value, padding_side)

        batch = {
            "input_ids": padded([sample.input_ids for sample in samples], self.tokenizer.pad_token_id),
            "attention_mask": padded([np.ones_like(sample.input_ids) for sample in samples], 0),
        }
        if not add_generation_prompt:
            batch["labels"] = padded([sample.labels for sample in samples], IGNORED)
        return BatchFeature(batch | self.media_inputs([placed for sample in samples for placed in sample.media]))

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Self:
        processor = super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
        processor.notices = read_notices(pretrained_model_name_or_path, **kwargs)
        return processor

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        os.makedirs(save_directory, exist_ok=True)
        write_notices(self.notices, save_directory)
        return super().save_pretrained(os.fspath(save_directory), push_to_hub=push_to_hub, **kwargs)


@functools.lru_cache(4)
def _text_encoder(tokenizer: Any, added_tokens: int, cuts: tuple[str, ...], tags: tuple[str, ...]) -> TextEncoder:
    return TextEncoder(tokenizer, cuts, tags)

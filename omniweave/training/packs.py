"""A dataset of packs, and the collator that turns them into a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers.utils import logging

from omniweave.errors import DataError, SetupError
from omniweave.modeling.batch import FeatureStore, build_batch
from omniweave.modeling.context_parallel import padded_lengths
from omniweave.processing.conversation import Conversation, Speech
from omniweave.processing.lengths import Lengths
from omniweave.processing.loading import Rows
from omniweave.processing.packing import plan_packs
from omniweave.processing.qwen3_omni.codec import SpeechCodes
from omniweave.processing.rendering import OmniProcessor
from omniweave.processing.sample import Sample, Utterance
from omniweave.training.schedule import Deal, ScheduledDataset, Slot

logger = logging.get_logger("transformers.omniweave")


@dataclass
class PlannedRow:
    origin: str
    conversation: Conversation | DataError
    tokens: int


def too_long(tokens: int, max_length: int) -> str:
    return f"it has {tokens} tokens, more than max_length={max_length}"


class PackedDataset(ScheduledDataset):
    """Rows that are bad or too long are left out of the plan, and listed in `problems`."""

    def __init__(
        self, rows: Rows, lengths: Lengths, max_length: int, seed: int, share_prefixes: bool, deal: Deal
    ) -> None:
        self.rows, self.lengths, self.max_length = rows, lengths, max_length
        # A frame of speech costs about what a token does, so it takes a token's room.
        speech = lengths.speech_labels * bool(deal.speech_weight)
        padded = padded_lengths(lengths.tokens, deal.cp_size) + speech
        overlong = {
            index: f"{lengths.origin(index)}: {too_long(padded[index], max_length)}"
            for index in np.flatnonzero(padded > max_length).tolist()
        }
        self.problems = [problem for _, problem in sorted((lengths.problems | overlong).items())]
        openings = lengths.openings if share_prefixes and deal.cp_size == 1 else None
        self.plan = plan_packs(np.where(padded > max_length, 0, padded), max_length, seed, openings)
        super().__init__(len(self.plan), deal)
        self._labels, self._samples = self.plan.totals(lengths.label_tokens), np.diff(self.plan.bounds)
        self._speech_labels = self.plan.totals(speech)

    @property
    def tokens(self) -> int:
        return int(self.lengths.tokens[self.plan.rows].sum())

    @property
    def fill(self) -> float:
        return (self.tokens + self.speech_labels(slice(None))) / max(1, self.count * self.max_length)

    def content(self, number: int) -> list[PlannedRow]:
        indices = self.plan[number].tolist()
        read = zip(self.rows.read(indices), self.lengths.tokens[indices].tolist(), strict=True)
        return [PlannedRow(origin, conversation, tokens) for (origin, conversation), tokens in read]

    def totals(self, numbers: np.ndarray | slice) -> tuple[int, int]:
        return int(self._labels[numbers].sum()), int(self._samples[numbers].sum())

    def speech_labels(self, numbers: np.ndarray | slice) -> int:
        return int(self._speech_labels[numbers].sum())


@dataclass
class Collator:
    """Tokenizes and decodes, in the loader's workers."""

    processor: OmniProcessor
    deal: Deal
    share_prefixes: bool
    skip_bad_rows: bool
    store: FeatureStore | None = None
    model_type: tuple[Any, Any] | None = None  # the model's class and config, which can take a padded batch apart
    speech_codes: Callable[[Speech], np.ndarray] = field(default_factory=SpeechCodes)
    speaker: str | None = None  # of speech that names none

    def __call__(self, slots: Sequence[Slot]) -> dict[str, Any]:
        if not slots or not all(isinstance(slot, Slot) for slot in slots):
            raise SetupError(
                "packing.collate takes the items of packing.pack(dataset) or packing.share(dataset, collator)"
            )
        filled = [slot for slot in slots if slot.content is not None]
        step = replace(slots[0].step, packs=tuple(slot.number for slot in filled))
        step.speaks, step.speech_weight = self.deal.speaks, self.deal.speech_weight
        if step.evaluation_items is not None:
            step.evaluation_items *= len(slots)
        try:
            batch = self._build(filled, slots[0].cp_rank)
        except DataError as error:
            if not step.in_lockstep:
                raise
            # The model tells the other ranks, which would otherwise wait for this one forever.
            step.error, batch = str(error), build_batch([], self.deal.cp_size, slots[0].cp_rank)
        batch["layout"].step = step
        return dict(batch)

    def _build(self, slots: list[Slot], cp_rank: int) -> Any:
        def build(samples: list[Sample]) -> Any:
            return build_batch(samples, self.deal.cp_size, cp_rank, self.share_prefixes, self.store)

        if slots and slots[0].collator is not None:
            if self.model_type is None:
                raise SetupError("call packing.attach(model) first, or pass the callback to Trainer in `callbacks`")
            model_class, config = self.model_type
            return build(model_class.unpad(config, slots[0].collator([slot.content for slot in slots])))

        rows = [row for slot in slots for row in slot.content]
        # A rank decodes only its share, so a group agrees on what to skip only if each tries everything.
        if not (self.skip_bad_rows and self.deal.cp_size > 1):
            try:
                return build(self._render(rows, decode=False))
            except DataError:
                pass  # going row by row finds the one to name
        return build(self._render(rows, decode=True))

    def _encoded(self, utterance: Utterance) -> Utterance:
        codes, speech = self.speech_codes(utterance.speech), utterance.speech
        return replace(utterance, codes=codes, speech=Speech(speaker=speech.speaker or self.speaker))

    def _render(self, rows: list[PlannedRow], decode: bool) -> list[Sample]:
        render, samples = self.processor.renderer(), []
        for row in rows:
            try:
                if isinstance(row.conversation, DataError):
                    raise row.conversation
                sample = render(row.conversation)
                if len(sample) != row.tokens:
                    raise DataError(
                        f"it now has {len(sample)} tokens, not {row.tokens}: it or the processor has changed"
                    )
                for placed in sample.media if decode else ():
                    placed.item.load()
                sample.utterances = [self._encoded(each) for each in sample.utterances if self.deal.speech_weight]
                samples.append(sample)
            except DataError as error:
                if not (decode and self.skip_bad_rows):
                    raise DataError(f"{row.origin}: {error}") from error
                logger.warning(f"Skipped {row.origin}: {error}")
        return samples

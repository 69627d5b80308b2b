"""Which rank gets which pack at which step.

Accelerate deals consecutive batches of a sampler's indices to the ranks in turn, and repeats the first ones to
even out the last round. So a scheduled dataset has one slot for every place in that deal: the ranks of a
context-parallel group find the same pack in theirs, and the slots left over at the end are empty.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.utils.data import Dataset, Sampler

from omniweave.modeling.batch import Step


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def per_frame(labels: int, speech_labels: int) -> float | None:
    return labels / speech_labels if speech_labels else None


@dataclass
class Deal:
    """How batches are dealt. The callback fills this in from Trainer's arguments, for all of its datasets."""

    cp_size: int
    batch_size: int = 1
    evaluates_with_trainer: bool = False
    speech_weight: float = 1.0  # 0 leaves the rows' speech out
    speaks: bool = False  # a dataset is known to have speech, or the user has asked to tune the voice


class Draw(NamedTuple):
    """A training sampler's index. Carrying the epoch, it needs no state in the loader's workers."""

    slot: int
    seed: tuple[int, int] | None  # None keeps the planned order
    accumulation: int


@dataclass
class Slot:
    content: Any  # None for an empty slot
    number: int
    cp_rank: int
    step: Step
    collator: Callable[[list[Any]], Any] | None = None  # the user's own, for rows that are not packs


@functools.lru_cache(2)
def _order(count: int, seed: tuple[int, int] | None) -> np.ndarray:
    return np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)


class ScheduledDataset(Dataset[Slot]):
    """Gives each of `count` entries to exactly one context-parallel group per epoch."""

    collator: Callable[[list[Any]], Any] | None = None

    def __init__(self, count: int, deal: Deal) -> None:
        self.count, self.deal, self.world = count, deal, world_size()

    def content(self, number: int) -> Any:
        raise NotImplementedError

    def totals(self, numbers: np.ndarray | slice) -> tuple[int, int]:
        """The labelled tokens and the samples of these entries."""
        raise NotImplementedError

    def speech_labels(self, numbers: np.ndarray | slice) -> int:
        return 0

    def __len__(self) -> int:
        if self.world == 1:
            return self.count
        groups = self.world // self.deal.cp_size
        return -(-self.count // (groups * self.deal.batch_size)) * self.world * self.deal.batch_size

    def __getitem__(self, index: int | Draw) -> Slot:
        draw = index if isinstance(index, Draw) else Draw(range(len(self))[index], None, 0)
        size, cp_size = self.deal.batch_size, self.deal.cp_size
        batch, within = divmod(draw.slot, size)
        place, order = batch // cp_size * size + within, _order(self.count, draw.seed)

        step = Step(in_lockstep=self.world > 1)
        if draw.accumulation:
            per_step = draw.accumulation * self.world // cp_size * size
            first = batch // (self.world * draw.accumulation) * per_step
            labels, samples = self.totals(order[first : first + per_step])
            step.labels_per_sample = labels / samples if samples else None
            step.labels = labels
            step.labels_per_frame = per_frame(labels, self.speech_labels(order[first : first + per_step]))
        elif self.deal.evaluates_with_trainer and (whole := self._whole_totals)[0]:
            step.evaluation_labels_per_sample = whole[0] / whole[1]
            step.evaluation_labels_per_frame = per_frame(whole[0], whole[2])
            step.evaluation_items = whole[0] * self.world / len(self)
        number = int(order[place]) if place < self.count else -1
        return Slot(None if number < 0 else self.content(number), number, batch % cp_size, step, self.collator)

    @functools.cached_property
    def _whole_totals(self) -> tuple[int, int, int]:
        return *self.totals(slice(None)), self.speech_labels(slice(None))

    def __iter__(self) -> Iterator[Slot]:
        return (self[index] for index in range(len(self)))


class SharedRows(ScheduledDataset):
    """Rows for the user's own collator."""

    def __init__(self, rows: Any, collator: Callable[[list[Any]], Any], deal: Deal) -> None:
        super().__init__(len(rows), deal)
        self.rows, self.collator = rows, collator
        self.label_counts: np.ndarray | None = None

    def content(self, number: int) -> Any:
        return self.rows[number]

    def totals(self, numbers: np.ndarray | slice) -> tuple[int, int]:
        counts = np.zeros(0) if self.label_counts is None else self.label_counts[numbers]
        return int(counts.sum()), len(counts)


class EpochSampler(Sampler[Draw]):
    """Walks the slots in order; the dataset does the shuffling, so that it is the same on every rank."""

    def __init__(self, dataset: ScheduledDataset, seed: int | None, accumulation: int) -> None:
        self.dataset, self.seed, self.accumulation = dataset, seed, accumulation
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Draw]:
        seed = None if self.seed is None else (self.seed, self.epoch)
        self.epoch += 1
        return (Draw(slot, seed, self.accumulation) for slot in range(len(self)))

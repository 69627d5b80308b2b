"""Packs planned on the fly, from a stream of rows.

Each context-parallel group reads its own share of the stream and plans a buffer's worth of packs at a time. That
happens in the loader's sampler, in the main process, so the packs do not depend on the number of workers, which only
decode them. Before every optimizer step the ranks tell each other what they have.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.utils.data import Dataset, Sampler
from transformers.utils import logging

from omniweave.errors import DataError, SetupError
from omniweave.modeling.batch import Step
from omniweave.modeling.context_parallel import padded_lengths
from omniweave.processing.conversation import Conversation
from omniweave.processing.lengths import measure_row, report_cut_clips
from omniweave.processing.packing import plan_packs
from omniweave.processing.rendering import OmniProcessor
from omniweave.processing.streams import ConversationStream, Place
from omniweave.training.checks import NO_SPEECH
from omniweave.training.packs import PlannedRow, too_long
from omniweave.training.schedule import Deal, Slot, per_frame, world_size

logger = logging.get_logger("transformers.omniweave")

_BUFFER_BYTES = 512 * 2**20  # of media that the rows hold themselves


class Position(NamedTuple):
    """Where a group is: the start of its buffer in its share of the stream, and the packs that it has taken from it."""

    epoch: int = 0
    part: int = 0
    row: int = 0
    packs: int = 0


class _Row(NamedTuple):
    planned: PlannedRow
    length: int  # with the padding of context parallelism
    counts: dict[str, int]
    after: Place


class _Pack(NamedTuple):
    rows: list[PlannedRow]
    counts: Counter[str]  # the sums of its rows', and its "samples"
    after: Position


@dataclass
class PackStream(Dataset[Slot]):
    """What `pack` returns for a stream. Its indices are the slots themselves, from a `StreamSampler`."""

    stream: ConversationStream
    processor: OmniProcessor
    max_length: int
    buffer_packs: int
    seed: int
    share_prefixes: bool
    skip_bad_rows: bool
    deal: Deal
    skipped: int = 0  # rows of this rank's share

    def __post_init__(self) -> None:
        if self.buffer_packs < 1:
            raise SetupError(f"buffer_packs must be positive, not {self.buffer_packs}")

    def __getitem__(self, slot: Slot) -> Slot:
        if not isinstance(slot, Slot):
            raise SetupError("a stream of packs has no index: iterate over it, or over `packing.loader(packs)`")
        return slot

    def __len__(self) -> int:
        raise TypeError(
            "a stream of packs has no length. Train on it with the PackingCallback in `callbacks`; "
            "to evaluate, pack a dataset that has a length"
        )

    def __iter__(self) -> Iterator[Slot]:
        """One pass over all of the stream, as one process sees it."""
        packs = self.packs(0, 1, Position(), None)
        return (Slot(pack.rows, number, 0, Step()) for number, pack in enumerate(packs))

    def packs(self, group: int, groups: int, start: Position, seed: int | None) -> Iterator[_Pack]:
        """The rest of a group's share in one pass. With no seed, files and packs keep their order."""
        epoch, taken = start.epoch, start.packs
        place: Place = start.part, start.row
        rows = self._usable(self.stream.read(group, groups, None if seed is None else (seed, epoch), place))
        for buffer in self._buffers(rows):
            if cut := sum(row.counts["cut_clips"] for row in buffer):
                report_cut_clips(cut)
            shares = self.share_prefixes and self.deal.cp_size == 1
            openings = np.array([row.counts["opening"] for row in buffer]) if shares else None
            plan = plan_packs(np.array([row.length for row in buffer]), self.max_length, self.seed, openings)
            order = np.arange(len(plan))
            if seed is not None:
                np.random.default_rng((seed, epoch, group, *place)).shuffle(order)
            for count, number in enumerate(order[taken:].tolist(), taken + 1):
                own = [buffer[index] for index in plan[number]]
                counts = sum((Counter(row.counts) for row in own), Counter(samples=len(own)))
                yield _Pack([row.planned for row in own], counts, Position(epoch, *place, count))
            place, taken = buffer[-1].after, 0

    def _usable(self, rows: Iterator[tuple[Place, str, Any]]) -> Iterator[_Row]:
        render = self.processor.renderer(with_positions=False)
        for place, origin, conversation in rows:
            try:
                counts = measure_row(render, conversation)
                counts["speech_labels"] *= bool(self.deal.speech_weight)
                length = int(padded_lengths(np.array(counts["tokens"]), self.deal.cp_size)) + counts["speech_labels"]
                if length > self.max_length:
                    raise DataError(too_long(length, self.max_length))
            except DataError as error:
                if not self.skip_bad_rows:
                    raise DataError(f"{origin}: {error}\nFix it, or set skip_bad_rows to go on without it.") from error
                self.skipped += 1
                logger.warning(f"Skipped {origin}: {error} ({self.skipped} so far)")
                continue
            yield _Row(PlannedRow(origin, conversation, counts["tokens"]), length, counts, place)

    def _buffers(self, rows: Iterator[_Row]) -> Iterator[list[_Row]]:
        """Each stands alone, so that a run can resume from its start. A little room is left, since rows never fill
        their packs to the last token, and the excess would make a nearly empty pack."""
        buffer: list[_Row] = []
        tokens = size = 0
        for row in rows:
            if buffer and (tokens + row.length > (self.buffer_packs - 0.25) * self.max_length or size > _BUFFER_BYTES):
                yield buffer
                buffer, tokens, size = [], 0, 0
            buffer.append(row)
            tokens += row.length
            assert isinstance(row.planned.conversation, Conversation)
            size += sum(map(len, row.planned.conversation.sources()))
        if buffer:
            yield buffer


class StreamSampler(Sampler[Any]):
    """A pass ends when every group has run out; until then, those that have get empty packs.

    Accelerate deals a sampler's batches to the ranks in turn, so this rank's batch is repeated for each of them.
    """

    def __init__(
        self, dataset: PackStream, seed: int | None, accumulation: int, endless: bool, needs_speech: bool = False
    ) -> None:
        self.dataset, self.seed, self.accumulation, self.endless = dataset, seed, accumulation, endless
        self.world, self.rank = world_size(), dist.get_rank() if world_size() > 1 else 0
        # The loader draws ahead of the model, so its exchanges need a group of their own.
        self.group: Any = dist.new_group(backend="gloo") if self.world > 1 else None
        self.start = [Position()] * (self.world // dataset.deal.cp_size)
        self.awaits_speech = needs_speech
        self.steps_skipped = 0  # by the loader, before `start`
        self.after_steps: deque[list[Position]] = deque()  # of the steps drawn and not yet made

    def resume(self, positions: list[list[int]], steps_skipped: int) -> None:
        if not positions:
            raise SetupError("the checkpoint is not from a run on a stream: set ignore_data_skip to go on from it")
        if len(positions) != len(self.start):
            raise SetupError(
                f"the stream was divided among {len(positions)} data-parallel ranks, not {len(self.start)}: resume "
                "with as many, or set ignore_data_skip to start the data again"
            )
        self.start, self.steps_skipped = [Position(*each) for each in positions], steps_skipped
        self.awaits_speech = False

    def set_epoch(self, epoch: int) -> None:
        if not self.endless:
            self.start = [Position(epoch)] * len(self.start)

    def __iter__(self) -> Iterator[Any]:
        batch_size = self.dataset.deal.batch_size
        yield from itertools.repeat(None, self.steps_skipped * self.accumulation * self.world * batch_size)
        positions = self.start
        while True:
            is_whole, is_empty = not any(each.packs for each in positions), True
            for number, (slots, after) in enumerate(self._steps(positions), 1):
                is_empty = False
                self.awaits_speech = self.awaits_speech and not slots[0].step.labels_per_frame
                if self.awaits_speech and number * len(slots) >= self.dataset.buffer_packs:
                    raise DataError(
                        f"{NO_SPEECH} in the stream's first {self.dataset.buffer_packs} packs (buffer_packs)"
                    )
                if self.endless:
                    self.after_steps.append(after)
                for first in range(0, len(slots), batch_size):
                    yield from slots[first : first + batch_size] * self.world
            if is_whole and is_empty:
                raise DataError("no row of the stream can be used, or it cannot be read a second time")
            if is_whole and self.awaits_speech:
                raise DataError(NO_SPEECH)
            positions = [Position(positions[0].epoch + 1)] * len(positions)
            if not self.endless:
                self.start = positions
                return

    def _steps(self, positions: list[Position]) -> Iterator[tuple[list[Slot], list[Position]]]:
        """This rank's slots in each remaining step of a pass, and where all groups are after it."""
        deal = self.dataset.deal
        (group, cp_rank), count = divmod(self.rank, deal.cp_size), self.accumulation * deal.batch_size
        packs, position = self.dataset.packs(group, len(positions), positions[group], self.seed), positions[group]
        while True:
            try:
                own, problem = list(itertools.islice(packs, count)), None
            except DataError as error:
                own, problem = [], str(error)
            position = own[-1].after if own else position
            notes: list[Any] = [(sum((pack.counts for pack in own), Counter[str]()), position, problem)]
            if self.group is not None:
                dist.all_gather_object(notes := notes * self.world, notes[0], self.group)
            if problems := [note[-1] for note in notes if note[-1]]:
                raise DataError("\n".join(dict.fromkeys(problems)))
            counts, after, _ = zip(*notes[:: deal.cp_size], strict=True)
            if not (total := sum(counts, Counter[str]())):
                return
            step = Step(total["label_tokens"], total["label_tokens"] / total["samples"], in_lockstep=self.world > 1)
            step.labels_per_frame = per_frame(total["label_tokens"], total["speech_labels"])
            slots = [Slot(pack.rows, hash(pack.after), cp_rank, step) for pack in own]
            yield slots + [Slot(None, -1, cp_rank, step)] * (count - len(own)), list(after)

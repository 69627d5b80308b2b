"""Rows that are read in passing and never indexed, divided among the ranks that train on them."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from datasets.distributed import split_dataset_by_node

from omniweave.errors import DataError
from omniweave.processing.conversation import Conversation
from omniweave.processing.dialects import parse_row
from omniweave.processing.files import drop_nulls, read_rows, stop_decoding_media
from omniweave.processing.sources import Fetch, SourceResolver

Place = tuple[int, int]
"""A part of a reader's share, and the rows of it that are behind."""
_Part = tuple[Callable[[], Iterable[tuple[str, Any]]], str, int, int]  # rows, their folder, and a first row and stride


@dataclass(frozen=True)
class ConversationStream:
    """Files, or any iterable of rows. `PackingCallback.pack` packs it on the fly."""

    files: Sequence[str] = ()
    rows: Iterable[Any] = ()
    fetch: Fetch | None = None

    def read(
        self, reader: int = 0, readers: int = 1, seed: tuple[int, int] | None = None, start: Place = (0, 0)
    ) -> Iterator[tuple[Place, str, Conversation | DataError]]:
        """One reader's share, each row with the place to start from after it. `seed` ends with the pass's number."""
        parts = self._file_parts(reader, readers, seed) if self.files else [self._row_part(reader, readers, seed)]
        for number, (rows, folder, first, stride) in enumerate(parts[start[0] :], start[0]):
            resolver, behind = SourceResolver(folder, self.fetch), start[1] if number == start[0] else 0
            own = itertools.islice(_until_damaged(rows()), first + behind * stride, None, stride)
            for count, (origin, row) in enumerate(own, behind + 1):
                yield (number, count), origin, parse_row(row, resolver)

    def _file_parts(self, reader: int, readers: int, seed: tuple[int, int] | None) -> list[_Part]:
        """Whole files while they go round; the readers take turns at the rows of the rest."""
        order = range(len(self.files)) if seed is None else np.random.default_rng(seed).permutation(len(self.files))
        files, whole = [self.files[index] for index in order], len(self.files) // readers * readers
        shares = [(file, 0, 1) for file in files[reader:whole:readers]]
        shares += [(file, (reader + turn) % readers, readers) for turn, file in enumerate(files[whole:])]
        return [
            (lambda file=file: read_rows(file), os.path.dirname(os.path.abspath(file)), first, stride)  # type: ignore[misc]
            for file, first, stride in shares
        ]

    def _row_part(self, reader: int, readers: int, seed: tuple[int, int] | None) -> _Part:
        rows, name = self.rows, "row {} of the stream"
        if isinstance(rows, datasets.IterableDataset):
            stop_decoding_media(features := copy.deepcopy(rows.features))
            rows = (rows.cast(features) if features else rows).with_format(None)
            if readers > 1 and rows.num_shards % readers == 0:
                rows, name = split_dataset_by_node(rows, reader, readers), f"row {{}} of share {reader + 1}"
                reader, readers = 0, 1
            rows.set_epoch(0 if seed is None else seed[1])
        numbered = ((name.format(number), drop_nulls(row)) for number, row in enumerate(rows, 1))
        return lambda: numbered, os.getcwd(), reader, readers


def _until_damaged(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A stream finds a damaged file only in mid-run, so that counts as a bad row and can be skipped."""
    try:
        yield from rows
    except DataError as error:
        yield "the rest of a file", error

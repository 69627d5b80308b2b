"""Plan which rows share a pack."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

# Rows that open alike are packed together to compute their prefix once. Beyond this many the saving is small,
# and the pack would lose its variety.
_MOST_ALIKE = 8
_WORTH_GAPS = 0.9  # packs are left emptier only if that cuts the work to this fraction


@dataclass(frozen=True)
class PackPlan:
    rows: np.ndarray
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, pack: int) -> np.ndarray:
        return self.rows[self.bounds[pack] : self.bounds[pack + 1]]

    def totals(self, per_row: np.ndarray) -> np.ndarray:
        return np.diff(np.r_[0, np.cumsum(per_row[self.rows])][self.bounds])


def plan_packs(lengths: np.ndarray, capacity: int, seed: int, openings: np.ndarray | None = None) -> PackPlan:
    """Put every row with a positive length, which must not exceed `capacity`, into exactly one pack.

    Rows with the same nonzero entry in `openings` begin alike.
    """
    fullest = _best_fit(lengths, capacity, seed, openings)
    if openings is None or (unsplit := _with_small_groups_whole(lengths, capacity, seed, openings)) is None:
        return fullest
    work = [_estimated_work(plan, lengths, openings) for plan in (unsplit, fullest)]
    return unsplit if len(unsplit) <= len(fullest) or work[0] < _WORTH_GAPS * work[1] else fullest


def _with_small_groups_whole(lengths: np.ndarray, capacity: int, seed: int, openings: np.ndarray) -> PackPlan | None:
    """Pack a few questions about one image as one item, even where splitting them would fill a gap."""
    rows = np.flatnonzero(lengths)
    _, first, group, counts = np.unique(openings[rows], return_index=True, return_inverse=True, return_counts=True)
    is_small = (counts > 1) & (counts <= _MOST_ALIKE) & (np.bincount(group, lengths[rows]) <= capacity)
    is_whole = is_small[group] & (openings[rows] != 0)
    if not is_whole.any():
        return None
    leaders = np.where(is_whole, rows[first][group], rows)
    items = _best_fit(np.bincount(leaders, lengths[rows], len(lengths)).astype(np.int64), capacity, seed, openings)
    places = np.zeros(len(lengths), np.int64)
    places[items.rows] = np.arange(len(items.rows))
    order = np.argsort(places[leaders], kind="stable")
    return PackPlan(rows[order], np.searchsorted(places[leaders][order], items.bounds))


def _estimated_work(plan: PackPlan, lengths: np.ndarray, openings: np.ndarray) -> int:
    """The tokens of the rows that do not open like the one before them in their pack."""
    ordered = openings[plan.rows]
    repeats = np.r_[False, (ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)]
    repeats[plan.bounds[:-1]] = False
    return int(lengths[plan.rows[~repeats]].sum())


def _best_fit(lengths: np.ndarray, capacity: int, seed: int, openings: np.ndarray | None) -> PackPlan:
    """A pack starts with the longest row left, takes rows in a seeded order while they fit, and is closed with the
    rows that fit its gap best. Sorting alone would fill as well, but would make each pack one kind of sample."""
    order = np.random.default_rng(seed).permutation(np.flatnonzero(lengths))
    pool = _Pool(order.tolist(), lengths.tolist(), None if openings is None else openings.tolist())
    rows: list[int] = []
    bounds = [0]
    while (row := pool.longest(capacity)) is not None:
        room = capacity
        while row is not None:
            for taken in pool.take_with_alike(row, room):
                rows.append(taken)
                room -= pool.lengths[taken]
            row = pool.next_in_order()
            if row is not None and pool.lengths[row] > room:
                row = pool.longest(room)
        bounds.append(len(rows))
    return PackPlan(np.array(rows, dtype=np.int64), np.array(bounds))


class _Pool:
    """The rows not yet packed. Taken rows leave each index lazily, which keeps planning linear."""

    def __init__(self, order: list[int], lengths: list[int], openings: list[int] | None) -> None:
        self.lengths, self.openings = lengths, openings
        self.taken = bytearray(len(lengths))
        self.order = order
        self.by_length: dict[int, list[int]] = defaultdict(list)
        self.by_opening: dict[int, list[int]] = defaultdict(list)
        for row in reversed(order):
            self.by_length[lengths[row]].append(row)
            if openings and openings[row]:
                self.by_opening[openings[row]].append(row)
        self.distinct_lengths = sorted(self.by_length)

    def _last_free(self, rows: list[int]) -> int | None:
        while rows and self.taken[rows[-1]]:
            rows.pop()
        return rows[-1] if rows else None

    def next_in_order(self) -> int | None:
        return self._last_free(self.order)

    def longest(self, room: int) -> int | None:
        while index := bisect_right(self.distinct_lengths, room):
            if (row := self._last_free(self.by_length[self.distinct_lengths[index - 1]])) is not None:
                return row
            del self.distinct_lengths[index - 1]
        return None

    def take_with_alike(self, first: int, room: int) -> list[int]:
        alike = self.by_opening.get(self.openings[first], []) if self.openings else []
        rows: list[int] = []
        row: int | None = first
        while row is not None and self.lengths[row] <= room and len(rows) < _MOST_ALIKE:
            self.taken[row] = True
            rows.append(row)
            room -= self.lengths[row]
            row = self._last_free(alike)
        return rows

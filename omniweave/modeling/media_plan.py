"""Which rank encodes each medium of a pack, and how its features reach their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from omniweave.processing.sample import MediaItem

Piece = tuple[MediaItem, int]
"""Some blocks of an item, and the number of its first feature among all of the pack's."""


@dataclass
class TowerPlan:
    """One rank's part in one tower's work. Its features are those it encodes, then those it has from the cache."""

    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the items to encode
    tokens: list[int] = field(default_factory=list)
    cache_keys: list[str | None] = field(default_factory=list)
    rescaling: tuple[np.ndarray, np.ndarray] | None = None
    picks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # features to send, by destination
    sent: list[int] | None = None  # how many go to each rank; None when nothing crosses ranks
    received: list[int] | None = None
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # where the received ones belong


def number_features(items: Sequence[MediaItem]) -> dict[MediaItem, int]:
    """The number of the first feature of each distinct item."""
    distinct = list(dict.fromkeys(items))
    return dict(zip(distinct, np.cumsum([0] + [item.tokens for item in distinct]).tolist(), strict=False))


def assign_pieces(first_features: dict[MediaItem, int], cp_size: int) -> list[list[Piece]]:
    """Share the tower work among the ranks, costliest block first. A rank's blocks of one item are consecutive."""
    if cp_size == 1:
        return [list(first_features.items())]
    loads = np.zeros(cp_size)
    pieces: list[list[Piece]] = [[] for _ in range(cp_size)]
    for item, feature in sorted(first_features.items(), key=lambda entry: -entry[0].cost / entry[0].blocks):
        counts = np.zeros(cp_size, np.int64)
        for _ in range(item.blocks):
            rank = int(loads.argmin())
            counts[rank] += 1
            loads[rank] += item.cost / item.blocks
        for rank, (count, end) in enumerate(zip(counts.tolist(), np.cumsum(counts).tolist(), strict=True)):
            if count:
                part = item.part(end - count, end)
                pieces[rank].append((part, feature))
                feature += part.tokens
    return pieces


def route(
    plan: TowerPlan, pieces: list[list[Piece]], features: np.ndarray, owners: np.ndarray, rank: int, local: np.ndarray
) -> None:
    """Fill in the plan's exchange.

    Args:
        pieces: what each rank encodes for this tower, in the order of its output.
        features: for every computed token of the pack, its feature's number, or -1.
        owners: the rank of each of those tokens.
        local: the row of each on its own rank.
    """
    encoder, offset = np.full((2, features.max() + 2), -1)
    for each_rank, own in enumerate(pieces):
        numbers = np.concatenate([np.zeros(0, np.int64), *(first + np.arange(item.tokens) for item, first in own)])
        encoder[numbers], offset[numbers] = each_rank, np.arange(len(numbers))
    encoders = encoder[features]  # -1 for text, and for the other towers' features

    outgoing = np.flatnonzero(encoders == rank)
    outgoing = outgoing[np.argsort(owners[outgoing], kind="stable")]
    incoming = np.flatnonzero((encoders >= 0) & (owners == rank))
    incoming = incoming[np.argsort(encoders[incoming], kind="stable")]
    plan.picks, plan.rows = offset[features[outgoing]], local[incoming]
    if len(pieces) > 1:
        plan.sent = np.bincount(owners[outgoing], minlength=len(pieces)).tolist()
        plan.received = np.bincount(encoders[incoming], minlength=len(pieces)).tolist()

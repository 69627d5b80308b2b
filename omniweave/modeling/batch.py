"""The packed batch that every model takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypedDict

import numpy as np
import torch
from torch import Tensor

from omniweave.modeling.attention_kernels import Segments
from omniweave.modeling.context_parallel import Shard, padded_lengths, split_attention, zigzag_owners
from omniweave.modeling.media_plan import Piece, TowerPlan, assign_pieces, number_features, route
from omniweave.modeling.prefixes import share_prefixes
from omniweave.processing.sample import IGNORED, MediaItem, Placement, Sample


class FeatureStore(Protocol):
    """Features of frozen towers from earlier steps."""

    def key(self, item: MediaItem) -> str | None: ...

    def read(self, key: str) -> Tensor | None: ...

    def write(self, keys: Sequence[str | None], features: Sequence[Tensor]) -> None: ...


@dataclass
class Step:
    """What the data schedule knows about the optimizer step, or the evaluation, that a batch is part of."""

    labels: int = 0  # in all of its batches, on all ranks; 0 when not known
    labels_per_sample: float | None = None
    # For Trainer's evaluation: a divisor that makes its mean of batch losses the mean over the dataset's tokens.
    evaluation_items: float | None = None
    evaluation_labels_per_sample: float | None = None
    # A frame of speech counts as this many labels, so that one divisor gives the mean of each. None without speech.
    labels_per_frame: float | None = None
    evaluation_labels_per_frame: float | None = None
    speaks: bool = False  # the run has speech, if perhaps not in this batch
    speech_weight: float = 1.0
    in_lockstep: bool = False  # every rank has a batch now, so they can compare notes
    packs: tuple[int, ...] = ()
    error: str | None = None


@dataclass
class SpokenTurn:
    start: int  # of its sample, among the pack's tokens
    ids: np.ndarray  # of its sample, up to the turn's end token
    media: list[Placement]
    speaker: str
    codes: np.ndarray  # (groups, frames)


@dataclass
class Layout:
    """The structure of a pack. It stays on the host, where no mixed-precision policy can round it.

    A token is an entry of `input_ids`: all of the pack's, or this rank's under context parallelism. A row is what
    the decoder computes; there are fewer rows than tokens when samples share a prefix.
    """

    cu_seqlens: np.ndarray  # the boundaries of the samples in the whole pack
    cu_seqlens_padded: np.ndarray
    max_seqlen: int
    label_count: int  # of the whole pack
    token_indices: np.ndarray  # the place of each token in the whole pack
    positions: np.ndarray  # (axes, rows)
    segments: Segments
    computed: np.ndarray | None = None  # the token behind each row, if they differ
    token_rows: np.ndarray | None = None  # and the row behind each token
    shard: Shard | None = None
    towers: dict[str, TowerPlan] = field(default_factory=dict)
    step: Step = field(default_factory=Step)
    speech: list[SpokenTurn] = field(default_factory=list)

    @property
    def sample_indices(self) -> np.ndarray:
        return np.searchsorted(self.cu_seqlens, self.token_indices, "right") - 1


class PackedBatch(TypedDict):
    input_ids: Tensor  # (1, tokens)
    labels: Tensor  # aligned with `input_ids`
    shift_labels: Tensor  # what each token predicts, within its own sample
    media: dict[str, Tensor]  # each tower's input under its name, and its stored features under "<name>.stored"
    layout: Any


def build_batch(
    samples: Sequence[Sample],
    cp_size: int = 1,
    cp_rank: int = 0,
    share: bool = True,
    store: FeatureStore | None = None,
) -> PackedBatch:
    """One rank's batch for a pack. Only the media that this rank encodes is decoded."""
    lengths = np.array([len(sample) for sample in samples], np.int64)
    bounds = np.r_[0, np.cumsum(lengths)]
    nothing = np.zeros(0, np.int64)
    ids = np.concatenate([nothing, *(sample.input_ids for sample in samples)])
    labels = np.concatenate([nothing, *(np.r_[IGNORED, sample.labels[1:]] for sample in samples)])
    shifted = np.concatenate([nothing, *(np.r_[sample.labels[1:], IGNORED] for sample in samples)])
    positions = np.concatenate([sample.positions for sample in samples] or [np.zeros((1, 0), np.float32)], 1)

    first_features = number_features([placed.item for sample in samples for placed in sample.media])
    features = np.full(len(ids), -1)
    for start, sample in zip(bounds, samples, strict=False):
        for placed in sample.media:
            features[start + placed.where] = first_features[placed.item] + np.arange(placed.item.tokens)

    owners = zigzag_owners(lengths, cp_size) if cp_size > 1 else np.zeros(len(ids), np.int64)
    mine = np.flatnonzero(owners == cp_rank)
    attention_bounds = bounds if len(ids) else np.arange(2)
    layout = Layout(
        cu_seqlens=bounds,
        cu_seqlens_padded=np.r_[0, np.cumsum(padded_lengths(lengths, cp_size))],
        max_seqlen=int(padded_lengths(lengths, cp_size).max(initial=0)),
        label_count=int((shifted != IGNORED).sum()),
        token_indices=mine,
        positions=positions[:, mine],
        segments=Segments(attention_bounds, attention_bounds, causal=True),
        speech=[turn for start, sample in zip(bounds, samples, strict=False) for turn in _spoken_turns(start, sample)],
    )
    if cp_size > 1:
        layout.segments, layout.shard = split_attention(bounds, owners, cp_size, cp_rank)
    elif share and (shared := share_prefixes(_identities(ids, features, positions), bounds)):
        layout.computed, layout.token_rows, layout.segments = shared
        layout.positions, features, owners = positions[:, shared[0]], features[shared[0]], owners[shared[0]]

    media: dict[str, Tensor] = {}
    all_pieces = assign_pieces(first_features, cp_size)
    for tower in sorted({item.tower for item in first_features}):
        pieces = [[piece for piece in own if piece[0].tower == tower] for own in all_pieces]
        plan = layout.towers[tower] = TowerPlan()
        pieces[cp_rank] = _load(tower, pieces[cp_rank], plan, media, store)
        route(plan, pieces, features, owners, cp_rank, np.cumsum(owners == cp_rank) - 1)

    input_ids, own_labels, shift_labels = (torch.from_numpy(each[mine])[None] for each in (ids, labels, shifted))
    return PackedBatch(input_ids=input_ids, labels=own_labels, shift_labels=shift_labels, media=media, layout=layout)


def _spoken_turns(start: int, sample: Sample) -> list[SpokenTurn]:
    """Those that the collator has encoded. Of the media, only the shapes travel with them."""
    return [
        SpokenTurn(
            start,
            sample.input_ids[: each.end],
            [replace(at, item=MediaItem(at.item.tower, at.item.shape, at.item.tokens)) for at in sample.media],
            each.speech.speaker or "",
            each.codes,
        )
        for each in sample.utterances
        if each.codes is not None
    ]


def _identities(ids: np.ndarray, features: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The same frames at another rate have the same features but other times, so time is part of a token."""
    times = np.ascontiguousarray(positions[0]).view(np.uint32).astype(np.int64)
    return times << 32 | np.where(features < 0, ids, 2**31 + features)


def _load(
    tower: str, pieces: list[Piece], plan: TowerPlan, media: dict[str, Tensor], store: FeatureStore | None
) -> list[Piece]:
    """Decode what is not stored, and return the pieces in the order of their features."""
    fresh, stored, inputs, stored_features = [], [], [], []
    for item, first in pieces:
        key = None if store is None else store.key(item)
        if store is not None and key is not None and (found := store.read(key)) is not None:
            stored.append((item, first))
            stored_features.append(found)
            continue
        fresh.append((item, first))
        inputs.append(item.load())
        plan.shapes.append(item.shape)
        plan.tokens.append(item.tokens)
        plan.cache_keys.append(key)
    if inputs:
        media[tower], plan.rescaling = torch.cat(inputs), fresh[0][0].rescaling
    if stored_features:
        media[f"{tower}.stored"] = torch.cat(stored_features)
    return fresh + stored

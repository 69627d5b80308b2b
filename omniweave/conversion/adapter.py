"""A LoRA adapter as low-rank updates of published tensors, whatever tool saved it."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from omniweave.conversion.checkpoint import Checkpoint
from omniweave.conversion.files import Files
from omniweave.conversion.lazy import Box, Lazy, held, mosaic, with_item
from omniweave.conversion.pieces import check_shapes, some_of
from omniweave.conversion.table import Table
from omniweave.errors import SetupError


@dataclass(frozen=True)
class Update:
    """`scale * b @ a`. Updates that were trained with one `a` hold the same object."""

    a: Lazy
    b: Lazy
    scale: float
    magnitude: Lazy | None = None  # DoRA's length of each row

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True)
class Adapter:
    table: Table
    files: Files  # its own, such as the processor that it was tuned with
    updates: dict[str, Update]  # by published name
    replaced: dict[str, Lazy] = field(default_factory=dict)  # tensors that were trained whole
    settings: dict[str, Any] = field(default_factory=dict)  # fields of `LoraConfig` that outlast a conversion

    def __post_init__(self) -> None:
        if not self.updates:
            raise SetupError("the adapter has no LoRA weights")
        check_shapes(self.replaced, self.table.shapes)
        for name, update in self.updates.items():
            a, b, shape = update.a.shape, update.b.shape, self.table.shapes.get(name)
            if shape is None:
                raise SetupError(f"the adapter has weights for {name}, which the model lacks")
            if (len(a), len(b)) != (2, 2) or b[1] != a[0] or (b[0], a[1]) != shape:
                raise SetupError(f"the adapter's factors {b} and {a} do not fit {name}, of shape {shape}")

    def require_plain(self, layout: str) -> None:
        """Nothing but the two factors of linear layers can be exported."""
        others = [*self.replaced, *(name for name, each in self.updates.items() if each.magnitude is not None)]
        others += [name for name in self.updates if "embed" in name and self.table.entries[name].row.vocabulary]
        if others:
            raise SetupError(
                f"a {layout} adapter is written with plain LoRA of linear layers only, but this one has whole weights, "
                f"DoRA or an embedding's update for {some_of(others)}: merge it, with --merge"
            )


def joined(parts: Sequence[tuple[int, Update]], shape: Sequence[int], rank: int, scale: float) -> Update:
    """One update of a matrix, equal to updates of its runs of rows. Ranks add up, unless `a` is shared."""
    if not parts:
        zero = torch.zeros(())
        return Update(held(zero.expand(rank, shape[1])), held(zero.expand(shape[0], rank)), scale)
    columns: dict[Lazy, int] = {}
    b_tiles = []
    for row, update in parts:
        column = columns.setdefault(update.a, sum(a.shape[0] for a in columns))
        b_tiles.append(((row, column), _scaled(update.b, update.scale / scale)))
    a_tiles = [((column, 0), a) for a, column in columns.items()]
    return Update(promoted((rank, shape[1]), a_tiles), promoted((shape[0], rank), b_tiles), scale)


def joined_rank(parts: Sequence[tuple[int, Update]]) -> int:
    return sum(a.shape[0] for a in {update.a for _, update in parts})


def alpha_of(scale: float, rank: int) -> float:
    """A whole number where one gives this scale."""
    return round(scale * rank) if round(scale * rank) / rank == scale else scale * rank


def common_dtype(tensors: Iterable[Lazy]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def promoted(shape: tuple[int, ...], tiles: Sequence[tuple[tuple[int, ...], Lazy]]) -> Lazy:
    """A mosaic in the dtype that holds all its tiles."""
    dtype = common_dtype(tile for _, tile in tiles)
    return mosaic(shape, [(corner, tile.to(dtype)) for corner, tile in tiles])


def _scaled(tensor: Lazy, factor: float) -> Lazy:
    return tensor if factor == 1 else tensor.to(torch.float32).map(lambda values: values * factor, tensor.shape)


def merged(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Each sum is made in float32 and rounded once, to the base's dtype."""
    tensors = dict(base.tensors)
    for name, owner in base.table.tied.items():
        if name in adapter.updates or owner in adapter.updates:
            raise SetupError(f"{name} is tied to {owner}, so that merging an update of one would change both")
        if name in adapter.replaced or owner in adapter.replaced:
            copies = [adapter.replaced.get(each, tensors[owner]).read().float() for each in (name, owner)]
            if not torch.equal(*copies):
                raise SetupError(f"the adapter makes {name} differ from {owner}, to which the config ties it")
    for name in adapter.replaced.keys() & tensors.keys():
        tensors[name] = adapter.replaced[name].to(tensors[name].dtype)
    for name, update in adapter.updates.items():
        weight = adapter.replaced.get(name, tensors[name])
        tensors[name] = Lazy(weight.shape, torch.float32, functools.partial(_sum, weight, update)).to(
            tensors[name].dtype
        )
    return replace(base, tensors=tensors)


def _sum(weight: Lazy, update: Update, box: Box) -> Tensor:
    # Whole rows, since DoRA takes their norms.
    b = update.b.fetch(with_item(update.b.box, 0, box[0])).float()
    rows = weight.fetch(with_item(weight.box, 0, box[0]))
    total = (b @ update.a.read().float()).mul_(update.scale).add_(rows)
    if update.magnitude is not None:
        total *= (update.magnitude.fetch(box[:1]).float() / total.norm(dim=1))[:, None]
    return total[:, box[1]]

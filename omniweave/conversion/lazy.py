"""Tensors that stay on disk until a part of them is asked for. A conversion is a view of its source made of these."""

import itertools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, ...]
Box = tuple[slice, ...]
"""A start and a stop on every axis."""

_SLAB_BYTES = 16 * 2**20


def box_at(corner: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def corner_of(box: Box) -> Shape:
    return tuple(side.start for side in box)


def shape_of(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def with_item(items: tuple, axis: int, item: object) -> tuple:
    return (*items[:axis], item, *items[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Lazy:
    shape: Shape
    dtype: torch.dtype
    fetch: Callable[[Box], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def box(self) -> Box:
        return tuple(slice(0, size) for size in self.shape)

    def read(self) -> Tensor:
        return self.fetch(self.box)

    def slabs(self) -> Iterator[Box]:
        """Runs of rows that together make the tensor, each small enough to hold."""
        if self.nbytes <= _SLAB_BYTES:
            yield self.box
            return
        rows = self.shape[0]
        step = max(1, _SLAB_BYTES * rows // self.nbytes)
        for start in range(0, rows, step):
            yield with_item(self.box, 0, slice(start, min(start + step, rows)))

    def narrow(self, axis: int, start: int, length: int) -> "Lazy":
        if not self.shape or (start, length) == (0, self.shape[axis]):
            return self

        def fetch(box: Box) -> Tensor:
            return self.fetch(with_item(box, axis, slice(box[axis].start + start, box[axis].stop + start)))

        return Lazy(with_item(self.shape, axis, length), self.dtype, fetch)

    def at(self, *index: int) -> "Lazy":
        """`tensor[index]`."""
        leading = box_at(index, [1] * len(index))
        return Lazy(self.shape[len(index) :], self.dtype, lambda box: self.fetch(leading + box)[(0,) * len(index)])

    def lifted(self, axes: int) -> "Lazy":
        """With leading axes of size one."""
        return Lazy((1,) * axes + self.shape, self.dtype, lambda box: self.fetch(box[axes:])[(None,) * axes])

    def map(self, function: Callable[[Tensor], Tensor], shape: Shape) -> "Lazy":
        """Suits views and small tensors: every fetch calls `function` on the whole."""
        return Lazy(shape, self.dtype, lambda box: function(self.read())[box])

    def to(self, dtype: torch.dtype) -> "Lazy":
        return self if dtype == self.dtype else Lazy(self.shape, dtype, lambda box: self.fetch(box).to(dtype))


def held(tensor: Tensor) -> Lazy:
    return Lazy(tuple(tensor.shape), tensor.dtype, lambda box: tensor[box])


def stored(path: Path, offset: int, like: Tensor) -> Lazy:
    """The view that the meta tensor `like` describes, of a storage that starts at byte `offset` of a file."""
    dtype, strides, origin = like.dtype, like.stride(), int(like.storage_offset())

    def fetch(box: Box) -> Tensor:
        shape = shape_of(box)
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        first = origin + sum(side.start * stride for side, stride in zip(box, strides, strict=True))
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        page, skipped = divmod(offset + first * dtype.itemsize, mmap.ALLOCATIONGRANULARITY)
        # A map of its own, so that these pages leave the process with the tensor.
        with open(path, "rb") as file:
            length, start = skipped + count * dtype.itemsize, page * mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
        return torch.frombuffer(pages, dtype=dtype, count=count, offset=skipped).as_strided(shape, strides)

    return Lazy(tuple(like.shape), dtype, fetch)


def _bits(tensor: Tensor) -> np.ndarray:
    """For NumPy to copy. torch would wake its threads each time, which is slow on a busy machine."""
    return tensor.view(getattr(torch, f"int{8 * tensor.dtype.itemsize}")).numpy()


def mosaic(shape: Shape, tiles: Sequence[tuple[Shape, Lazy]]) -> Lazy:
    """Tiles of one dtype that do not overlap, each at its corner, with zeros wherever there is none."""
    first = tiles[0][1]
    if len(tiles) == 1 and first.shape == shape:
        return first
    starts = np.array([corner for corner, _ in tiles])
    stops = starts + np.array([tile.shape for _, tile in tiles])

    def fetch(box: Box) -> Tensor:
        corner, size = np.array(corner_of(box)), shape_of(box)
        lows = np.maximum(starts, corner)
        sizes = np.minimum(stops, corner + size) - lows
        touched = np.flatnonzero((sizes > 0).all(1)).tolist()

        def part(number: int) -> Tensor:
            return tiles[number][1].fetch(box_at((lows[number] - starts[number]).tolist(), sizes[number].tolist()))

        is_covered = sizes[touched].prod(1).sum() == math.prod(size)
        if is_covered and len(touched) == 1:
            return part(touched[0])
        result = (torch.empty if is_covered else torch.zeros)(size, dtype=first.dtype)
        for number in touched:
            _bits(result)[box_at((lows[number] - corner).tolist(), sizes[number].tolist())] = _bits(part(number))
        return result

    return Lazy(shape, first.dtype, fetch)


def concatenated(parts: Sequence[Lazy]) -> Lazy:
    """Along the first axis, in the dtype of the first."""
    if len(parts) == 1:
        return parts[0]
    *starts, rows = itertools.accumulate((part.shape[0] for part in parts), initial=0)
    rest = parts[0].shape[1:]
    corners = [(start, *[0] * len(rest)) for start in starts]
    return mosaic(
        (rows, *rest), [(corner, part.to(parts[0].dtype)) for corner, part in zip(corners, parts, strict=True)]
    )

"""Where each run of a published tensor lies in another layout. One list of pieces serves both directions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from omniweave.conversion.lazy import Lazy, Shape, mosaic, with_item
from omniweave.errors import SetupError


class Piece(NamedTuple):
    """`name[start : start + length]` is `key[leading][position : position + length]`, both along `axis`."""

    name: str
    key: str
    leading: Shape
    axis: int
    start: int
    length: int
    position: int
    extent: int  # the size of `key[leading]` along the axis, padding included


def whole_piece(name: str, key: str, leading: Shape, start: int, length: int) -> Piece:
    """A run of rows that is all of its key."""
    return Piece(name, key, leading, 0, start, length, 0, length)


def size_along(shape: Shape, axis: int = 0) -> int:
    """A scalar counts as one row."""
    return shape[axis] if shape else 1


def _sized(shape: Shape, axis: int, size: int) -> Shape:
    return with_item(shape, axis, size) if shape else ()


def packed_shapes(pieces: Iterable[Piece], shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    packed: dict[str, Shape] = {}
    for piece in pieces:
        shape = (*(each + 1 for each in piece.leading), *_sized(shapes[piece.name], piece.axis, piece.extent))
        packed[piece.key] = tuple(map(max, shape, packed.get(piece.key, shape)))
    return packed


def pack(pieces: list[Piece], tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Published tensors to the other layout's."""
    tiles: dict[str, list[tuple[Shape, Lazy]]] = defaultdict(list)
    for piece in pieces:
        part, others = tensors[piece.name].narrow(piece.axis, piece.start, piece.length), tiles[piece.key]
        if others and others[0][1].dtype != part.dtype:
            raise SetupError(f"{piece.name} is {part.dtype}, but shares {piece.key} with {others[0][1].dtype} tensors")
        corner = _sized((0,) * len(part.shape), piece.axis, piece.position)
        others.append((piece.leading + corner, part.lifted(len(piece.leading))))
    shapes = packed_shapes(pieces, {name: tensor.shape for name, tensor in tensors.items()})
    return {key: mosaic(shapes[key], parts) for key, parts in tiles.items()}


def unpack(pieces: list[Piece], packed: Mapping[str, Lazy], shapes: Mapping[str, Shape]) -> dict[str, Lazy]:
    """The other layout's tensors to published ones. What is repeated is read from its first place."""
    check_shapes(packed, packed_shapes(pieces, shapes))
    tiles: dict[str, dict[Shape, Lazy]] = defaultdict(dict)
    for piece in pieces:
        part = packed[piece.key].at(*piece.leading).narrow(piece.axis, piece.position, piece.length)
        tiles[piece.name].setdefault(_sized((0,) * len(part.shape), piece.axis, piece.start), part)
    return {name: mosaic(shapes[name], list(parts.items())) for name, parts in tiles.items()}


def check_shapes(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape]) -> None:
    """Every tensor is one that the config implies, in the shape that it implies."""
    if unknown := [name for name in tensors if name not in shapes]:
        raise SetupError(f"the model has no place for {some_of(unknown)}")
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            raise SetupError(f"{name} has shape {tensor.shape}, but the config implies {shapes[name]}")


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")

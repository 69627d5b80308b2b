"""vLLM's `sharded_state` files: each rank's tensors as it holds them in memory."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from omniweave.conversion import hf
from omniweave.conversion.checkpoint import Checkpoint
from omniweave.conversion.files import BESIDE, progress, write_files
from omniweave.conversion.lazy import Lazy, held
from omniweave.conversion.pieces import Piece, pack, size_along, some_of, unpack
from omniweave.conversion.safetensors_files import as_files, read_safetensors, total_bytes, write_safetensors
from omniweave.conversion.table import Entry, Table
from omniweave.errors import SetupError

_FILE = re.compile(r"model-(?:rank|pp-(?P<stage>\d+)-tp)-(?P<rank>\d+)-part-(?P<part>\d+)\.safetensors")
_VOCABULARY_MULTIPLE = 64


def is_in(folder: Path) -> bool:
    return any(_FILE.fullmatch(path.name) for path in folder.iterdir())


def _pieces_of(entry: Entry, key: str, index: tuple[int, ...], table: Table, rank: int, ranks: int) -> list[Piece]:
    """The rank's share of each block of each fused tensor, one after the other."""
    row, axis = entry.row, entry.row.split
    if axis is None or axis >= len(table.shapes[entry.names[0]]) or (row.divides or ranks) % ranks:
        axis, rank, ranks = 0, 0, 1
    runs: list[tuple[str, int, int, int]] = []
    parts = [(name, 0, size_along(table.shapes[name], axis) // row.blocks) for name in entry.names]
    if row.sections:
        starts = itertools.accumulate((rows for _, rows in row.sections), initial=0)
        parts = [(entry.names[0], first, rows) for (_, rows), first in zip(row.sections, starts, strict=False)]
    for (name, first, size), heads in zip(parts, row.heads or [ranks] * len(parts), strict=True):
        padded = size + -size % _VOCABULARY_MULTIPLE if row.vocabulary else size
        shares = min(heads, ranks)
        if padded % shares or max(heads, ranks) % shares or (shares < ranks and not runs):
            raise SetupError(f"vLLM cannot divide {name}, of shape {table.shapes[name]}, among {ranks} ranks")
        room = padded // shares
        start = min(size, rank * shares // ranks * room)
        runs += [(name, first + block * size + start, min(room, size - start), room) for block in range(row.blocks)]
    pieces, position, extent = [], 0, sum(room for *_, room in runs)
    for name, start, length, room in runs:
        pieces.append(Piece(name, key, index, axis, start, length, position, extent))
        position += room
    return pieces


def _pieces(table: Table, rank: int, ranks: int, replicated: Collection[str] = ()) -> list[Piece]:
    places = {
        entry.names[0]: (entry, *entry.place(entry.row.vllm)) for entry in table.distinct_entries() if entry.row.vllm
    }
    for name, owner in table.tied.items():
        # Of two names for one tensor, vLLM keeps the first in the alphabet.
        entry, key, index = places[owner]
        places[owner] = entry, min(key, places.pop(name)[1]), index
    return [
        piece
        for entry, key, index in places.values()
        for piece in _pieces_of(entry, key, index, table, *((0, 1) if key in replicated else (rank, ranks)))
    ]


def _read_ranks(folder: Path) -> list[dict[str, Lazy]]:
    """Each tensor-parallel rank's tensors, over all pipeline stages."""
    parts: dict[tuple[int, int], list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if match := _FILE.fullmatch(path.name):
            parts[int(match["rank"]), int(match["stage"] or 0)].append(path)
    ranks: list[dict[str, Lazy]] = [{} for _ in range(max(parts)[0] + 1)]
    for (rank, _), paths in parts.items():
        ranks[rank] |= read_safetensors(paths)
    if empty := [rank for rank, tensors in enumerate(ranks) if not tensors]:
        raise SetupError(f"the shard model-rank-{empty[0]}-part-0.safetensors is missing from {folder}")
    return ranks


def _replicated(table: Table, tensors: Mapping[str, Lazy]) -> set[str]:
    """Tower tensors that a rank holds whole."""
    keys = {
        entry.place(entry.row.vllm)[0]: table.shapes[entry.names[0]]
        for entry in table.distinct_entries()
        if entry.row.vllm and entry.row.may_replicate
    }
    return {key for key, shape in keys.items() if key in tensors and tensors[key].shape == shape}


def read_tensors(folder: Path, table: Table) -> dict[str, Lazy]:
    ranks, constants = _read_ranks(folder), table.vllm_constants()
    pieces: list[Piece] = []
    packed: dict[str, Lazy] = {}
    for rank, tensors in enumerate(ranks):
        own = _pieces(table, rank, len(ranks), _replicated(table, tensors))
        if missing := list(dict.fromkeys(piece.key for piece in own if piece.key not in tensors)):
            raise SetupError(f"the shards of rank {rank} in {folder} lack {some_of(missing)}")
        pieces += [piece._replace(key=f"{piece.key} of rank {rank}") for piece in own]
        packed |= {f"{key} of rank {rank}": tensor for key, tensor in tensors.items() if key not in constants}
    try:
        found = _computed(unpack(pieces, packed, table.shapes), table, inverse=True)
    except SetupError as error:
        advice = f"a shard of rank {len(ranks)} or above may be missing, or be of another vLLM version or backend"
        raise SetupError(f"{error}. {folder} has {len(ranks)} rank(s): {advice}") from error
    for name, default in table.defaults.items():
        if name in found and torch.equal(found[name].read(), default.to(found[name].dtype)):
            del found[name]
    return found | hf.read_beside(folder / BESIDE, table)


def _computed(tensors: Mapping[str, Lazy], table: Table, inverse: bool = False) -> dict[str, Lazy]:
    """With the few that vLLM holds as a function of the published ones, in float32."""
    functions = {name: entry.row.in_vllm[inverse] for name, entry in table.entries.items() if entry.row.in_vllm}
    return {
        name: each.to(torch.float32).map(functions[name], each.shape) if name in functions else each
        for name, each in tensors.items()
    }


def write(folder: Path, checkpoint: Checkpoint, tp_size: int) -> None:
    table, tensors = checkpoint.table, checkpoint.tensors
    constants = {key: held(value) for key, value in table.vllm_constants().items()}
    defaults = {name: held(value) for name, value in table.defaults.items()}
    complete = _computed(defaults | tensors, table)
    ranks = [pack(_pieces(table, rank, tp_size), complete) | constants for rank in range(tp_size)]
    # Also what a rank's state cannot give back as it was.
    homeless = checkpoint.left_over(lambda row: row.vllm and not row.in_vllm)
    homeless |= {name: tensors[name] for name in (*table.tied, *defaults) if name in tensors}
    with progress(folder, total_bytes(*ranks, homeless)) as bar:
        for rank, state in enumerate(ranks):
            for part, shard in enumerate(as_files(state)):
                write_safetensors(folder / f"model-rank-{rank}-part-{part}.safetensors", shard, bar)
        hf.write_tensors(folder / BESIDE, homeless, bar)
    write_files(folder, checkpoint.files)

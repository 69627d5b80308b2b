"""Megatron's `torch_dist` checkpoints, under Megatron-Bridge's names."""

import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from omniweave.conversion import hf
from omniweave.conversion.checkpoint import Checkpoint
from omniweave.conversion.dcp import METADATA, Stack, read_dcp, write_dcp
from omniweave.conversion.files import BESIDE, progress, to_json, write_files
from omniweave.conversion.lazy import Lazy, Shape, concatenated
from omniweave.conversion.pieces import Piece, pack, size_along, unpack, whole_piece
from omniweave.conversion.safetensors_files import total_bytes
from omniweave.conversion.table import Entry, Row, Table
from omniweave.errors import SetupError

TRACKER, RUN_CONFIG = "latest_checkpointed_iteration.txt", "run_config.yaml"
_TRAINING_STATE = re.compile(r"^(chained_\d+\.)*(optimizer|opt_param_scheduler|rng_state|rerun_state)|_extra_state")
_BARE_DECODER = ("embedding.", "decoder.", "output_layer.")
_STACKED = re.compile(r"(decoder\.layers|experts\.experts)\.(?!\d)")
_NUMBERED = re.compile(r"(decoder\.layers|experts\.experts)\.(\d+)")
_NUMBERED_EXPERT = re.compile(r"(experts\.experts)\.(\d+)")
_TENSOR = re.compile(r"(\.weight|\.bias)?\.\w+$")  # what follows a module's name, a section's included


def iteration_in(folder: Path) -> Path:
    """`folder` is an iteration's own, or the root with the tracker file."""
    if not (folder / METADATA).exists():
        if not (folder / TRACKER).exists():
            raise SetupError(f"{folder} has no {METADATA} or {TRACKER}: name the folder of a finished iteration")
        latest = (folder / TRACKER).read_text().strip()
        if not latest.isdecimal() and latest != "release":
            raise SetupError(f"{folder / TRACKER} holds {latest!r}, not an iteration")
        folder /= latest if latest == "release" else f"iter_{int(latest):07d}"
        if not (folder / METADATA).exists():
            raise SetupError(f"{folder / METADATA} is missing: only finished torch_dist checkpoints can be read")
    return folder


def beside(folder: Path) -> Path:
    return iteration_in(folder).parent / BESIDE


def read_stored(folder: Path) -> dict[str, Lazy]:
    return read_dcp(iteration_in(folder), lambda key: not _TRAINING_STATE.search(key))


def unstacked(saved: Mapping[str, Lazy], table: Table) -> dict[str, Lazy]:
    """The model's tensors, with the layer and the expert in every name, however Megatron saved them."""
    tensors: dict[str, Lazy] = {}
    for key, tensor in saved.items():
        key = key.removeprefix(table.megatron_wrapper)
        key = table.megatron_decoder + key if key.startswith(_BARE_DECODER) else key
        tensors |= _unstacked(key.replace(".local_experts.", ".experts."), tensor)
    # With `singleton_local_shards`, the two halves of a gated layer have a key each.
    for key in [key[:-2] for key in tensors if key.endswith("_w") and key[:-1] + "v" in tensors]:
        tensors[key] = concatenated([tensors.pop(f"{key}_w"), tensors.pop(f"{key}_v")])
    return tensors


def _unstacked(key: str, tensor: Lazy) -> Iterator[tuple[str, Lazy]]:
    stack = _STACKED.search(key)
    # An adapter that all experts share may have no axis for them.
    if stack is None or len(tensor.shape) <= (2 if stack[1] == "experts.experts" else 1):
        yield key, tensor
        return
    for number in range(tensor.shape[0]):
        yield from _unstacked(f"{key[: stack.end()]}{number}.{key[stack.end() :]}", tensor.at(number))


def pieces_of(entry: Entry, shapes: Mapping[str, Shape], key: str | None = None) -> list[Piece]:
    """For each group in turn, its share of every fused tensor."""
    template, groups = entry.row.megatron, entry.row.groups
    if template is None:
        return []
    if isinstance(template, tuple):
        apart = zip(entry.names, template, strict=True)
        return [whole_piece(name, *entry.place(each), 0, shapes[name][0]) for name, each in apart]
    own_key, index = entry.place(template)
    if sections := entry.row.sections:
        starts = itertools.accumulate((rows for _, rows in sections), initial=0)
        return [
            whole_piece(entry.names[0], f"{key or own_key}.{section}", index, start, rows)
            for (section, rows), start in zip(sections, starts, strict=False)
        ]
    pieces, position, extent = [], 0, sum(size_along(shapes[name]) for name in entry.names)
    for group in range(groups):
        for name in entry.names:
            length = size_along(shapes[name]) // groups
            pieces.append(Piece(name, key or own_key, index, 0, group * length, length, position, extent))
            position += length
    return pieces


def published_tensors(packed: dict[str, Lazy], table: Table) -> dict[str, Lazy]:
    packed, pieces = dict(packed), []
    for entry in table.distinct_entries():
        own = pieces_of(entry, table.shapes)
        if entry.row.alias and (alias := entry.place(entry.row.alias)[0]) in packed:
            other = packed.pop(alias)
            if not torch.equal(packed.setdefault(own[0].key, other).read(), other.read()):
                raise SetupError(f"{alias} and {own[0].key} are names of one tensor, but differ")
        for piece in own:
            if (tensor := packed.get(piece.key)) is not None:
                is_padded = entry.row.vocabulary and tensor.shape[0] > piece.extent
                pieces.append(piece._replace(extent=tensor.shape[0]) if is_padded else piece)
    return unpack(pieces, packed, table.shapes)


def write(folder: Path, checkpoint: Checkpoint) -> None:
    checkpoint = replace(checkpoint, tensors=checkpoint.table.for_megatron(checkpoint.tensors))
    table, tensors = checkpoint.table, checkpoint.tensors
    pieces: list[Piece] = []
    native: dict[str, Row] = {}
    for entry in table.distinct_entries():
        row = entry.row
        if entry.names[0] not in tensors:
            continue
        own = pieces_of(entry, table.shapes)
        if row.alias and row.writes_alias:
            own += pieces_of(entry, table.shapes, entry.place(row.alias)[0])
        pieces += own
        native |= {piece.key: row for piece in own if row.native}
    packed = pack(pieces, tensors)
    homeless = checkpoint.left_over(lambda row: row.megatron)
    with progress(folder, total_bytes(packed, homeless)) as bar:
        hf.write_tensors(folder / BESIDE, homeless, bar)
        write_iteration(folder, packed, native, {}, bar)
    finish(folder, checkpoint.files)


def write_iteration(
    folder: Path, packed: Mapping[str, Lazy], native: Mapping[str, Row], run_config: dict[str, Any], bar: Any
) -> None:
    """The keys of Megatron's own modules give their numbers up for leading axes, and get an `_extra_state`."""
    layers: dict[str, dict[Shape, Lazy]] = defaultdict(dict)
    stateful = {}
    for key, tensor in packed.items():
        index: Shape = ()
        stack = key
        if key in native:
            numbered = _NUMBERED if native[key].stacked else _NUMBERED_EXPERT
            index, stack = tuple(int(number) for _, number in numbered.findall(key)), numbered.sub(r"\1", key)
            stateful[_TENSOR.sub("", stack)] = stack
        if (first := next(iter(layers[stack].values()), tensor)).dtype != tensor.dtype:
            raise SetupError(f"{key} is {tensor.dtype}, but Megatron stacks it with {first.dtype} layers")
        layers[stack][index] = tensor
    stacks = {key: (tuple(max(axis) + 1 for axis in zip(*each, strict=True)), each) for key, each in layers.items()}

    iteration = folder / "iter_0000001"
    write_dcp(iteration, stacks, _extra_states({module: stacks[key] for module, key in stateful.items()}), bar)
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    run_config = run_config | {
        "model": {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1},
        "checkpoint": {"save_optim": False, "save_rng": False, "fully_parallel_save": False},
    }
    common = _saved({"checkpoint_version": 3.0, "iteration": 1})
    settings = yaml.safe_dump(run_config).encode()
    write_files(iteration, {"common.pt": common, RUN_CONFIG: settings, "metadata.json": to_json(backends)})


def finish(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    """At the top, Megatron-Bridge would take a config for a sign of a Hugging Face checkpoint."""
    write_files(folder / BESIDE, dict(files))
    write_files(folder, {TRACKER: b"1"})


def _extra_states(stacks: Mapping[str, Stack]) -> dict[str, bytes]:
    """Megatron refuses a checkpoint that lacks one. An empty tensor says that there is no FP8 state."""

    def dotted(numbers: Iterable[int], otherwise: str) -> str:
        return ".".join(map(str, numbers)) or otherwise

    empty = _saved([torch.empty(0, dtype=torch.uint8)])
    return {
        f"{module}._extra_state/shard_{dotted(index, '0')}_{dotted(leading, '1')}": empty
        for module, (leading, tensors) in stacks.items()
        for index in tensors
    }


def _saved(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()

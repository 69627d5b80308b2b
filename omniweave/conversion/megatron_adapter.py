"""Megatron-Bridge's LoRA adapters. `LoRA` has one for each fused layer; `CanonicalLoRA` keeps the parts apart."""

import itertools
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from transformers.utils import logging

from omniweave.conversion import megatron
from omniweave.conversion.adapter import Adapter, Update, alpha_of, common_dtype, joined, joined_rank
from omniweave.conversion.files import ADAPTER_CONFIG, Files, progress, to_json
from omniweave.conversion.lazy import Lazy, Shape, concatenated
from omniweave.conversion.pieces import pack, some_of, unpack
from omniweave.conversion.safetensors_files import total_bytes
from omniweave.conversion.table import Entry, Row, Table
from omniweave.errors import SetupError

logger = logging.get_logger("transformers.omniweave")

MARK = ".adapter."
_A, _B = "linear_in.weight", "linear_out.weight"


def _module(entry: Entry) -> str:
    assert isinstance(entry.row.megatron, str)
    return entry.place(entry.row.megatron)[0].removesuffix(".weight")


def _apart(entry: Entry) -> dict[str, str]:
    """The prefix of each fused tensor's own adapter."""
    parts = (target.rpartition("_")[2] for target in entry.row.lora)
    return {name: f"{_module(entry)}{MARK}adapter_{part}." for name, part in zip(entry.names, parts, strict=True)}


def _adaptable(table: Table) -> list[Entry]:
    return [entry for entry in table.distinct_entries() if entry.row.lora and entry.names[0].endswith(".weight")]


def _is_gated(entry: Entry) -> bool:
    return "linear_fc1_gate" in entry.row.lora


def _run_setting(folder: Path, section: str, name: str) -> Any:
    """None if the checkpoint does not say."""
    try:
        settings = yaml.safe_load((megatron.iteration_in(folder) / megatron.RUN_CONFIG).read_bytes())[section]
        return (settings.get("transformer") or settings)[name]
    except (FileNotFoundError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        return None


def _ranks_of(entry: Entry, ranks: dict[str, int | None], rows: int) -> int:
    """How many saved a tensor with these rows, which is in two halves on each."""
    count = ("expert" in entry.fields and ranks["expert_tensor"]) or ranks["tensor_model"]
    if not count or rows % (2 * count):
        raise SetupError(
            f"the rows of {_module(entry)}'s adapters lie in an order that depends on the ranks that saved them: "
            f"{megatron.RUN_CONFIG} must give the run's model.tensor_model_parallel_size"
        )
    return count


def _of_halves(halves: list[Update | None], entry: Entry, shape: Shape, ranks: dict[str, int | None]) -> Update:
    """`CanonicalLoRA` takes an ungated layer for a gated one, and so adapts the halves of each rank's rows apart."""
    count = _ranks_of(entry, ranks, shape[0])
    rows = shape[0] // (2 * count)
    parts = [
        ((2 * rank + number) * rows, replace(half, b=half.b.narrow(0, rank * rows, rows)))
        for number, half in enumerate(halves)
        if half
        for rank in range(count)
    ]
    return joined(parts, shape, joined_rank(parts), parts[0][1].scale)


def _in_order(update: Update, entry: Entry, ranks: dict[str, int | None]) -> Update:
    """`CanonicalLoRA` saves a gate's or an up projection's B as if it held both: each rank's first half comes first."""
    count = _ranks_of(entry, ranks, update.b.shape[0])
    b = update.b.map(lambda x: x.unflatten(0, (2, count, -1)).transpose(0, 1).flatten(0, 2), update.b.shape)
    return replace(update, b=b)


def _trimmed(update: Update) -> Update:
    """Without the columns of zeros that `write` puts around B."""
    used = update.b.read().any(0).nonzero().flatten().tolist() or [0, update.rank - 1]
    start, rank = used[0], used[-1] + 1 - used[0]
    return Update(update.a.narrow(0, start, rank), update.b.narrow(1, start, rank), update.scale)


def read(
    folder: Path, packed: dict[str, Lazy], table: Table, files: Files, alpha: float | None, settings: dict[str, Any]
) -> Adapter:
    if not isinstance(alpha := alpha or _run_setting(folder, "peft", "alpha"), int | float):
        raise SetupError(f"no {megatron.RUN_CONFIG} in {folder} gives the adapter's peft.alpha: pass --lora_alpha")
    ranks = {kind: _run_setting(folder, "model", f"{kind}_parallel_size") for kind in ("tensor_model", "expert_tensor")}
    packed = dict(packed)
    for entry in _adaptable(table):
        key = _module(entry) + MARK + _B
        if (sections := [f"{key}.{section}" for section, _ in entry.row.sections]) and packed.keys() >= set(sections):
            packed[key] = concatenated([packed.pop(each) for each in sections])
    unused = set(packed)
    updates: dict[str, Update] = {}

    def take(prefix: str) -> Update | None:
        shared = re.sub(r"(experts\.experts)\.\d+", r"\1", prefix)
        for keys in ([each + _A, each + _B] for each in (prefix, shared)):
            if missing := [key for key in keys if key not in packed]:
                if len(missing) == 1:
                    raise SetupError(f"the adapter lacks {missing[0]}")
                continue
            unused.difference_update(keys)
            a, b = (packed[key] for key in keys)
            return Update(a, b, alpha / a.shape[0])
        return None

    for entry in _adaptable(table):
        if fused := take(_module(entry) + MARK):
            # One A serves all the fused tensors, and B's rows lie as the weight's do.
            shapes = {name: (table.shapes[name][0], fused.rank) for name in entry.names}
            whole = replace(entry, row=replace(entry.row, sections=()))
            pieces = megatron.pieces_of(whole, shapes, key := _module(entry) + MARK + _B)
            for name, b in unpack(pieces, {key: fused.b}, shapes).items():
                is_one_in_peft = "expert" in entry.fields and len(entry.names) > 1
                updates[name] = replace(fused, b=b) if is_one_in_peft else _trimmed(replace(fused, b=b))
            continue
        if entry.row.lora == ("linear_fc1",):
            if any(halves := [take(f"{_module(entry)}{MARK}adapter_{half}.") for half in ("gate", "up")]):
                updates[entry.names[0]] = _of_halves(halves, entry, table.shapes[entry.names[0]], ranks)
            continue
        for name, prefix in _apart(entry).items():
            if update := take(prefix):
                updates[name] = _in_order(update, entry, ranks) if _is_gated(entry) else update
    if (ranks["expert_tensor"] or ranks["tensor_model"] or 1) > 1 and any(".experts." in key for key in packed):
        logger.warning(
            "With tensor parallelism inside experts, Bridge may not compute B @ A as PEFT does: compare logits"
        )
    if unused:
        raise SetupError(f"only LoRA of the decoder's linear layers is read, not {some_of(sorted(unused))}")
    return Adapter(table, files, updates, settings=settings)


def _layers(table: Table, is_canonical: bool) -> dict[str, tuple[Entry, tuple[str, ...]]]:
    """By prefix, every adapter that Bridge can make: the tensors that it updates, and the targets that ask for it."""
    layers: dict[str, tuple[Entry, tuple[str, ...]]] = {}
    for entry in _adaptable(table):
        if not is_canonical:
            layers[_module(entry) + MARK] = entry, (_module(entry).rpartition(".")[2],)
        elif len(entry.names) == 1 or "expert" in entry.fields:
            layers[_module(entry) + MARK] = entry, entry.row.lora
        else:
            for (name, prefix), target in zip(_apart(entry).items(), entry.row.lora, strict=True):
                layers[prefix] = replace(entry, names=(name,)), (target,)
    return layers


def write(folder: Path, adapter: Adapter) -> None:
    """Megatron has one rank and one scale, in every layer: zeros fill what the adapter leaves out."""
    adapter.require_plain("Megatron")
    table, updates = adapter.table, adapter.updates
    if others := [name for name in updates if not table.entries[name].row.lora]:
        raise SetupError(f"Megatron's adapters have no place for {some_of(others)}: merge the adapter, with --merge")
    # `CanonicalLoRA` keeps the rank, but its dense gate and up projections would load right at one TP size only,
    # and it takes every dense first layer to be gated.
    dense = {target for entry in _adaptable(table) if "expert" not in entry.fields for target in entry.row.lora}
    adapted = {target for name in updates for target in table.entries[name].row.lora}
    is_canonical = not any(target.startswith("linear_fc1") for target in dense & adapted)
    layers = _layers(table, is_canonical)
    targets = {target for entry, own in layers.values() if updates.keys() & entry.names for target in own}
    entries = {prefix: entry for prefix, (entry, own) in layers.items() if targets.issuperset(own)}

    def starts(entry: Entry) -> list[int]:
        return [0, *itertools.accumulate(table.shapes[name][0] for name in entry.names)]

    parts = {
        prefix: [(row, updates[name]) for row, name in zip(starts(entry), entry.names, strict=False) if name in updates]
        for prefix, entry in entries.items()
    }
    rank = max(map(joined_rank, parts.values()))
    scale = Counter(update.scale for update in updates.values()).most_common(1)[0][0]
    packed: dict[str, Lazy] = {}
    rows_of: dict[str, Row] = {}
    trained: list[Lazy] = []
    for prefix, entry in entries.items():
        *rows, total = starts(entry)
        whole = joined(parts[prefix], (total, table.shapes[entry.names[0]][1]), rank, scale)
        bs = {name: whole.b.narrow(0, row, table.shapes[name][0]) for row, name in zip(rows, entry.names, strict=True)}
        pieces = megatron.pieces_of(entry, {name: b.shape for name, b in bs.items()}, prefix + _B)
        packed |= (own := {prefix + _A: whole.a, **pack(pieces, bs)})
        rows_of |= dict.fromkeys(own, entry.row)
        trained += [whole.a, whole.b] if parts[prefix] else []
    dtype = common_dtype(trained)
    packed = {key: tensor.to(dtype) for key, tensor in packed.items()}
    peft = {
        "_target_": f"megatron.bridge.peft.{'canonical_lora.CanonicalLoRA' if is_canonical else 'lora.LoRA'}",
        "target_modules": [f"*{table.megatron_decoder}*.{target}" for target in sorted(targets)],
        "dim": rank,
        "alpha": alpha_of(scale, rank),
        "share_expert_adapters": False,
    }
    with progress(folder, total_bytes(packed)) as bar:
        megatron.write_iteration(folder, packed, rows_of, {"peft": peft}, bar)
    megatron.finish(folder, adapter.files | {ADAPTER_CONFIG: to_json(adapter.settings)})

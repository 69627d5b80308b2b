"""Megatron-Bridge's LoRA adapters. Both kinds are read; `CanonicalLoRA`, which is shaped as PEFT's are, is written."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import yaml

from omniweave.conversion import megatron
from omniweave.conversion.adapter import Adapter, Update, alpha_of, common_dtype, joined, joined_rank
from omniweave.conversion.files import ADAPTER_CONFIG, Files, progress, to_json
from omniweave.conversion.lazy import Lazy
from omniweave.conversion.pieces import some_of, unpack
from omniweave.conversion.safetensors_files import total_bytes
from omniweave.conversion.table import Entry, Table
from omniweave.errors import SetupError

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


def saved_alpha(folder: Path) -> float:
    path = megatron.iteration_in(folder) / megatron.RUN_CONFIG
    try:
        peft = yaml.safe_load(path.read_bytes())["peft"]
        return float(peft["alpha"])
    except (FileNotFoundError, yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise SetupError(f"{path} does not give the adapter's peft.alpha: pass --lora_alpha") from error


def read(packed: dict[str, Lazy], table: Table, files: Files, alpha: float, settings: dict) -> Adapter:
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
            pieces = megatron.pieces_of(entry, shapes, key := _module(entry) + MARK + _B)
            updates |= {
                name: Update(fused.a, b, fused.scale) for name, b in unpack(pieces, {key: fused.b}, shapes).items()
            }
        else:
            updates |= {name: update for name, prefix in _apart(entry).items() if (update := take(prefix))}
    if unused:
        raise SetupError(f"only LoRA of the decoder's linear layers is read, not {some_of(sorted(unused))}")
    return Adapter(table, files, updates, settings=settings)


def _layers(table: Table) -> Iterator[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    """The prefix of every adapter that `CanonicalLoRA` can make, the tensors that it updates, and its targets."""
    for entry in _adaptable(table):
        if len(entry.names) == 1 or "expert" in entry.fields:
            yield _module(entry) + MARK, entry.names, entry.row.lora
        else:
            for (name, prefix), target in zip(_apart(entry).items(), entry.row.lora, strict=True):
                yield prefix, (name,), (target,)


def write(folder: Path, adapter: Adapter) -> None:
    """Megatron has one rank and one scale, in every layer: zeros fill what the adapter leaves out."""
    adapter.require_plain("Megatron")
    table, updates = adapter.table, adapter.updates
    if others := [name for name in updates if not table.entries[name].row.lora]:
        raise SetupError(f"Megatron's adapters have no place for {some_of(others)}: merge the adapter, with --merge")
    targets = {target for _, names, own in _layers(table) if updates.keys() & names for target in own}
    layers = {}
    for prefix, names, own in _layers(table):
        if targets.issuperset(own):
            rows, columns = table.shapes[names[0]]
            parts = [(number * rows, updates[name]) for number, name in enumerate(names) if name in updates]
            layers[prefix] = parts, (rows * len(names), columns)
    rank = max(joined_rank(parts) for parts, _ in layers.values())
    scale = Counter(update.scale for update in updates.values()).most_common(1)[0][0]
    whole = {prefix: joined(parts, shape, rank, scale) for prefix, (parts, shape) in layers.items()}
    used = [each for prefix, each in whole.items() if layers[prefix][0]]
    dtype = common_dtype(factor for each in used for factor in (each.a, each.b))
    packed = {prefix + key: x.to(dtype) for prefix, each in whole.items() for key, x in ((_A, each.a), (_B, each.b))}
    peft = {
        "_target_": "megatron.bridge.peft.canonical_lora.CanonicalLoRA",
        "target_modules": [f"*{table.megatron_decoder}*.{target}" for target in sorted(targets)],
        "dim": rank,
        "alpha": alpha_of(scale, rank),
        "share_expert_adapters": False,
    }
    with progress(folder, total_bytes(packed)) as bar:
        megatron.write_iteration(folder, packed, set(packed), set(packed), {"peft": peft}, bar)
    megatron.finish(folder, adapter.files | {ADAPTER_CONFIG: to_json(adapter.settings)})

"""The published layout: safetensors shards with an index. vLLM's ordinary loader reads it too."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from omniweave.conversion.checkpoint import Checkpoint
from omniweave.conversion.files import json_at, progress, to_json, write_files
from omniweave.conversion.lazy import Lazy, concatenated
from omniweave.conversion.safetensors_files import as_files, read_safetensors, total_bytes, write_safetensors
from omniweave.conversion.table import Table
from omniweave.errors import SetupError
from omniweave.modeling.weights import parts_by_name


def read_tensors(folder: Path, table: Table) -> dict[str, Lazy]:
    """Names in memory and fused experts are taken too."""
    if not shards_in(folder):
        raise SetupError(f"{folder} has no {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}")
    return read_beside(folder, table)


def read_beside(folder: Path, table: Table) -> dict[str, Lazy]:
    parts = parts_by_name(table.shapes)

    def views(name: str, like: Tensor) -> dict[str, Tensor]:
        if len(parts.get(name, ())) < 2:
            return table.published_views(name, like)
        return dict(zip(parts[name], like.tensor_split(len(parts[name])), strict=True))

    return read_safetensors(shards_in(folder), views)


def shards_in(folder: Path) -> list[Path]:
    # The single file first, as transformers chooses.
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return [folder / SAFE_WEIGHTS_NAME]
    if not (index := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        return []
    names = sorted(set(json_at(index).get("weight_map", {}).values()))
    if outside := [name for name in names if not re.fullmatch(r"[^/\\]+", name)]:
        raise SetupError(f"{index} names {outside[0]}, which is outside its folder")
    return [folder / name for name in names]


def write_tensors(folder: Path, tensors: Mapping[str, Lazy], bar: Any) -> None:
    if not tensors:
        return
    folder.mkdir(exist_ok=True)
    tensors = {name: concatenated([tensors[part] for part in own]) for name, own in parts_by_name(tensors).items()}
    shards = as_files(tensors)
    if len(shards) == 1:
        return write_safetensors(folder / SAFE_WEIGHTS_NAME, tensors, bar)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / name, shard, bar)
        weight_map |= dict.fromkeys(shard, name)
    index = {"metadata": {"total_size": total_bytes(tensors)}, "weight_map": weight_map}
    write_files(folder, {SAFE_WEIGHTS_INDEX_NAME: to_json(index)})


def write(folder: Path, checkpoint: Checkpoint) -> None:
    with progress(folder, total_bytes(checkpoint.tensors)) as bar:
        write_tensors(folder, checkpoint.tensors, bar)
    write_files(folder, checkpoint.files)

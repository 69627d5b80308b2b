"""Move weights between a model, sharded or not, and files with the published names, one tensor at a time."""

import bisect
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from omniweave.errors import SetupError

PublishedViews = Callable[[str, Tensor], dict[str, Tensor]]
"""From a tensor and its name in memory to views of it under their names on disk."""

_SHARD_BYTES = 2 * 10**9
_PART = "@"


def part_name(name: str, number: int) -> str:
    """Names one of the equal runs of rows of a tensor on disk that is several tensors in memory."""
    return f"{name}{_PART}{number}"


def parts_by_name(names: Iterable[str]) -> dict[str, list[str]]:
    """Each name on disk, with its parts in order. Most tensors are their own only part."""
    parts: dict[str, list[str]] = {}
    for name in names:
        bisect.insort(parts.setdefault(name.partition(_PART)[0], []), name)
    return parts


def _published_names(state: Mapping[str, Tensor], views: PublishedViews) -> dict[str, list[str]]:
    return {name: list(views(name, torch.empty(each.shape, device="meta"))) for name, each in state.items()}


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this on a sharded tensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def in_files(tensors: Mapping[str, Any], file_bytes: int) -> list[dict[str, Any]]:
    """Consecutive runs of tensors, each within `file_bytes` unless it is a single larger one."""
    files: list[dict[str, Any]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if files[-1] and size + tensor.nbytes > file_bytes:
            files.append({})
            size = 0
        files[-1][name] = tensor
        size += tensor.nbytes
    return files


def save_sharded_weights(state: Mapping[str, Tensor], views: PublishedViews, folder: Path, writes: bool) -> None:
    """All ranks gather one tensor at a time, and the one that `writes` holds no more than a file's worth."""
    files = in_files(state, _SHARD_BYTES)
    weight_map: dict[str, str] = {}
    waiting: dict[str, Tensor] = {}
    on_disk = parts_by_name(itertools.chain(*_published_names(state, views).values()))
    for number, names in enumerate(files, 1):
        for name in names:
            tensor = whole(state[name])
            if writes:
                waiting |= {key: view.to("cpu", copy=True).contiguous() for key, view in views(name, tensor).items()}
        tensors = {
            key: torch.cat([waiting.pop(part) for part in parts]) if parts[1:] else waiting.pop(key)
            for key, parts in on_disk.items()
            if all(part in waiting for part in parts)
        }
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        weight_map |= dict.fromkeys(tensors, file)
        if writes:
            save_file(tensors, folder / file, {"format": "pt"})
    if writes:
        index = {"metadata": {"total_size": sum(each.nbytes for each in state.values())}, "weight_map": weight_map}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))
        for stale in [*folder.glob("model-*-of-*.safetensors"), *folder.glob(SAFE_WEIGHTS_NAME)]:
            if stale.name not in weight_map.values():
                os.remove(stale)
    dist.barrier()


@torch.no_grad()
def load_published_weights(
    state: Mapping[str, Tensor], views: PublishedViews, source: Mapping[str, Tensor]
) -> tuple[list[str], list[str]]:
    """Copy what `source` has into `state`; it may be one file of several. Returns the missing and unexpected names."""
    names, source = _published_names(state, views), dict(source)
    for key, parts in parts_by_name(itertools.chain(*names.values())).items():
        if parts[1:] and key in source:
            source.update(zip(parts, whole(source.pop(key)).tensor_split(len(parts)), strict=True))
    missing, unexpected = [], set(source)
    for name, tensor in state.items():
        published = set(names[name])
        if name not in source:
            missing += [name] if published - source.keys() else []
            if not published & source.keys():
                continue
        target = whole(tensor)
        for key, view in ({name: target} if name in source else views(name, target)).items():
            if key in source:
                if source[key].shape != view.shape:
                    raise SetupError(f"{key} has shape {tuple(source[key].shape)}, not {tuple(view.shape)}")
                view.copy_(whole(source[key]))
                unexpected.discard(key)
        if isinstance(tensor, DTensor):
            tensor.copy_(distribute_tensor(target, tensor.device_mesh, tensor.placements, src_data_rank=None))
    return missing, sorted(unexpected)

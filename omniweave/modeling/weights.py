"""Move weights between a model, sharded or not, and files with the published names, one tensor at a time."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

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


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this on a sharded tensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def save_sharded_weights(state: Mapping[str, Tensor], views: PublishedViews, folder: Path, writes: bool) -> None:
    """All ranks gather one tensor at a time, and the one that `writes` holds no more than a file's worth."""
    files: list[list[str]] = [[]]
    size = 0
    for name, tensor in state.items():
        if size + tensor.nbytes > _SHARD_BYTES and files[-1]:
            files.append([])
            size = 0
        files[-1].append(name)
        size += tensor.nbytes

    weight_map: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        tensors: dict[str, Tensor] = {}
        for name in names:
            tensor = whole(state[name])
            if writes:
                tensors |= {key: view.to("cpu", copy=True).contiguous() for key, view in views(name, tensor).items()}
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
    missing, unexpected = [], set(source)
    for name, tensor in state.items():
        published = views(name, torch.empty(tensor.shape, device="meta")).keys()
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

"""Keep the ranks of a run in agreement, so that a fault on one ends all of them rather than hanging the others."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from omniweave.errors import DataError, SetupError
from omniweave.modeling.batch import Layout


@functools.cache
def _host_group(world: Any) -> Any:
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def host_group() -> Any:
    """All ranks on gloo, where small exchanges do not wait for the GPU. All must make the first call together."""
    return _host_group(dist.group.WORLD)


def check_in(layout: Layout) -> None:
    step = layout.step
    if not step.in_lockstep:
        return
    group, world = host_group(), dist.get_world_size()
    notes = torch.empty(world, 2, dtype=torch.int64)
    dist.all_gather(list(notes), torch.tensor([step.error is not None, hash(step.packs)]), group)
    if notes[:, 0].any():
        errors: list[Any] = [None] * world
        dist.all_gather_object(errors, step.error, group)
        raise DataError("\n".join(dict.fromkeys(filter(None, errors))))
    packs = notes[:, 1].view(-1, 1 if layout.shard is None else layout.shard.size)
    if (packs != packs[:, :1]).any():
        raise SetupError(
            "the ranks of a context-parallel group were given different packs: pass the PackingCallback to Trainer "
            "in `callbacks`, or in your own loop use `packing.loader(...)`"
        )

"""Run the towers on a rank's share of a pack's media, and bring each feature to its token."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from omniweave.errors import SetupError
from omniweave.modeling.attention_kernels import to_device
from omniweave.modeling.batch import FeatureStore, Layout
from omniweave.modeling.media_plan import TowerPlan
from omniweave.modeling.padded import check_placeholders


@dataclass(frozen=True)
class Tower:
    """All that the shared forward pass knows about a model's encoder for one kind of media."""

    modules: tuple[nn.Module, ...]
    encode: Callable[[Tensor, Sequence[tuple[int, ...]]], Tensor]  # values and item shapes to (features, width)
    width: int  # the decoder's width, times one more than the number of DeepStack levels
    smallest_shape: tuple[int, ...]  # an input to run when the rank has none
    smallest_size: tuple[int, ...]
    configs: tuple[Any, ...]  # all that shapes its features beside its weights

    def parameters(self) -> "itertools.chain[nn.Parameter]":
        return itertools.chain.from_iterable(module.parameters() for module in self.modules)

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    @property
    def is_constant(self) -> bool:
        """Whether the same media gives the same features throughout a run, and its weights can be read to say so."""
        is_offloaded = any(parameter.is_meta for parameter in self.parameters())
        drops = any(isinstance(each, nn.Dropout) and each.p for module in self.modules for each in module.modules())
        return not (self.is_trainable or is_offloaded or drops)

    @property
    def is_sharded(self) -> bool:
        return any(isinstance(each, FSDPModule) for module in self.modules for each in module.modules())


def _encode(tower: Tower, values: Tensor, plan: TowerPlan, alone: bool) -> Tensor:
    rescaling = [to_device(each, values.device) for each in plan.rescaling or ()]
    calls = [(values, plan.shapes)]
    if alone:
        # A patch grid's groups of frames are independent.
        shapes = [one for shape in plan.shapes for one in ([(1, *shape[1:])] * shape[0] if shape[1:] else [shape])]
        pieces = values.split([math.prod(shape) for shape in shapes])
        calls = [(piece, [shape]) for piece, shape in zip(pieces, shapes, strict=True)]
    features = [
        tower.encode(torch.addcmul(rescaling[1], piece, rescaling[0]) if rescaling else piece, shapes)
        for piece, shapes in calls
    ]
    return features[0] if len(features) == 1 else torch.cat(features)


def tower_features(
    name: str, tower: Tower, media: dict[str, Tensor], layout: Layout, like: Tensor, store: FeatureStore | None
) -> tuple[Tensor, Tensor] | None:
    """This rank's rows that take the tower's features, and those features in the dtype and on the device of `like`."""
    plan = layout.towers.get(name, TowerPlan())
    is_distributed = dist.is_initialized() and dist.get_world_size() > 1
    if name not in layout.towers and not is_distributed:
        return None
    is_trainable = tower.is_trainable
    learns = is_trainable and torch.is_grad_enabled()
    parts = []
    with torch.set_grad_enabled(learns):
        if name in media:
            # On CPU one item at a time fits the processor's cache, and rounds the same whatever its batch mates,
            # so that stored features are bit for bit the ones that would be computed.
            alone = like.is_cpu and not is_trainable and not tower.is_sharded
            parts.append(_encode(tower, media[name].to(like.device), plan, alone).to(like))
            check_placeholders(name, sum(plan.tokens), len(parts[0]))
            if store is not None and not is_trainable:
                store.write(plan.cache_keys, parts[0].split(plan.tokens))
        elif is_distributed and (learns or tower.is_sharded):
            # DDP waits for every trainable weight's gradient, and FSDP for every rank to call every unit.
            idle = like.new_zeros(tower.smallest_size)
            parts.append(tower.encode(idle, [tower.smallest_shape]).to(like)[:0])
    if (stored := media.get(f"{name}.stored")) is not None:
        if is_trainable:
            raise SetupError(
                f"the {name} tower was unfrozen during training: pass tower_cache=False to PackingCallback"
            )
        parts.append(stored.to(like))

    features = parts[0] if len(parts) == 1 else torch.cat(parts or [like.new_zeros(0, tower.width)])
    if not np.array_equal(plan.picks, np.arange(len(features))):
        features = features.index_select(0, to_device(plan.picks, like.device))
    if layout.shard is not None and plan.sent is not None and plan.received is not None:
        features = layout.shard.exchange(features, plan.sent, plan.received)
    return to_device(plan.rows, like.device), features

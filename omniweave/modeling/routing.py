"""How the rows that chose each expert are gathered, multiplied and added back, for each kind of device."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omniweave.modeling.kernels import fused, prefers_onednn
from omniweave.modeling.linear import DENSE, Products

ALIGNMENT = 8  # `grouped_mm` needs strides of 16 bytes
# Experts that run together, their rows among all the routed ones, and the products that suit them.
Group = tuple[int | slice, slice, Products]


class Routing:
    """Token-expert pairs sorted by expert. Experts run one at a time, so that their rows stay in the cache."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        sorted_choices, self.order = choices.flatten().sort(stable=True)
        limits = torch.arange(1, experts + 1, device=choices.device)
        self.ends = torch.searchsorted(sorted_choices, limits, out_int32=True)
        self.shape = choices.shape
        self.groups = self._arrange()

    def _arrange(self) -> list[Group]:
        ends = self.ends.tolist()
        spans = zip([0, *ends], ends, strict=False)
        return [(expert, slice(start, end), DENSE) for expert, (start, end) in enumerate(spans) if end > start]

    @functools.cached_property
    def tokens(self) -> Tensor:
        return self.order // self.shape[1]

    def scales(self, weights: Tensor) -> Tensor:
        return weights.reshape(-1, 1).index_select(0, self.order)

    def add_to_tokens(self, total: Tensor | None, rows: Tensor, span: slice) -> Tensor:
        if total is None:
            total = rows.new_zeros(self.shape[0], rows.shape[1], dtype=torch.float32)
        return total.index_add_(0, self.tokens[span], rows.float())

    def store(self, total: Tensor | None, like: Tensor, experts: int | slice, grad: Tensor) -> Tensor:
        total = torch.zeros_like(like) if total is None else total
        total[experts] = grad
        return total


def _halves(rows: Tensor) -> Tensor:
    return rows.view(2, -1, rows.shape[1])


class _TwinProducts(Products):
    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(_halves(rows), weight.mT).flatten(0, 1)

    def add_times(self, total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        _halves(total).baddbmm_(_halves(rows), weight.mT)
        return total

    def outer(self, grad: Tensor, rows: Tensor) -> Tensor:
        return torch.bmm(_halves(grad).mT, _halves(rows))


class _TwinRouting(Routing):
    """Two experts with nearly as many rows share a batched product: threads divide one small product poorly.

    Any two experts are a strided view of the stack. The one with fewer rows repeats its last, at a weight of zero.
    """

    def _arrange(self) -> list[Group]:
        ends = self.ends.numpy()
        counts = np.diff(ends, prepend=0)
        waiting = sorted(np.flatnonzero(counts).tolist(), key=counts.__getitem__)
        groups: list[Group] = []
        slots: list[tuple[int, int]] = []
        while waiting:
            size, own = int(counts[waiting[-1]]), [waiting.pop()]
            start = groups[-1][1].stop if groups else 0
            if waiting and counts[waiting[-1]] >= 0.75 * size:
                low, high = own = sorted([*own, waiting.pop()])
                groups.append((slice(low, high + 1, high - low), slice(start, start + 2 * size), _TwinProducts()))
            else:
                groups.append((own[0], slice(start, start + size), DENSE))
            slots += [(expert, size) for expert in own]
        experts, sizes = np.array(slots).T
        places = np.arange(sizes.sum()) + np.repeat((ends - counts)[experts] - sizes.cumsum() + sizes, sizes)
        last = np.repeat(ends[experts] - 1, sizes)
        self.order, self.is_real = self.order[np.minimum(places, last)], torch.from_numpy(places <= last)
        return groups

    def scales(self, weights: Tensor) -> Tensor:
        return super().scales(weights) * self.is_real[:, None]


@dataclass
class _GroupedProducts(Products):
    ends: Tensor

    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        return F.grouped_mm(rows, weight.mT, offs=self.ends)

    def add_times(self, total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        return total.add_(self.times(rows, weight))

    def outer(self, grad: Tensor, rows: Tensor) -> Tensor:
        return F.grouped_mm(grad.T, rows, offs=self.ends)


@fused
def _sum_choices(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)


class _GroupedRouting(Routing):
    """All experts in one grouped product, with no wait for the device and no atomic additions."""

    def _arrange(self) -> list[Group]:
        ranks = torch.arange(len(self.order), device=self.order.device)
        self.places = torch.empty_like(ranks).scatter_(0, self.order, ranks).view(self.shape)
        return [(slice(None), slice(None), _GroupedProducts(self.ends))]

    def add_to_tokens(self, total: Tensor | None, rows: Tensor, span: slice) -> Tensor:
        return _sum_choices(rows, self.places)

    def store(self, total: Tensor | None, like: Tensor, experts: int | slice, grad: Tensor) -> Tensor:
        return grad


def _can_group(weight: Tensor) -> bool:
    is_aligned = not any(size % ALIGNMENT for size in weight.shape[1:])
    is_recent = weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] >= 8
    return is_recent and is_aligned and weight.dtype == torch.bfloat16


def route(choices: Tensor, weight: Tensor) -> Routing:
    """`choices` is (rows, top_k), and `weight` is one of the experts' stacks."""
    if _can_group(weight):
        return _GroupedRouting(choices, len(weight))
    is_mkl = weight.is_cpu and weight.dtype == torch.float32 and not prefers_onednn(weight.device, weight.dtype)
    return (_TwinRouting if is_mkl else Routing)(choices, len(weight))

"""How the tokens of a pack are split among the ranks of a group, and what the ranks exchange."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from omniweave.modeling.attention_kernels import Segments


def padded_lengths(lengths: np.ndarray, cp_size: int) -> np.ndarray:
    return lengths if cp_size == 1 else lengths + -lengths % (2 * cp_size)


def zigzag_owners(lengths: np.ndarray, cp_size: int) -> np.ndarray:
    """The rank of every token: of each padded sample's 2 x cp chunks, rank k has chunks k and 2cp - 1 - k.

    The padding decides where the chunks end and is then left out, so nothing has to mask it later.
    """
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    chunks = within // np.repeat(padded_lengths(lengths, cp_size) // (2 * cp_size), lengths)
    return np.minimum(chunks, 2 * cp_size - 1 - chunks)


@functools.cache
def _group(world: Any, size: int) -> dist.ProcessGroup:
    return world if size == dist.get_world_size() else dist.new_subgroups(size)[0]


def context_group(size: int) -> dist.ProcessGroup:
    """This rank's group of `size` neighbours. All ranks must make the first call together."""
    return _group(dist.group.WORLD, size)


@dataclass(frozen=True)
class Shard:
    """One rank's place in its group."""

    size: int
    rank: int
    slots: int  # the most rows that any rank of the group has

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, each rank's padded to `slots`."""
        padded = F.pad(rows.flatten(1), (0, 0, 0, self.slots - len(rows)))
        gathered = padded.new_empty(self.size * self.slots, padded.shape[1])
        dist.all_gather(list(gathered.chunk(self.size)), padded, context_group(self.size))
        return gathered.view(-1, *rows.shape[1:])

    def scatter_sum(self, gathered: Tensor) -> Tensor:
        """The gradient of `gather`."""
        received = torch.empty_like(gathered)
        dist.all_to_all_single(received, gathered, group=context_group(self.size))
        return received.unflatten(0, (self.size, self.slots)).sum(0)

    def sum(self, values: Tensor) -> Tensor:
        total = values.detach().clone()
        dist.all_reduce(total, group=context_group(self.size))
        return total

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send consecutive runs of rows to each rank in turn. Gradients return the same way."""
        return _Exchange.apply(rows, sent, received, context_group(self.size))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


def split_attention(bounds: np.ndarray, owners: np.ndarray, cp_size: int, rank: int) -> tuple[Segments, Shard]:
    """One segment per run of this rank's tokens, attending to its sample up to the run's end in the gathered keys."""
    counts = np.bincount(owners, minlength=cp_size)
    shard = Shard(cp_size, rank, max(1, int(counts.max())))
    gathered_rows = np.empty(len(owners), np.int64)
    for owner in range(cp_size):
        gathered_rows[owners == owner] = owner * shard.slots + np.arange(counts[owner])

    mine = np.flatnonzero(owners == rank)
    if not len(mine):
        # The model gives a rank with no tokens one idle row, so that it takes part in every exchange.
        return Segments(np.arange(2), np.arange(2), True, np.array([rank * shard.slots])), shard
    sample_starts = bounds[np.searchsorted(bounds, mine, "right") - 1]
    is_last = np.r_[(np.diff(mine) > 1) | (np.diff(sample_starts) > 0), True]
    keys = [gathered_rows[start : last + 1] for start, last in zip(sample_starts[is_last], mine[is_last], strict=True)]
    key_bounds = np.r_[0, np.cumsum([len(each) for each in keys])]
    return Segments(np.r_[0, np.flatnonzero(is_last) + 1], key_bounds, True, np.concatenate(keys)), shard

"""The Mamba-2 mixer on a pack. Projections run on the decoder's rows; the recurrence needs whole samples in order.

Under context parallelism the ranks trade tokens for heads: each scans the whole pack for its share of the heads.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.nemotron_h import modeling_nemotron_h as upstream

from omniweave.errors import SetupError
from omniweave.modeling.attention_kernels import to_device
from omniweave.modeling.batch import Layout
from omniweave.modeling.context_parallel import Shard, zigzag_owners
from omniweave.modeling.elementwise import grouped_rms_norm, swiglu
from omniweave.modeling.kernels import NeverTraining
from omniweave.modeling.linear import project
from omniweave.modeling.nemotron_omni.scan import Sequences, causal_convolution, scan


class Share(NamedTuple):
    """Consecutive heads, and the groups of B and C that they read."""

    heads: slice
    groups: slice


def head_shares(heads: int, groups: int, ranks: int) -> list[Share]:
    """Whole groups while there are enough. Beyond that, the ranks of a group divide its heads."""
    if ranks > heads:
        raise SetupError(f"cp_size={ranks} is more than the {heads} heads of a Mamba layer")
    per_group = heads // groups

    def cut(first: int, count: int, parts: int) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(first + count * n // parts for n in range(parts + 1))))

    if ranks <= groups:
        return [Share(slice(own.start * per_group, own.stop * per_group), own) for own in cut(0, groups, ranks)]
    return [
        Share(own, slice(group, group + 1))
        for group, team in enumerate(cut(0, ranks, groups))
        for own in cut(group * per_group, per_group, team.stop - team.start)
    ]


def _scaled(span: slice, factor: int) -> slice:
    return slice(span.start * factor, span.stop * factor)


class _Trade:
    """Between each rank's tokens with every rank's columns, and all tokens in order with this rank's columns."""

    def __init__(self, lengths: np.ndarray, shard: Shard, device: torch.device) -> None:
        owners = zigzag_owners(lengths, shard.size)
        # The idle row of a rank with no tokens is a sample of its own.
        idle = np.setdiff1d(np.arange(shard.size), owners)
        owners, lengths = np.r_[owners, idle], np.r_[lengths, np.ones_like(idle)]
        self.shard, self.sequences = shard, Sequences(np.r_[0, np.cumsum(lengths)])
        self.counts = np.bincount(owners).tolist()
        by_rank = np.argsort(owners, kind="stable")
        self.by_rank, self.in_order = to_device(by_rank, device), to_device(np.argsort(by_rank), device)

    def to_heads(self, columns: list[Tensor]) -> Tensor:
        width = columns[self.shard.rank].shape[1]
        sizes = [each.numel() for each in columns], [count * width for count in self.counts]
        received = self.shard.exchange(torch.cat([each.flatten() for each in columns]), *sizes)
        return received.view(-1, width).index_select(0, self.in_order)

    def to_tokens(self, tokens: Tensor, widths: list[int]) -> Tensor:
        count = self.counts[self.shard.rank]
        sent, sizes = [each * tokens.shape[1] for each in self.counts], [count * width for width in widths]
        received = self.shard.exchange(tokens.index_select(0, self.by_rank).flatten(), sent, sizes)
        return torch.cat([each.view(count, -1) for each in received.split(sizes)], 1)


class NemotronOmniConvolution(nn.Conv1d):
    def forward(self, input: Tensor, sequences: Sequences | None = None, own: Any = None) -> Tensor:
        """With `sequences`, SiLU follows, and `own` picks the input's channels from the last axis of a weight."""
        if sequences is None:
            return super().forward(input)
        bias = None if self.bias is None else own(self.bias)
        return causal_convolution(input, own(self.weight[:, 0].T).T.contiguous(), bias, sequences)


class NemotronOmniGatedNorm(upstream.NemotronHRMSNormGated):
    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        if hidden_states.ndim != 2 or gate is None:
            return super().forward(hidden_states, gate)
        return grouped_rms_norm(swiglu(gate, hidden_states), self.weight, self.variance_epsilon, self.group_size)


class NemotronOmniMamba(NeverTraining, upstream.NemotronHMamba2Mixer):
    """In training mode, upstream would call a fused kernel that bypasses an adapter on `out_proj`."""

    def forward(self, hidden_states: Tensor, *args: Any, layout: Layout | None = None, **kwargs: Any) -> Tensor:
        if layout is None:
            return super().forward(hidden_states, *args, **kwargs)
        if self.activation not in ("silu", "swish"):
            raise SetupError(f"packed Mamba layers have SiLU, not mamba_hidden_act={self.activation!r}")
        sizes = self.intermediate_size, self.conv_dim, self.num_heads
        gates, mixed, steps = project(self.in_proj, hidden_states).split(sizes, 1)
        scanned = (self._scan_here if layout.shard is None else self._scan_across)(mixed, steps, layout)
        return project(self.out_proj, self.norm(scanned, gates))

    def _scan_here(self, mixed: Tensor, steps: Tensor, layout: Layout) -> Tensor:
        (everything,) = head_shares(self.num_heads, self.n_groups, 1)
        sequences = Sequences(layout.cu_seqlens if layout.cu_seqlens[-1] else np.arange(2))
        if layout.token_rows is None or layout.computed is None:
            return self._scan(mixed, steps, everything, sequences)
        rows, computed = (to_device(each, mixed.device) for each in (layout.token_rows, layout.computed))
        tokens = self._scan(mixed.index_select(0, rows), steps.index_select(0, rows), everything, sequences)
        return tokens.index_select(0, computed)

    def _scan_across(self, mixed: Tensor, steps: Tensor, layout: Layout) -> Tensor:
        assert layout.shard is not None
        shares = head_shares(self.num_heads, self.n_groups, layout.shard.size)
        trade, own = _Trade(np.diff(layout.cu_seqlens), layout.shard, mixed.device), shares[layout.shard.rank]
        tokens = trade.to_heads([torch.cat([self._channels(mixed, each), steps[:, each.heads]], 1) for each in shares])
        mixed, steps = tokens.tensor_split([own.heads.start - own.heads.stop], 1)
        widths = [(each.heads.stop - each.heads.start) * self.head_dim for each in shares]
        return trade.to_tokens(self._scan(mixed, steps, own, trade.sequences), widths)

    def _channels(self, values: Tensor, share: Share) -> Tensor:
        """A share's x, B and C, from the last axis."""
        if share.heads == slice(0, self.num_heads):
            return values
        x, b, c = values.split([self.intermediate_size, *[self.n_groups * self.ssm_state_size] * 2], -1)
        groups = _scaled(share.groups, self.ssm_state_size)
        return torch.cat([x[..., _scaled(share.heads, self.head_dim)], b[..., groups], c[..., groups]], -1)

    def _scan(self, mixed: Tensor, steps: Tensor, share: Share, sequences: Sequences) -> Tensor:
        if not isinstance(self.conv1d, NemotronOmniConvolution):
            raise SetupError("a Mamba layer's conv1d takes no adapter: leave it out of target_modules")
        mixed = self.conv1d(mixed, sequences, lambda values: self._channels(values, share))
        state = (share.groups.stop - share.groups.start) * self.ssm_state_size
        x, b, c = mixed.split([mixed.shape[1] - 2 * state, state, state], 1)
        b, c = (each.unflatten(1, (-1, self.ssm_state_size)) for each in (b, c))
        bias, log_rates, skip = (each[share.heads].float() for each in (self.dt_bias, self.A_log, self.D))
        steps = F.softplus(steps.float() + bias).clamp(*self.time_step_limit)
        x = x.unflatten(1, (-1, self.head_dim))
        return scan(x, steps, -log_rates.exp(), b, c, skip, sequences, self.chunk_size).flatten(1)

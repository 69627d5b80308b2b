"""Mamba-2's recurrence as it is defined, one token at a time. It stands in for the CUDA kernels."""

import torch


def recurrence(x, steps, rates, b, c, skip):
    """One sample: `x` is (tokens, heads, size), `steps` (tokens, heads), `b` and `c` (tokens, groups, state size)."""
    b, c = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (b, c))
    state, outputs = x.new_zeros(*x.shape[1:], b.shape[2]), []
    for x_now, step, b_now, c_now in zip(x, steps, b, c, strict=True):
        state = (step * rates).exp()[:, None, None] * state + (step[:, None] * x_now)[..., None] * b_now[:, None]
        outputs.append((state * c_now[:, None]).sum(2) + skip[:, None] * x_now)
    return torch.stack(outputs)

"""Find the tokens of a pack that repeat an earlier sample's beginning, so that they are computed once."""

import itertools

import numpy as np

from omniweave.modeling.attention_kernels import Segments

MIN_SHARED_TOKENS = 16  # a shorter prefix saves less than its extra attention block costs


def share_prefixes(identities: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, Segments] | None:
    """The tokens to compute, the computed row of every token, and the attention among them; None if none repeat.

    `identities` has one integer per token, equal only where the inputs are: the same id, or the same media feature.
    """
    samples = [identities[start:end] for start, end in itertools.pairwise(bounds)]
    # In sorted order, a sample shares the most with the one just before it.
    order = sorted(range(len(samples)), key=lambda index: samples[index].tobytes())
    origins = np.arange(len(identities))
    shared = np.zeros(len(samples), np.int64)
    for before, after in itertools.pairwise(order):
        shortest = min(len(samples[before]), len(samples[after]))
        common = int(np.argmax(np.r_[samples[before][:shortest] != samples[after][:shortest], True]))
        if common >= MIN_SHARED_TOKENS:
            shared[after] = common
            origins[bounds[after] : bounds[after] + common] = origins[bounds[before] : bounds[before] + common]
    if not shared.any():
        return None

    is_computed = origins == np.arange(len(origins))
    rows = (np.cumsum(is_computed) - 1)[origins]
    lengths = np.diff(bounds)
    has_own = shared < lengths
    query_bounds, key_bounds = (np.r_[0, np.cumsum(each[has_own])] for each in (lengths - shared, lengths))
    segments = Segments(query_bounds, key_bounds, True, rows[np.repeat(has_own, lengths)])
    return np.flatnonzero(is_computed), rows, segments

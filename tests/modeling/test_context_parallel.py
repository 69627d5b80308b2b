"""The split itself, in one process. `tests/training/test_ranks.py` runs it on real ranks."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omniweave.modeling.batch import build_batch
from omniweave.modeling.context_parallel import zigzag_owners
from omniweave.modeling.media_plan import assign_pieces, number_features
from omniweave.modeling.prefixes import MIN_SHARED_TOKENS, share_prefixes
from omniweave.processing.media import encode_wav
from omniweave.processing.qwen3_omni.mel import MelFrames
from omniweave.processing.sample import DecodedItem, Sample
from tests.helpers import ROOT

MEGATRON_SPLIT = """
import json, sys, torch
from unittest import mock
from megatron.core import parallel_state, utils

def split(length, size, rank):
    group = {"get_context_parallel_world_size": lambda: size, "get_context_parallel_rank": lambda: rank}
    with mock.patch.multiple(parallel_state, **group):
        return utils.get_batch_on_this_cp_rank({"tokens": torch.arange(length)[None]})["tokens"][0].tolist()

print(json.dumps([split(*case) for case in json.loads(sys.argv[1])]))
"""


def counting_samples(lengths):
    ids = [1000 * number + np.arange(length) for number, length in enumerate(lengths)]
    return [Sample(each, each, (each % 1000)[None].astype(np.float32)) for each in ids]


def test_tokens_go_to_the_ranks_that_megatron_core_gives_them():
    oracle = ROOT / "build/oracles/megatron"
    if not (oracle / "installed").exists():
        pytest.skip("`make test` installs megatron-core")
    lengths = [24, 1, 37, 5, 96]
    cases = [
        (size, rank, number, length)
        for size in (2, 3, 4)
        for rank in range(size)
        for number, length in enumerate(lengths)
    ]
    padded = [(length + -length % (2 * size), size, rank) for size, rank, _, length in cases]
    command = [sys.executable, "-c", MEGATRON_SPLIT, json.dumps(padded)]
    output = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(oracle)}, capture_output=True, check=True
    ).stdout
    for (size, rank, number, length), theirs in zip(cases, json.loads(output.splitlines()[-1]), strict=True):
        ids = build_batch(counting_samples(lengths), size, rank)["input_ids"][0]
        assert (ids[ids // 1000 == number] % 1000).tolist() == [token for token in theirs if token < length]


def test_eight_tokens_on_two_ranks():
    assert zigzag_owners(np.array([8]), 2).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(2, 5))
def test_every_token_has_one_rank_and_sees_exactly_its_past(lengths, size):
    batches = [build_batch(counting_samples(lengths), size, rank) for rank in range(size)]
    slots = batches[0]["layout"].shard.slots
    gathered = torch.cat(
        [
            torch.nn.functional.pad(each["input_ids"][0], (0, slots - each["input_ids"].shape[1]), value=-1)
            for each in batches
        ]
    )
    assert sorted(gathered[gathered >= 0].tolist()) == [
        int(token) for each in counting_samples(lengths) for token in each.input_ids
    ]
    for batch in filter(lambda each: each["input_ids"].numel(), batches):
        ids, layout = batch["input_ids"][0], batch["layout"]
        assert np.diff(layout.cu_seqlens).tolist() == lengths
        assert np.diff(layout.cu_seqlens_padded).tolist() == [length + -length % (2 * size) for length in lengths]
        assert layout.positions[0].tolist() == (ids % 1000).tolist()
        ends = torch.tensor(lengths)[ids // 1000] == ids % 1000 + 1
        assert torch.equal(batch["shift_labels"][0], (ids + 1).masked_fill(ends, -100))
        for queries, keys in layout.segments.spans():
            seen, last = gathered[layout.segments.key_rows[keys]].tolist(), int(ids[queries][-1])
            assert seen == list(range(last - last % 1000, last + 1))
            assert seen[queries.start - queries.stop :] == ids[queries].tolist()


def test_tower_work_is_shared_evenly_in_consecutive_runs():
    video = DecodedItem("vision", (100, 4, 4), 400, torch.arange(1600))
    images = [DecodedItem("vision", (1, 8, 8), 16, torch.zeros(64)) for _ in range(3)]
    pieces = assign_pieces(number_features([*images, video]), 4)
    assert [sum(item.tokens for item, _ in own) for own in pieces] == [112] * 4
    assert torch.equal(torch.cat([item.values for own in pieces for item, first in own if first >= 48]), video.values)


@pytest.mark.parametrize("name", ["qwen3_omni"])
def test_a_long_clip_in_parts_equals_the_whole(model, processor):
    clip = MelFrames.of(
        encode_wav(np.random.default_rng(0).normal(0, 0.1, 16_000 * 96 + 3000), 16_000), processor.feature_extractor
    )
    parts = [clip.part(0, 1), clip.part(1, clip.blocks)]
    encode = model.towers()["audio"].encode
    with torch.no_grad():
        whole, apart = (
            encode(clip.load(), [clip.shape]),
            torch.cat([encode(each.load(), [each.shape]) for each in parts]),
        )
    assert len(whole) == sum(each.tokens for each in parts)
    torch.testing.assert_close(apart, whole)


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=1, max_size=7))
def test_shared_prefixes_compute_each_distinct_beginning_once(paths):
    samples = [np.repeat(path, MIN_SHARED_TOKENS) for path in paths]
    identities, bounds = np.concatenate(samples), np.r_[0, np.cumsum([len(each) for each in samples])]
    beginnings = [tuple(sample[: end + 1]) for sample in samples for end in range(len(sample))]
    shared = share_prefixes(identities, bounds)
    assert (shared is None) == (len(set(beginnings)) == len(beginnings))
    if shared is not None:
        computed, rows, segments = shared
        assert len(computed) == len(set(beginnings))
        assert [beginnings[token] for token in computed[rows]] == beginnings
        for queries, keys in segments.spans():
            assert tuple(identities[computed[segments.key_rows[keys]]]) == beginnings[computed[queries.stop - 1]]

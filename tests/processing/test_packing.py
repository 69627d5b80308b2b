"""Planned lengths and planned packs."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import omniweave as ow
from omniweave.demo.data import write_video
from omniweave.processing import media as media_module
from omniweave.processing.packing import plan_packs
from omniweave.processing.rendering import OmniProcessor
from tests.builders import MODELS, chat, write_jsonl


@given(st.lists(st.integers(0, 50), max_size=60), st.integers(50, 120), st.integers(0, 5), st.booleans())
def test_every_row_is_in_one_pack_that_it_fits(lengths, capacity, seed, with_openings):
    lengths = np.array(lengths, np.int64)
    plan = plan_packs(lengths, capacity, seed, lengths % 13 if with_openings else None)
    assert sorted(plan.rows) == np.flatnonzero(lengths).tolist()
    assert all(0 < total <= capacity for total in plan.totals(lengths))


@pytest.mark.parametrize("distinct_media", [7, 5000, 10**9])
@pytest.mark.parametrize("capacity", [4096, 8192, 32_768])
def test_a_large_mixed_set_fills_98_percent(capacity, distinct_media):
    random = np.random.default_rng(1)
    kinds = [random.lognormal(5, 1, 8000), random.normal(900, 300, 6000), random.uniform(60, 450, 4000)]
    lengths = np.concatenate([*kinds, random.uniform(1000, 4096, 2000)]).clip(10, 4096).astype(int)
    openings = random.integers(0, distinct_media, len(lengths))
    plan = plan_packs(lengths, capacity, 0, openings)
    assert lengths.sum() / (len(plan) * capacity) >= 0.98
    assert np.array_equal(plan.rows, plan_packs(lengths, capacity, 0, openings).rows)
    assert not np.array_equal(plan.rows, plan_packs(lengths, capacity, 1, openings).rows)


@pytest.mark.parametrize(("capacity", "most_prefixes"), [(2048, 500), (8192, 550)])
def test_questions_about_one_image_share_a_pack(capacity, most_prefixes):
    openings = np.random.default_rng(0).permutation(np.repeat(np.arange(1, 501), 4))
    plan = plan_packs(300 + openings % 200, capacity, 0, openings)
    assert sorted(plan.rows) == list(range(2000))
    assert sum(len(set(openings[plan[pack]])) for pack in range(len(plan))) <= most_prefixes


@pytest.fixture(scope="module", params=MODELS)
def loaded(request, checkpoints, tmp_path_factory):
    path = checkpoints[request.param]
    return (
        ow.AutoOmniModel.from_pretrained(path),
        ow.AutoOmniProcessor.from_pretrained(path),
        tmp_path_factory.mktemp("clips"),
    )


PARTS = st.one_of(
    st.tuples(st.just("text"), st.text(max_size=30)),
    st.tuples(st.just("image"), st.integers(1, 300), st.integers(1, 300)),
    st.tuples(st.just("audio"), st.integers(1, 50_000), st.sampled_from([8000, 16_000, 44_100])),
    st.tuples(st.just("video"), st.integers(1, 30), st.integers(1, 12), st.booleans()),
)


@given(st.lists(PARTS, max_size=4), st.text(max_size=20))
def test_planned_length_equals_real_length(loaded, parts, answer):
    """The model counts the towers' features against the placeholders, so a forward pass checks the plan."""
    model, processor, folder = loaded
    content = []
    for kind, *sizes in parts:
        if kind == "text":
            content.append({"type": "text", "text": sizes[0]})
        elif kind == "image":
            Image.new("RGB", tuple(sizes), "teal").save(buffer := io.BytesIO(), "PNG")
            content.append({"type": "image", "image": buffer.getvalue()})
        elif kind == "audio" and kind in processor.modalities:
            content.append(
                {"type": "audio", "audio": {"array": np.sin(np.arange(sizes[0])), "sampling_rate": sizes[1]}}
            )
        elif kind in processor.modalities:
            sound = np.sin(np.arange(sizes[0] * 16_000 // sizes[1])) if sizes[2] else None
            write_video(folder / "v.mp4", np.zeros((sizes[0], 32, 48, 3), np.uint8), sizes[1], sound)
            content.append({"type": "video", "video": (folder / "v.mp4").read_bytes(), "use_audio_in_video": True})
    packing = ow.PackingCallback(processor)
    packs = packing.pack([row := chat(content, answer)])
    batch = packing.collate([packs[0]])
    assert batch["input_ids"].shape[1] == packs.tokens
    assert (batch["shift_labels"] != -100).sum() == packs.lengths.label_tokens[0]
    assert model(**batch).loss.isfinite()
    assert model(**processor.encode([row], False) | {"labels": None}).logits.shape[1] == packs.tokens


def test_lengths_are_cached_until_a_media_file_changes(processor, tmp_path, monkeypatch):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    data = write_jsonl(tmp_path / "data.jsonl", [chat("<image>", "A", images=["a.png"])])
    packing = ow.PackingCallback(processor)
    with monkeypatch.context() as patch:
        patch.setattr(media_module, "to_rgb", lambda _: pytest.fail("planning decoded an image"))
        first = packing.pack(ow.load_conversations(data)).tokens
        patch.setattr(OmniProcessor, "renderer", lambda _: pytest.fail("the lengths were measured again"))
        assert packing.pack(ow.load_conversations(data)).tokens == first
    Image.new("RGB", (128, 128)).save(tmp_path / "a.png")
    assert packing.pack(ow.load_conversations(data)).tokens > first


def test_measuring_in_several_processes_gives_the_same_lengths(processor, rows):
    packing, dataset = ow.PackingCallback(processor), ow.load_conversations(rows * 3)
    assert np.array_equal(packing.pack(dataset, num_proc=2).lengths.tokens, packing.pack(rows * 3).lengths.tokens)


def test_long_and_bad_rows_are_errors_by_name_unless_skipped(processor, media, tmp_path):
    rows = [
        chat("Q", "A"),
        chat("word " * 200, "A"),
        chat("<image>", "A", images=["absent.png"]),
        chat("Q"),
        chat("<audio>", "A", audios=[str(media / "wide.png")]),
    ]
    dataset = ow.load_conversations(write_jsonl(tmp_path / "data.jsonl", rows))
    causes = (
        "4 bad row.*line 2: .*max_length=100.*line 3: .*absent.png.*line 4: .*no assistant turn.*line 5: .*no audio"
    )
    with pytest.raises(ow.DataError, match=f"(?s){causes}"):
        ow.PackingCallback(processor, 100).pack(dataset)
    packs = ow.PackingCallback(processor, 100, skip_bad_rows=True).pack(dataset)
    assert (packs.plan.rows.tolist(), len(packs.problems)) == ([0], 4)

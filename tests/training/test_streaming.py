import gzip
import itertools
import json

import datasets
import pytest
import torch

import omniweave as ow
from omniweave.training.streaming import Position
from tests.builders import chat, write_jsonl
from tests.helpers import RecordGradients, StopAt, make_trainer, torchrun
from tests.reference import assert_same_tensors, gradients, load_reference, reference_loss

ROWS = [chat(f"{number}", "word " * (number % 7)) for number in range(40)]


def numbers(rows):
    return [int(row.conversation.turns[0].parts[0]) for row in rows]


def write_files(folder, sizes):
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [write_jsonl(folder / f"{start:03}.jsonl", ROWS[start:end]) for start, end in bounds]


@pytest.fixture(params=["files", "one file", "datasets", "datasets in one shard", "list"])
def stream(request, tmp_path):
    if "file" in request.param:
        sizes = [40] if request.param == "one file" else [3, 17, 1, 9, 10]
        return ow.load_conversations(write_files(tmp_path, sizes), streaming=True)
    if request.param == "list":
        return ow.load_conversations(ROWS, streaming=True)
    return (
        datasets.Dataset.from_list(ROWS)
        .to_iterable_dataset(1 if "one" in request.param else 6)
        .shuffle(0, buffer_size=5)
    )


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_each_row_comes_once_in_a_pass_and_any_position_resumes(qwen_processor, stream, groups):
    packs = ow.PackingCallback(qwen_processor, 80).pack(stream, buffer_packs=3)
    orders = []
    for epoch in range(2):
        shares = [list(packs.packs(group, groups, Position(epoch), 5)) for group in range(groups)]
        orders.append([number for share in shares for pack in share for number in numbers(pack.rows)])
        assert sorted(orders[-1]) == list(range(40))
        assert all(0 < sum(row.tokens for row in pack.rows) <= 80 for share in shares for pack in share)
    assert orders[0] != orders[1]
    for done, pack in enumerate(shares[-1], 1):
        assert list(packs.packs(groups - 1, groups, pack.after, 5)) == shares[-1][done:]


def test_an_endless_stream_is_read_one_buffer_ahead(qwen_processor):
    counter = itertools.count()
    packs = ow.PackingCallback(qwen_processor, 500).pack((ROWS[number % 40] for number in counter), buffer_packs=8)
    slots = list(itertools.islice(packs, 8))
    assert next(counter) == sum(len(slot.content) for slot in slots) + 1
    assert sum(row.tokens for slot in slots for row in slot.content) > 0.95 * 8 * 500


def test_a_step_on_a_stream_equals_one_sample_at_a_time(model, checkpoint, processor, rows, tmp_path):
    reference, record = load_reference(checkpoint), RecordGradients()
    reference_loss(reference, processor, rows, balance=True).backward()
    model.config.output_router_logits = True
    packing = ow.PackingCallback(processor, 200)
    packs = packing.pack(
        ow.load_conversations(write_jsonl(tmp_path / "data.jsonl", rows), streaming=True), buffer_packs=2
    )
    make_trainer(model, packing, packs, tmp_path, [record], max_steps=1, gradient_accumulation_steps=len(rows)).train()
    assert_same_tensors(record.gradients, gradients(reference))


@pytest.mark.parametrize("name", ["kanana_v"])
def test_resume_is_exact_in_a_later_pass_and_with_other_workers(checkpoint, processor, tmp_path):
    def train(folder, callbacks=(), resume=False, workers=0):
        model, packing = ow.AutoOmniModel.from_pretrained(checkpoint), ow.PackingCallback(processor, 250)
        packs = packing.pack(ow.load_conversations(write_files(tmp_path, [25, 15]), streaming=True), buffer_packs=3)
        assert len(list(packs)) <= 12
        settings = {"max_steps": 11, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 8}
        settings |= {"dataloader_num_workers": workers, "learning_rate": 0.1}
        make_trainer(model, packing, packs, tmp_path / folder, callbacks, **settings).train(resume)
        return model.state_dict()

    train("broken", [StopAt(8)], workers=2)
    assert_same_tensors(train("broken", resume=True), train("unbroken"), tolerance=0)


def test_a_damaged_file_is_named_or_skipped(qwen_processor, tmp_path):
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(b"x" * 99)[:-9])
    stream = ow.load_conversations([tmp_path / "cut.jsonl.gz", *write_files(tmp_path, [3])], streaming=True)
    with pytest.raises(ow.DataError, match=r"cut\.jsonl\.gz: cannot be read"):
        list(ow.PackingCallback(qwen_processor).pack(stream))
    packs = ow.PackingCallback(qwen_processor, skip_bad_rows=True).pack(stream)
    assert ([sorted(numbers(slot.content)) for slot in packs], packs.skipped) == ([[0, 1, 2]], 1)


def test_bad_rows_are_named_or_skipped(qwen_processor, tmp_path):
    path = write_jsonl(tmp_path / "data.jsonl", [ROWS[0], {"messages": 3}, chat("9", "word " * 99), ROWS[1]])
    stream = ow.load_conversations(path, streaming=True)
    with pytest.raises(ow.DataError, match=r"data\.jsonl, line 2: .*messages"):
        list(ow.PackingCallback(qwen_processor, 80).pack(stream))
    packs = ow.PackingCallback(qwen_processor, 80, skip_bad_rows=True).pack(stream)
    assert sorted(number for slot in packs for number in numbers(slot.content)) == [0, 1]
    assert packs.skipped == 2
    packing = ow.PackingCallback(qwen_processor, 80)
    loader = packing.loader(packing.pack(iter(ROWS)))
    assert sum(len(batch["layout"].cu_seqlens) - 1 for batch in loader) == 40
    with pytest.raises(ow.DataError, match="second time"):
        list(iter(loader))


@pytest.mark.parametrize("name", ["qwen3_omni"])
def test_ranks_that_run_out_unevenly(checkpoint, processor, tmp_path):
    write_files(tmp_path, [2, 22])
    process = torchrun(4, "-m", "tests.training.stream_ranks", checkpoint, tmp_path)
    assert process.returncode == 0, process.stderr[-4000:]
    result = torch.load(tmp_path / "result.pt")
    reference_loss(reference := load_reference(checkpoint), processor, ROWS[:24], balance=True).backward()
    assert_same_tensors(result["gradients"], gradients(reference))
    assert_same_tensors(result["resumed"], result["unbroken"], tolerance=0)
    assert (
        json.loads((tmp_path / "broken/checkpoint-4/trainer_state.json").read_text())["stateful_callbacks"][
            "omniweave_stream"
        ][0][0]
        == 1
    )
    assert all("line 1" in message for message in result["messages"])

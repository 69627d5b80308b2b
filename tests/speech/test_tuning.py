import functools
import json

import pytest
import torch
from accelerate.utils import send_to_device
from peft import get_peft_model

import omniweave as ow
from omniweave.modeling.qwen3_omni.speech import frames, sampling, teacher
from tests.builders import chat, write_jsonl
from tests.helpers import RecordGradients, make_trainer, one_batch, torchrun
from tests.reference import assert_same_direction, assert_same_tensors, gradients, reference_loss, wake_adapters
from tests.speech import reference
from tests.speech.builders import END, GREEDY, load_stock, spoken_rows

TUNINGS = {"both": {}, "talker": {"thinker": False}, "both-lora": {"r": 2}, "talker-lora": {"r": 2, "thinker": False}}
RANK_CASES = {
    "dp2": ("both", {}),
    "dp2-talker-lora": ("talker-lora", {}),
    "fsdp2": ("both", {"fsdp_size": 2}),
    "fsdp2-talker": ("talker", {"fsdp_size": 2}),
    "fsdp2-ep2-lora": ("both-lora", {"fsdp_size": 2, "ep_size": 2}),
}


def prepared(model, tuning, like=None):
    options = TUNINGS[tuning]
    if "r" in options:
        return wake_adapters(get_peft_model(model, ow.lora_config(like or model, talker=True, **options)))
    model.thinker.requires_grad_(options.get("thinker", True))
    return model


def one_step(model, processor, rows, folder, stream=False, weight=None, **settings):
    """Several packs, some with no speech, in one optimizer step; and then the evaluation loss."""
    packing, record = ow.PackingCallback(processor, 130, speech_weight=weight), RecordGradients()
    packs = packing.pack(rows)
    assert 0 in [packs.speech_labels([number]) for number in range(packs.count)] and packs.count > 2
    settings |= {
        "gradient_accumulation_steps": 8,
        "max_steps": 1,
        "learning_rate": 0.0,
        "activation_checkpointing": True,
    }
    train = (
        packing.pack(ow.load_conversations(write_jsonl(folder / "rows.jsonl", rows), streaming=True))
        if stream
        else packs
    )
    trainer = make_trainer(model, packing, train, folder, [record], packs, **settings)
    trainer.train()
    return [trainer.state.log_history[0]["loss"], trainer.evaluate()["eval_loss"]], record.gradients


@pytest.fixture(scope="module")
def expected(checkpoint, processor, speaker, media):
    @functools.cache
    def run(tuning, weight=1.0):
        stock = prepared(load_stock(checkpoint), tuning, like=speaker)
        core = stock.get_base_model() if "lora" in tuning else stock
        loss = reference.whole_loss(core, processor, spoken_rows(media), weight, tuning.startswith("both"))
        loss.backward()
        return loss.item(), gradients(stock)

    return run


def assert_same_step(actual, expected):
    assert actual[0] == pytest.approx([expected[0]] * len(actual[0]), abs=1e-4)
    assert any("code_predictor" in name for name in expected[1])
    assert_same_tensors(actual[1], expected[1])


@pytest.mark.parametrize("tuning", TUNINGS)
def test_a_pack_equals_one_sample_at_a_time(model, processor, rows, expected, tuning):
    model, (batch, _) = prepared(model, tuning).train(), one_batch(processor, rows)
    assert batch["layout"].token_rows is not None  # a prefix with an image is shared
    (loss := model(**batch).loss).backward()
    assert_same_step(([loss.item()], gradients(model)), expected(tuning))


@pytest.mark.parametrize(("tuning", "stream", "weight"), [("both", False, 0.25), ("talker-lora", True, 1.0)])
def test_accumulated_packs_equal_one_sample_at_a_time(
    model, processor, rows, expected, tmp_path, tuning, stream, weight
):
    actual = one_step(prepared(model, tuning), processor, rows, tmp_path, stream, weight)
    assert_same_step(actual, expected(tuning, weight))


def test_mixed_precision_follows_the_same_gradient(model, processor, rows, expected):
    batch, _ = one_batch(processor, rows)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.train()(**batch).loss
    loss.backward()
    assert_same_direction(gradients(model), expected("both")[1])


@pytest.mark.gpu
def test_a_pack_on_cuda_follows_the_same_gradient(model, processor, rows, expected):
    batch = send_to_device(one_batch(processor, rows)[0], "cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model.cuda().train()(**batch).loss
    loss.backward()
    assert_same_direction(gradients(model), expected("both")[1])


def test_several_ranks_equal_one_sample_at_a_time(checkpoint, rows, expected, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    launch = torchrun(2, "-m", "tests.speech.rank_cases", checkpoint, tmp_path)
    assert launch.returncode == 0, launch.stderr[-6000:]
    results = torch.load(tmp_path / "results.pt")
    for label, (tuning, _) in RANK_CASES.items():
        assert_same_step(results[label], expected(tuning))
    assert torch.equal(*results["voices"])
    assert "context parallelism cannot split speech" in results["refusal"]


def test_teacher_forced_logits_equal_those_of_generation(model, processor, prompts, monkeypatch):
    first, rest, forced = [], [], []
    model.talker.codec_head.register_forward_hook(lambda _, __, logits: first.append(logits))
    monkeypatch.setattr(
        frames, "choose_residual", lambda *each: rest.append(each[0]) or sampling.choose_residual(*each)
    )
    words = [*processor.tokenizer.encode("A short noise."), model.config.im_end_token_id]
    inputs = processor.encode([prompts["everything"]])
    script = {"prefix_allowed_tokens_fn": lambda _, ids: [words[len(ids) - inputs["input_ids"].shape[1]]]}
    events = list(model.stream(**inputs, **script, talker_max_new_tokens=13, speaker="aiden", seed=0))
    codes = torch.cat([event.codes for event in events if event.codes is not None], 1)
    stepwise = [torch.cat(first), *torch.cat(rest).view(12, 15, -1).unbind(1)]

    def loss(head, rows, targets):
        forced.append((head(rows), targets))
        return rows.sum()

    monkeypatch.setattr(teacher, "summed_loss", loss)
    answer = {"role": "assistant", "content": "A short noise.", "codes": codes, "speaker": "aiden"}
    model(**one_batch(processor, [[*prompts["everything"], answer]])[0])
    torch.testing.assert_close([logits for logits, _ in forced], stepwise, rtol=0, atol=1e-4)
    assert [targets.tolist() for _, targets in forced] == [[*codes[0].tolist(), END], *codes[1:].tolist()]


def test_a_frozen_thinker_runs_only_as_far_as_the_talker_listens(model, processor, rows):
    model, called = prepared(model, "talker"), []
    for number, layer in enumerate(model.decoder.layers):
        layer.register_forward_hook(lambda *_, number=number: called.append(number))
    model(**one_batch(processor, rows[:1])[0])
    assert called == []
    model(**one_batch(processor, rows[1:2])[0])
    assert called == [0]


def test_with_no_speech_or_no_weight_the_talker_is_left_alone(model, stock, processor, rows):
    plain = [*map(reference.without_speech, rows)]
    with torch.no_grad():
        text_loss = reference_loss(stock, processor, plain)
    for batch, _ in (one_batch(processor, plain), one_batch(processor, rows, speech_weight=0)):
        (loss := model.train()(**batch).loss).backward()
        torch.testing.assert_close(loss, text_loss)
        assert not any(name.startswith("talker") for name in gradients(model))


@pytest.mark.parametrize(
    ("tuning", "weight", "stream"),
    [("talker", None, False), ("both-lora", None, False), ("both", 1, False), ("talker", None, True)],
)
def test_tuning_the_talker_needs_speech(model, processor, tmp_path, tuning, weight, stream):
    packing, rows = ow.PackingCallback(processor, speech_weight=weight), [chat("Hello?", "Hello.")]
    packs = packing.pack(iter(rows) if stream else rows)
    with pytest.raises(ow.DataError, match="no assistant turn has speech"):
        make_trainer(prepared(model, tuning), packing, packs, tmp_path, max_steps=2).train()


def test_speech_that_nothing_would_learn_from_is_refused(checkpoint, model, processor, rows, tmp_path):
    def train(model, **options):
        packing = ow.PackingCallback(processor, **options)
        make_trainer(model, packing, packing.pack(rows), tmp_path).train()

    with pytest.raises(ow.SetupError, match="no voice 'bob'; this model has aiden"):
        train(model, speaker="bob")
    with pytest.raises(ow.SetupError, match="the talker is frozen"):
        train(get_peft_model(model, ow.lora_config(model)))
    with pytest.raises(ow.SetupError, match="has no talker"):
        train(ow.AutoOmniModel.from_pretrained(checkpoint, enable_audio_output=False))
    with pytest.raises(ow.DataError, match="padded batch cannot carry"):
        processor.encode(rows, add_generation_prompt=False)


def test_spoken_turns_may_be_the_history_of_a_prompt(speaker, processor, rows):
    row = rows[0] | {"messages": [*rows[0]["messages"], {"role": "user", "content": "Again."}]}
    replies = [speaker.generate(**processor.encode([each]), **GREEDY) for each in (row, reference.without_speech(row))]
    torch.testing.assert_close(*replies)

"""What every model must do."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import omniweave as ow
from omniweave.modeling.weights import parts_by_name
from tests.helpers import logits_by_sample, make_trainer, one_batch
from tests.reference import (
    assert_same_tensors,
    gradients,
    load_reference,
    reference_loss,
    reference_outputs,
    wake_adapters,
)


def assert_matches_reference(model, reference, processor, rows, batch, balance=False):
    loss = model.train()(**batch, output_router_logits=balance).loss
    expected = reference_loss(reference.train(), processor, rows, balance)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    assert_same_tensors(gradients(model), gradients(reference))


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_a_pack_equals_one_sample_at_a_time(model, checkpoint, processor, rows, checkpointing, share_prefixes):
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
    rows = [*rows, rows[3], rows[-1]]
    batch, _ = one_batch(processor, rows, share_prefixes=share_prefixes)
    assert (batch["layout"].computed is not None) == share_prefixes
    assert_matches_reference(model, load_reference(checkpoint), processor, rows, batch, balance=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_equals_one_sample_at_a_time(model, checkpoint, processor, rows, side):
    batch = processor.encode(rows, add_generation_prompt=False, padding_side=side)
    assert_matches_reference(model, load_reference(checkpoint), processor, rows, batch, balance=True)


@pytest.mark.parametrize(
    "options", [{}, {"experts": False}, {"towers": True}, {"projectors": True}, {"r": 3, "use_rslora": True}]
)
def test_lora_equals_stock_peft(model, checkpoint, processor, rows, options):
    config = ow.lora_config(model, **options)
    reference = wake_adapters(get_peft_model(load_reference(checkpoint), ow.lora_config(model, **options)))
    model = wake_adapters(get_peft_model(model, config))
    model.activation_checkpointing_enable()
    assert_matches_reference(model, reference, processor, rows, one_batch(processor, rows)[0])
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert all(each.grad is not None and each.grad.any() for each in trainable.values())
    reaches_towers = any("language_model" not in name for name in trainable)
    assert reaches_towers == bool(options.get("towers") or options.get("projectors"))


def test_lora_on_the_head_and_with_dora_takes_pefts_own_path(model, checkpoint, processor, rows):
    options = {
        "experts": False,
        "use_dora": True,
        "target_modules": ["o_proj", "thinker.lm_head", "language_model.lm_head"],
    }
    reference = wake_adapters(get_peft_model(load_reference(checkpoint), ow.lora_config(model, **options)))
    model = wake_adapters(get_peft_model(model, ow.lora_config(model, **options)))
    assert_matches_reference(model, reference, processor, rows, one_batch(processor, rows)[0])


def test_an_sgd_step_through_trainer_equals_one_sample_at_a_time(model, checkpoint, processor, rows, tmp_path):
    reference = load_reference(checkpoint)
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    packing = ow.PackingCallback(processor, max_length=200)
    packs = packing.pack(ow.load_conversations(rows))
    assert len(packs) > 1
    trainer = make_trainer(model, packing, packs, tmp_path, gradient_accumulation_steps=len(packs), learning_rate=100)
    result = trainer.train()

    expected = reference_loss(reference, processor, rows)
    expected.backward()
    assert result.global_step == 1
    assert result.training_loss == pytest.approx(expected.item(), rel=1e-5)
    updates = {name: (before[name] - each.detach()) / 100 for name, each in model.named_parameters()}
    assert_same_tensors(updates, gradients(reference))


def test_changing_one_sample_changes_no_other(model, processor, rows):
    batch, _ = one_batch(processor, rows, share_prefixes=False)
    before = logits_by_sample(model, batch)
    batch["input_ids"][0, batch["layout"].cu_seqlens[2] - 3] = 7
    for index, (old, new) in enumerate(zip(before, logits_by_sample(model, batch), strict=True)):
        assert torch.allclose(old, new, atol=1e-5) == (index != 1)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_and_padded_logits_equal_the_reference(checkpoint, processor, rows, attention):
    model, reference = (
        ow.AutoOmniModel.from_pretrained(checkpoint, attn_implementation=attention),
        load_reference(checkpoint),
    )
    batch, rows = one_batch(processor, rows)
    padded = processor.encode(rows, add_generation_prompt=False, padding_side="right")
    with torch.no_grad():
        with_loss = model(**padded).logits
        padded.pop("labels")
        ordinary = model(**padded).logits
        for index, (row, packed) in enumerate(zip(rows, logits_by_sample(model, batch), strict=True)):
            expected = reference_outputs(reference, processor, row)[0].logits[0]
            for logits in (packed, with_loss[index, : len(expected)], ordinary[index, : len(expected)]):
                torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_positions_do_not_need_an_attention_mask(model, processor, rows):
    inputs = processor.encode(rows[-1:])
    torch.testing.assert_close(model(**inputs).logits, model(**inputs | {"attention_mask": None}).logits)


def test_training_never_forms_full_logits(model, processor, rows):
    batch, _ = one_batch(processor, rows)
    seen = []
    model.get_output_embeddings().register_forward_hook(
        lambda _, inputs, output: seen.append((len(inputs[0]), output.shape))
    )
    assert model.train()(**batch).logits is None
    assert seen == [((batch["labels"] != -100).sum(), ())]


def test_cached_batched_generation_equals_greedy_steps_of_each_prompt(model, checkpoint, processor, rows):
    prompts = [row | {"messages": row["messages"][:-1]} for row in rows]
    inputs = processor.encode(prompts)
    lengths = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape[-1]))
    generated = model.generate_text(**inputs, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert lengths[-3:] == [1, 1, 1]
    assert generated.shape[1] == inputs["input_ids"].shape[1] + 4
    for prompt, tokens in zip(prompts, generated[:, -4:], strict=True):
        alone = processor.encode([prompt])
        alone.update(input_ids=torch.cat([alone["input_ids"], tokens[None, :1]], 1), attention_mask=None)
        if set(tokens[:1].tolist()).isdisjoint(processor.tokenizer.added_tokens_decoder):
            logits = model(**alone).logits[0, -2:]
            logits[:, processor.tokenizer.eos_token_id] = -torch.inf
            assert logits.argmax(-1).tolist() == tokens[:2].tolist()


def test_bfloat16_keeps_rotary_frequencies_and_stays_close(model, processor, rows):
    batch, _ = one_batch(processor, rows)
    expected = model(**batch).loss
    frequencies = {name: each.clone() for name, each in model.named_buffers() if name.endswith("inv_freq")}
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model.train()(**batch).loss
    mixed.backward()
    loss = model.to(torch.bfloat16)(**batch).loss
    loss.backward()
    assert frequencies and all(torch.equal(model.get_buffer(name), each) for name, each in frequencies.items())
    torch.testing.assert_close(torch.stack([loss, mixed]), expected.expand(2), rtol=2e-2, atol=0)
    assert all(each.isfinite().all() for each in gradients(model).values())


@pytest.mark.parametrize("memory", ["1GB", "400KB"])
def test_device_map_auto_with_and_without_offloading(model, checkpoint, processor, rows, tmp_path, memory):
    mapped = ow.AutoOmniModel.from_pretrained(
        checkpoint, device_map="auto", max_memory={"cpu": memory}, offload_folder=tmp_path
    )
    assert any(each.is_meta for each in mapped.parameters()) == (memory == "400KB")
    inputs, (batch, _) = processor.encode(rows), one_batch(processor, rows)
    with torch.no_grad():
        torch.testing.assert_close(mapped(**inputs).logits, model(**inputs).logits)
        torch.testing.assert_close(mapped(**batch).loss, model(**batch).loss)


@pytest.mark.parametrize("fault", ["missing", "mismatched"])
def test_a_missing_or_mismatched_weight_is_an_error(checkpoint, tmp_path, fault):
    folder = shutil.copytree(checkpoint, tmp_path / "broken")
    weights = load_file(folder / "model.safetensors")
    key = next(key for key in weights if re.search(r"layers\.1\.(self_attn|mixer)\.o_proj\.weight", key))
    weights[key] = weights[key][1:].clone()
    if fault == "missing":
        del weights[key]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises((ow.SetupError, RuntimeError), match=r"o_proj|mismatch"):
        ow.AutoOmniModel.from_pretrained(folder)


@pytest.mark.parametrize("with_labels", [False, True])
def test_placeholders_are_counted_against_features(name, model, processor, rows, with_labels):
    inputs = processor.encode(rows[-1:], add_generation_prompt=not with_labels)
    ids = inputs["input_ids"]
    # Nemotron Omni's videos take the image placeholder.
    for kind in set(processor.modalities) - ({"video"} if name == "nemotron_omni" else set()):
        short = ids.clone()
        short[0, (ids[0] == getattr(processor, f"{kind}_token_id")).nonzero()[0]] = 5
        with pytest.raises(ow.DataError, match=f"{kind} placeholder"):
            model(**inputs | {"input_ids": short})
    with pytest.raises(ow.DataError, match="image placeholder"):
        model(**inputs | {"pixel_values": None})


def test_a_save_is_complete_and_reloads_in_a_fresh_process(model, checkpoint, tmp_path):
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    original, saved = (load_file(Path(each, "model.safetensors")) for each in (checkpoint, tmp_path))
    assert saved.keys() == original.keys()
    assert all(torch.equal(saved[key], original[key].bfloat16()) for key in saved)
    views = {key for name, each in model.state_dict().items() for key in model.published_views(name, each)}
    assert parts_by_name(views).keys() == saved.keys()
    assert {"README.md", "chat_template.jinja", "processor_config.json", "tokenizer.json"} <= {
        each.name for each in tmp_path.iterdir()
    }
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [model.published_architecture]
    script = (
        "import sys, torch, omniweave as ow; ow.AutoOmniProcessor.from_pretrained(sys.argv[1]);"
        "model = ow.AutoOmniModel.from_pretrained(sys.argv[1], experts_implementation='eager');"
        "assert model.dtype == torch.bfloat16"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_load_state_dict_takes_the_published_names(model, checkpoint):
    fresh = ow.AutoOmniModel.from_config(ow.AutoOmniConfig.from_pretrained(checkpoint))
    assert all(each.isfinite().all() and each.abs().max() < 100 for each in fresh.parameters())
    fresh.load_state_dict(load_file(Path(checkpoint, "model.safetensors")))
    assert_same_tensors(fresh.state_dict(), model.state_dict(), tolerance=0)


@pytest.mark.parametrize("options", [{}, {"towers": True, "projectors": True}])
def test_adapters_save_reload_merge_and_load_on_the_stock_class(model, checkpoint, processor, rows, tmp_path, options):
    plain = reference_loss(load_reference(checkpoint), processor, rows)
    adapted = wake_adapters(get_peft_model(model, ow.lora_config(model, **options)))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            weight.mul_(1.1 if "modules_to_save" in name else 1)
    adapted.save_pretrained(tmp_path)
    batch, _ = one_batch(processor, rows)
    expected = adapted(**batch).loss
    logits = logits_by_sample(adapted, batch)[0]
    with adapted.disable_adapter():
        assert (logits_by_sample(adapted, batch)[0] - logits).abs().max() > 0.1
        torch.testing.assert_close(adapted(**batch).loss, plain)

    torch.testing.assert_close(ow.AutoOmniModel.from_pretrained(tmp_path)(**batch).loss, expected)
    stock = PeftModel.from_pretrained(load_reference(checkpoint), tmp_path)
    torch.testing.assert_close(reference_loss(stock, processor, rows), expected)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(reference_loss(load_reference(tmp_path / "merged"), processor, rows), expected)


def test_an_adapter_that_does_not_fit_is_an_error(model, tmp_path):
    get_peft_model(model, ow.lora_config(model)).save_pretrained(tmp_path)
    weights = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({key.replace("language_model.", "other."): each for key, each in weights.items()}, path)
    with pytest.raises(ow.SetupError, match="does not fit"):
        ow.AutoOmniModel.from_pretrained(tmp_path)

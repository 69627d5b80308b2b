import json
import shutil

import pytest
import torch
import transformers

import omniweave as ow
from omniweave.conversion.table import table_class
from tests import builders
from tests.conversion.checks import (
    assert_same_tensors,
    edit_tensors,
    load_plainly,
    logits_of,
    tensors_in,
    write_adapter,
)

BLOCK = "vision_model.radio_model.model.blocks.1."
MIXER = "language_model.backbone.layers.4.mixer."


@pytest.fixture
def name():
    return "nemotron_omni"


def test_the_table_covers_the_published_config(shared):
    settings = json.loads((shared / builders.NEMOTRON_PUBLISHED / "config.fp8.json").read_text())
    del settings["quantization_config"]
    table = table_class(settings["model_type"])(settings)
    assert table.shapes[f"{MIXER}in_proj.weight"] == (10304, 2688)
    assert {name for name, entry in table.entries.items() if entry.row.megatron is None} <= table.defaults.keys()
    assert all(entry.row.vllm for entry in table.entries.values())


def test_megatron_has_the_sections_apart_and_the_towers_heads_interleaved(original, tmp_path):
    state, published = load_plainly(ow.convert(original, tmp_path / "out", "megatron")), tensors_in(original)
    fused = "language_model.decoder.layers.4.mixer.in_proj.weight"
    sections = [state[f"{fused}.{each}"] for each in ["z", "x", "B", "C", "dt"]]
    assert [len(each) for each in sections] == [48, 48, 20, 20, 8]
    assert torch.equal(torch.cat(sections), published[f"{MIXER}in_proj.weight"])
    assert state["language_model.decoder.layers.10.mlp.experts.experts.linear_fc1.weight"].shape == (12, 24, 40)
    for kind in ("weight", "bias"):
        by_head = published[f"{BLOCK}attn.qkv.{kind}"].unflatten(0, (3, 4, 20)).transpose(0, 1).flatten(0, 2)
        assert torch.equal(state[f"vision_model.decoder.layers.self_attention.linear_qkv.{kind}"][1], by_head)


@pytest.mark.parametrize(("to", "tp_size"), [("megatron", None), ("vllm", None), ("vllm", 2)])
def test_the_published_set_of_tensors_returns_as_it_was(original, tmp_path, to, tp_size):
    source = shutil.copytree(original, tmp_path / "source")
    edit_tensors(source / "model.safetensors", builders.as_published_nemotron)
    there = ow.convert(source, tmp_path / "there", to, tp_size=tp_size)
    assert_same_tensors(ow.convert(there, tmp_path / "back", "hf"), source)


def test_tuned_layer_scales_keep_their_effect_in_megatron(original, media, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    scales = {f"{BLOCK}layer_scale{number}.lambda1": torch.linspace(0.2, number, 80) for number in (1, 2)}
    edit_tensors(source / "model.safetensors", lambda old: old | scales)
    megatron = ow.convert(source, tmp_path / "megatron", "megatron")
    shutil.rmtree(megatron / "huggingface")
    back = ow.convert(megatron, tmp_path / "back", "hf", base=source)
    inputs = dict(ow.AutoOmniProcessor.from_pretrained(source).encode(builders.mixed_rows("nemotron_omni", media)[1:2]))
    ids = inputs.pop("input_ids")
    tuned, returned, untuned = (logits_of(each, ids, **inputs) for each in (source, back, original))
    torch.testing.assert_close(returned, tuned, atol=1e-4, rtol=0)
    assert (tuned - untuned).abs().max() > 0.1


def test_a_vllm_export_has_the_tuned_sizes_and_still_loads_in_transformers(original, tmp_path):
    export = ow.convert(original, tmp_path / "out", "vllm")
    vision = json.loads((export / "config.json").read_text())["vision_config"]
    assert (vision["args"]["max_num_patches"], vision["video_target_num_patches"]) == (64, 16)
    assert transformers.AutoConfig.from_pretrained(export).audio_config.num_mel_bins == 16
    assert torch.equal(logits_of(export), logits_of(original))


def test_square_experts_are_told_apart_in_an_adapter(tmp_path):
    base = builders.write_checkpoint("nemotron_omni", tmp_path / "base", text={"moe_intermediate_size": 40})
    adapter = write_adapter(base, tmp_path / "adapter")
    merged = ow.convert(adapter, tmp_path / "merged", "hf", merge=True)
    torch.testing.assert_close(logits_of(merged), logits_of(adapter), atol=1e-4, rtol=0)

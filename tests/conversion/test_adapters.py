import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from peft import LoraConfig
from safetensors.torch import load_file

import omniweave as ow
from tests.conversion.checks import (
    assert_same_tensors,
    edit_json,
    edit_tensors,
    load_plainly,
    logits_of,
    tensors_in,
    write_adapter,
)

LAYERS = "thinker.language_model.decoder.layers."
DOWN_ONLY = [f"thinker.model.language_model.layers.{n}.mlp.experts.down_proj" for n in (1, 2)]
VARIANTS = {
    "plain": {},
    "towers": {"towers": True},
    "projectors": {"projectors": True},
    "patterns": {"use_rslora": True, "rank_pattern": {"k_proj": 2, "down_proj": 3}, "alpha_pattern": {"v_proj": 11}},
    "dora": {"use_dora": True, "experts": False},
}


def assert_merged_as_peft_does(folder, adapter, tmp_path):
    ow.AutoOmniModel.from_pretrained(adapter).merge_and_unload().save_pretrained(tmp_path / "by_peft")
    torch.testing.assert_close(tensors_in(folder), tensors_in(tmp_path / "by_peft"), atol=1e-6, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_merge(original, tmp_path, variant):
    adapter = write_adapter(original, tmp_path / "adapter", **VARIANTS[variant])
    assert_merged_as_peft_does(ow.convert(adapter, tmp_path / "merged", "vllm", merge=True), adapter, tmp_path)


def test_merge_of_an_embedding(originals, tmp_path):
    config = LoraConfig(r=3, target_modules=["embed_tokens", "lm_head"])
    adapter = write_adapter(originals["kanana_v"], tmp_path / "adapter", config)
    assert_merged_as_peft_does(ow.convert(adapter, tmp_path / "merged", "hf", merge=True), adapter, tmp_path)


def test_merge_rounds_once_and_keeps_the_tuned_processor(original, adapter, tmp_path):
    bases = {dtype: shutil.copytree(original, tmp_path / str(dtype)) for dtype in (torch.bfloat16, torch.float32)}
    for dtype, base in bases.items():
        edit_tensors(base / "model.safetensors", lambda old, to=dtype: {k: v.bfloat16().to(to) for k, v in old.items()})
    adapter, processor = shutil.copytree(adapter, tmp_path / "adapter"), ow.AutoOmniProcessor.from_pretrained(original)
    processor.image_processor.image_mean = [0.25] * 3
    processor.save_pretrained(adapter)
    half, full = (ow.convert(adapter, f"{base}-merged", "hf", base=base, merge=True) for base in bases.values())
    assert_same_tensors(half, {name: each.bfloat16() for name, each in tensors_in(full).items()})
    assert ow.AutoOmniProcessor.from_pretrained(half).image_processor.image_mean[0] == 0.25


def test_adapter_returns_exactly(name, adapter, tmp_path):
    for to in ("megatron", "vllm")[: 1 if name == "kanana_v" else 2]:
        back = ow.convert(ow.convert(adapter, tmp_path / to, to), tmp_path / f"{to}-back", "hf")
        assert_same_tensors(back, adapter)
        assert torch.equal(logits_of(back), logits_of(adapter))


@pytest.mark.parametrize("to", ["megatron", "vllm"])
@pytest.mark.parametrize("options", [VARIANTS["patterns"], {"target_parameters": DOWN_ONLY}], ids=["patterns", "some"])
def test_uneven_adapter_keeps_its_effect(qwen, tmp_path, options, to):
    adapter = write_adapter(qwen, tmp_path / "adapter", **options)
    back = ow.convert(ow.convert(adapter, tmp_path / "there", to), tmp_path / "back", "hf")
    assert_merged_as_peft_does(ow.convert(back, tmp_path / "merged", "hf", merge=True), adapter, tmp_path)
    torch.testing.assert_close(logits_of(back), logits_of(adapter), atol=1e-4, rtol=0)


def test_megatron_adapter_has_canonical_keys(adapters, tmp_path):
    folder = ow.convert(adapters["qwen3_omni"], tmp_path / "out", "megatron")
    state, peft = load_plainly(folder), load_file(adapters["qwen3_omni"] / "adapter_model.safetensors")
    layer = "base_model.model.thinker.model.language_model.layers.2."
    key = LAYERS + "self_attention.linear_qkv.adapter.adapter_k.linear_out.weight"
    assert torch.equal(state[key][2], peft[layer + "self_attn.k_proj.lora_B.weight"])
    key = LAYERS + "mlp.experts.experts.linear_fc1.adapter.linear_out.weight"
    assert torch.equal(state[key][2, 10], peft[layer + "mlp.experts.base_layer.lora_B.weight"].view(40, 5, 12)[..., 10])
    settings = yaml.safe_load((folder / "iter_0000001/run_config.yaml").read_text())["peft"]
    assert (len(state), settings["dim"], settings["alpha"]) == (12, 5, 7)


@pytest.mark.parametrize("expert_axis", [(12,), ()], ids=["per expert", "shared"])
def test_fused_megatron_adapter_is_the_same_update_in_peft(qwen, tmp_path, expert_axis):
    """The reference adds B @ A to the fused weights, in Megatron's own layout."""
    weights, factors, expected = load_plainly(ow.convert(qwen, tmp_path / "base", "megatron")), {}, {}
    torch.manual_seed(0)
    for module in ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.experts.experts.linear_fc1"):
        weight = weights[f"{LAYERS}{module}.weight"]
        leading = (4, *expert_axis) if "experts" in module else (4,)
        a, b = 0.1 * torch.randn(*leading, 3, weight.shape[-1]), 0.1 * torch.randn(*leading, weight.shape[-2], 3)
        factors |= {f"{LAYERS}{module}.adapter.linear_in.weight": a, f"{LAYERS}{module}.adapter.linear_out.weight": b}
        expected[f"{LAYERS}{module}.weight"] = weight + 2 * (b @ a).view(
            4, *[-1][: weight.ndim - 3], *weight.shape[-2:]
        )
    dcp.save(factors, checkpoint_id=tmp_path / "adapter", no_dist=True)
    with pytest.raises(ow.SetupError, match="--lora_alpha"):
        ow.convert(tmp_path / "adapter", tmp_path / "peft", "hf", base=qwen)
    peft = ow.convert(tmp_path / "adapter", tmp_path / "peft", "hf", base=qwen, lora_alpha=6)
    assert json.loads((peft / "adapter_config.json").read_text())["r"] == 3
    ow.AutoOmniModel.from_pretrained(peft).merge_and_unload().save_pretrained(tmp_path / "by_peft")
    merged = load_plainly(ow.convert(tmp_path / "by_peft", tmp_path / "merged", "megatron"))
    torch.testing.assert_close(merged, weights | expected, atol=1e-6, rtol=0)

    dcp.save(weights | factors, checkpoint_id=tmp_path / "both", no_dist=True)
    with pytest.raises(ow.SetupError, match="--merge"):
        ow.convert(tmp_path / "both", tmp_path / "whole", "hf", base=qwen, lora_alpha=6)
    whole = ow.convert(tmp_path / "both", tmp_path / "whole", "hf", base=qwen, lora_alpha=6, merge=True)
    torch.testing.assert_close(tensors_in(whole), tensors_in(tmp_path / "by_peft"), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("model", "variant", "to"),
    [
        ("kanana_v", "plain", "vllm"),
        ("qwen3_omni", "towers", "megatron"),
        ("qwen3_omni", "projectors", "vllm"),
        ("nemotron_omni", "towers", "vllm"),
        ("nemotron_omni", "towers", "megatron"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(originals, tmp_path, model, variant, to):
    adapter = write_adapter(originals[model], tmp_path / "adapter", **VARIANTS[variant])
    with pytest.raises(ow.SetupError, match="--merge"):
        ow.convert(adapter, tmp_path / "out", to)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"r": 4}, "rank 5"), ({"init_lora_weights": "pissa"}, "pissa"), ({"peft_type": "IA3"}, "not of a LoRA")],
)
def test_bad_adapter_config(adapter, tmp_path, change, message):
    edit_json(shutil.copytree(adapter, tmp_path / "adapter") / "adapter_config.json", **change)
    with pytest.raises(ow.SetupError, match=message):
        ow.convert(tmp_path / "adapter", tmp_path / "out", "hf", merge=True)


def test_adapter_of_another_model(originals, adapters, tmp_path):
    with pytest.raises(ow.SetupError, match="fit nothing"):
        ow.convert(adapters["kanana_v"], tmp_path / "out", "hf", base=originals["qwen3_omni"], merge=True)


def test_adapter_beside_weights_is_not_dropped(qwen, adapters, tmp_path):
    both = shutil.copytree(adapters["qwen3_omni"], shutil.copytree(qwen, tmp_path / "both"), dirs_exist_ok=True)
    with pytest.raises(ow.SetupError, match="both a model and an adapter"):
        ow.convert(both, tmp_path / "out", "vllm")
    (both / "model.safetensors").unlink()
    assert_same_tensors(ow.convert(both, tmp_path / "out", "hf"), adapters["qwen3_omni"])


def test_base_that_has_moved(qwen, adapters, tmp_path):
    adapter = shutil.copytree(adapters["qwen3_omni"], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(ow.SetupError, match="pass --base"):
        ow.convert(adapter, tmp_path / "out", "hf")
    assert torch.equal(
        logits_of(ow.convert(adapter, tmp_path / "out", "hf", base=qwen)), logits_of(adapters["qwen3_omni"])
    )


def test_canonical_gate_needs_the_size_that_saved_it(originals, tmp_path):
    stem = "language_model.decoder.layers.mlp.linear_fc1.adapter.adapter_gate."
    factors = {stem + "linear_in.weight": torch.ones(12, 2, 40), stem + "linear_out.weight": torch.ones(12, 56, 2)}
    dcp.save(factors, checkpoint_id=tmp_path / "adapter", no_dist=True)
    with pytest.raises(ow.SetupError, match="tensor_model_parallel_size"):
        ow.convert(tmp_path / "adapter", tmp_path / "out", "hf", base=originals["kanana_v"], lora_alpha=2)

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import omniweave as ow
from omniweave.cli.main import main
from omniweave.conversion import dcp, lazy, safetensors_files
from omniweave.conversion.table import table_class
from tests import builders
from tests.conversion.checks import assert_same_tensors, edit_tensors, load_plainly, logits_of, tensors_in
from tests.helpers import ROOT

TARGETS = [("megatron", None), ("vllm", None), ("vllm", 1), ("vllm", 2), ("vllm", 4), ("hf", None)]


@pytest.mark.parametrize(("to", "tp_size"), TARGETS)
def test_round_trip_is_exact(original, tmp_path, to, tp_size):
    there = ow.convert(original, tmp_path / "there", to, tp_size=tp_size)
    back = ow.convert(there, tmp_path / "back", "hf")
    assert_same_tensors(back, original)
    assert torch.equal(logits_of(back), logits_of(original))
    assert {path.name for path in back.iterdir() if path.suffix != ".py"} == {path.name for path in original.iterdir()}
    for path in original.iterdir() if to != "vllm" else ():
        assert path.suffix == ".safetensors" or path.read_bytes() == (back / path.name).read_bytes()
    chat = [{"messages": [{"role": "user", "content": "What is a list?"}]}]
    first, second = (ow.AutoOmniProcessor.from_pretrained(each).encode(chat) for each in (original, back))
    assert torch.equal(first["input_ids"], second["input_ids"])


def test_mixed_dtypes_survive_every_layout_in_small_slabs_and_many_files(original, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_SLAB_BYTES", 5000)
    monkeypatch.setattr(dcp, "_FILE_BYTES", 200_000)
    monkeypatch.setattr(safetensors_files, "_FILE_BYTES", 200_000)
    source = shutil.copytree(original, tmp_path / "source")
    edit_tensors(
        source / "model.safetensors", lambda old: {k: v if v.ndim <= 1 else v.bfloat16() for k, v in old.items()}
    )
    megatron = ow.convert(source, tmp_path / "megatron", "megatron")
    ranks = ow.convert(megatron, tmp_path / "ranks", "vllm", tp_size=2)
    back = ow.convert(ranks, tmp_path / "back", "hf")
    assert (ranks / "model-rank-1-part-1.safetensors").exists()
    assert_same_tensors(back, source)
    assert torch.equal(logits_of(back), logits_of(source))


@pytest.mark.parametrize(("to", "tp_size"), TARGETS[:3])
def test_tied_head(tmp_path, to, tp_size):
    tied = builders.write_checkpoint("kanana_v", tmp_path / "tied", text={"tie_word_embeddings": True})
    back = ow.convert(ow.convert(tied, tmp_path / "there", to, tp_size=tp_size), tmp_path / "back", "hf")
    assert "language_model.lm_head.weight" not in tensors_in(tied)
    assert_same_tensors(back, tied)
    assert torch.equal(logits_of(back), logits_of(tied))


def test_other_norm_names_in_whole_stacks(original, tmp_path):
    state = load_plainly(ow.convert(original, tmp_path / "ours", "megatron"))
    for fused, own in (("mlp.linear_fc1", "pre_mlp_layernorm"), ("self_attention.linear_qkv", "input_layernorm")):
        state = {key.replace(f"{fused}.layer_norm_weight", f"{own}.weight"): each for key, each in state.items()}
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path / "theirs", no_dist=True)
    assert_same_tensors(ow.convert(tmp_path / "theirs", tmp_path / "back", "hf", base=original), original)


def test_published_layouts(shared, qwen_standin, tmp_path):
    for number, source in enumerate((qwen_standin, shared / "standins/kanana_v/checkpoint")):
        megatron = ow.convert(source, tmp_path / f"megatron{number}", "megatron")
        assert_same_tensors(ow.convert(megatron, tmp_path / f"vllm{number}", "vllm"), source)


@pytest.mark.parametrize("folder", ["Qwen3-Omni-30B-A3B-Instruct", "kanana-1.5-v-3b-instruct"])
def test_tables_cover_the_published_tensors(shared, folder):
    folder = shared / "published" / folder
    settings = json.loads((folder / "config.json").read_text())
    table = table_class(settings["model_type"])(settings)
    if (folder / "tensor_shapes.json").exists():
        names = json.loads((folder / "tensor_shapes.json").read_text())
        assert {name: list(shape) for name, shape in table.shapes.items()} == names
    else:
        names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert table.entries.keys() == names.keys()
    beside = {name for name, entry in table.entries.items() if None in (entry.row.megatron, entry.row.vllm)}
    assert beside == {name for name in names if name.startswith(("talker.", "code2wav."))}


def test_names_in_memory_become_published_ones(qwen, tmp_path):
    ow.AutoOmniModel.from_pretrained(qwen).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tensors_in(tmp_path / "fused"))
    assert_same_tensors(ow.convert(tmp_path / "fused", tmp_path / "out", "vllm"), qwen)


@pytest.mark.parametrize("saved", ["thinker", "thinker in memory", "without talker"])
def test_thinker_goes_back_into_a_full_checkpoint(qwen, tmp_path, saved):
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(qwen)
    model.thinker.lm_head.weight.data *= 2
    if saved == "without talker":
        model.disable_talker()
        model.config.enable_audio_output = False
        model.save_pretrained(tmp_path / "part")
    else:
        model.thinker.save_pretrained(tmp_path / "part", save_original_format=saved == "thinker")
        with pytest.raises(ow.SetupError, match="--base"):
            ow.convert(tmp_path / "part", tmp_path / "full", "vllm")
    full = ow.convert(tmp_path / "part", tmp_path / "full", "vllm", base=qwen)
    expected = tensors_in(qwen)
    assert_same_tensors(full, expected | {"thinker.lm_head.weight": 2 * expected["thinker.lm_head.weight"]})
    assert ow.AutoOmniModel.from_pretrained(full).has_talker
    assert ow.AutoOmniProcessor.from_pretrained(full).chat_template


def test_command_line(qwen, tmp_path, capsys):
    main(["convert", str(qwen), str(tmp_path / "out"), "--to", "megatron"])
    output = capsys.readouterr()
    assert str(tmp_path / "out") in output.out
    assert "100%" in output.err
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["convert", str(qwen), str(tmp_path / "out"), "--to", "hf"])
    main(["convert", str(qwen), str(tmp_path / "out"), "--to", "hf", "--overwrite"])
    assert_same_tensors(tmp_path / "out", qwen)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_memory_does_not_follow_the_model(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/conversion.py", "--gb", "0.8", "--folder", tmp_path, "--json"]
    results = json.loads(subprocess.run(command, check=True, capture_output=True, timeout=300).stdout)
    assert len(results["directions"]) >= 4
    assert all(0 < each["peak_gb"] < results["gb"] / 3 for each in results["directions"].values()), results


def test_vllm_plugin_is_registered_and_light(tmp_path):
    script = "import sys, importlib.metadata as m; m.entry_points(group='vllm.general_plugins')['omniweave'].load(); "
    script += "assert 'omniweave' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=100)

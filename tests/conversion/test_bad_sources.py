import os
import pickle
import resource
import shutil

import pytest
import torch

import omniweave as ow
from omniweave.conversion import dcp, safetensors_files
from tests.conversion.checks import assert_same_tensors, edit_json, edit_tensors

NAME = "thinker.model.layers.1.mlp.experts.10.up_proj.weight"


def assert_refused(source, tmp_path, message, to="hf", **options):
    before = set(tmp_path.iterdir())
    with pytest.raises(ow.SetupError, match=message):
        ow.convert(source, tmp_path / "out", to, **options)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda old: {key: each for key, each in old.items() if key != NAME}, f"lacks {NAME}"),
        (lambda old: old | {"thinker.extra.weight": torch.ones(2)}, "no place for thinker.extra.weight"),
        (lambda old: old | {NAME: old[NAME].T.contiguous()}, rf"{NAME} has shape \(48, 20\)"),
        (lambda old: old | {NAME: old[NAME].to(torch.float8_e4m3fn)}, f"{NAME} in .* is quantised"),
        (lambda old: old | {NAME: old[NAME].half()}, f"{NAME} is torch.float16"),
    ],
)
def test_bad_tensor_is_named_and_not_taken_from_the_base(qwen, tmp_path, edit, message):
    source = shutil.copytree(qwen, tmp_path / "source")
    edit_tensors(source / "model.safetensors", edit)
    assert_refused(source, tmp_path, message, "megatron", base=qwen)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"im_end_token_id": "x"}, "im_end_token_id"),
    ],
)
def test_bad_config(qwen, tmp_path, change, message):
    edit_json(shutil.copytree(qwen, tmp_path / "source") / "config.json", **change)
    assert_refused(tmp_path / "source", tmp_path, message)


@pytest.mark.parametrize(
    ("to", "tp_size", "pattern"),
    [("hf", None, "model-00002-*"), ("megatron", None, "*/__1_0.distcp"), ("vllm", 2, "model-rank-1-part-1.*")],
)
def test_shard_cut_short_or_missing(qwen, tmp_path, monkeypatch, to, tp_size, pattern):
    monkeypatch.setattr(dcp, "_FILE_BYTES", 500_000)
    monkeypatch.setattr(safetensors_files, "_FILE_BYTES", 500_000)
    source = ow.convert(qwen, tmp_path / "source", to, tp_size=tp_size)
    (shard,) = source.glob(pattern)
    os.truncate(shard, shard.stat().st_size - 100)
    assert_refused(source, tmp_path, f"{shard.name} is cut short")
    shard.unlink()
    assert_refused(source, tmp_path, "shards of rank 1 .* lack" if tp_size else f"{shard.name} is missing")


@pytest.mark.parametrize("rank", [0, 1])
def test_missing_rank(original, tmp_path, rank):
    source = ow.convert(original, tmp_path / "source", "vllm", tp_size=2)
    (source / f"model-rank-{rank}-part-0.safetensors").unlink()
    assert_refused(source, tmp_path, f"rank.{rank}.* missing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "onnx"}, "onnx"),
        ({"to": "megatron", "tp_size": 2}, "--tp_size"),
        ({"to": "vllm", "tp_size": 3}, "cannot divide"),
        ({"merge": True}, "holds none"),
        ({"lora_alpha": 8}, "--lora_alpha"),
        ({"base": "./nowhere"}, "nowhere is no folder"),
    ],
)
def test_bad_options(qwen, tmp_path, options, message):
    assert_refused(qwen, tmp_path, message, **options)


def test_base_of_another_model(originals, tmp_path):
    assert_refused(originals["qwen3_omni"], tmp_path, "the base is a kanana", base=originals["kanana_v"])


def test_overwrite_spares_the_source_and_other_folders(qwen, tmp_path):
    source = shutil.copytree(qwen, tmp_path / "out")
    assert_refused(source, tmp_path, "which the conversion reads", overwrite=True)
    (source / "config.json").unlink()
    assert_refused(qwen, tmp_path, "not a checkpoint", overwrite=True)
    assert_same_tensors(source, qwen)


@pytest.mark.parametrize("to", ["vllm", "megatron"])
def test_failed_write_leaves_what_was_there(originals, tmp_path, to):
    old, limits = shutil.copytree(originals["kanana_v"], tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            ow.convert(originals["qwen3_omni"], old, to, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [old]
    assert_same_tensors(old, originals["kanana_v"])


@pytest.mark.parametrize("to", ["vllm", "megatron"])
def test_nothing_looks_complete_while_weights_are_written(qwen, tmp_path, monkeypatch, to):
    """What a kill would leave."""
    seen, mapping = set(), torch.frombuffer

    def look(*args, **kwargs):
        seen.update(path.name for path in tmp_path.rglob("*"))
        return mapping(*args, **kwargs)

    monkeypatch.setattr(torch, "frombuffer", look)
    ow.convert(qwen, tmp_path / "out", to)
    assert "model.safetensors" in seen
    assert not seen & {"out", "config.json", ".metadata", "latest_checkpointed_iteration.txt"}


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_run_no_code(qwen, tmp_path):
    iteration = ow.convert(qwen, tmp_path / "source", "megatron") / "iter_0000001"
    payload, metadata = MakesFolder(tmp_path / "ran"), pickle.loads((iteration / ".metadata").read_bytes())
    torch.save(payload, iteration / "common.pt")
    metadata.planner_data = payload
    (iteration / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same_tensors(ow.convert(iteration, tmp_path / "back", "hf"), qwen)

    place = next(each for index, each in metadata.storage_data.items() if index.offset is not None)
    place.relative_path, place.offset, place.length = "common.pt", 0, (iteration / "common.pt").stat().st_size
    (iteration / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(iteration, tmp_path, "common.pt is damaged")
    (iteration / ".metadata").write_bytes(pickle.dumps(payload))
    assert_refused(iteration, tmp_path, "not the metadata")
    assert not (tmp_path / "ran").exists()

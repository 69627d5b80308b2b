import json
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import omniweave as ow
from omniweave.cli.main import main
from tests.builders import chat, write_jsonl
from tests.helpers import torchrun


def run(*arguments):
    main([str(each) for each in arguments])


def losses(folder, key="loss"):
    return [log[key] for log in json.loads((folder / "trainer_state.json").read_text())["log_history"] if key in log]


@pytest.fixture
def data(rows, tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", rows)


def test_help_imports_nothing_heavy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "omniweave", "train", "--help"], capture_output=True, text=True
    )
    assert "--lora_rank" in process.stdout
    assert "torch" not in process.stderr


def test_inspect_counts_what_training_sees(checkpoint, processor, rows, data, tmp_path, capsys):
    run(
        "inspect", "--model", checkpoint, "--data", data, "--max_length", 200, "--json", "--plot", tmp_path / "plot.png"
    )
    report, batch = json.loads(capsys.readouterr().out), processor.encode(rows, add_generation_prompt=False)
    assert (report["samples"], report["tokens"]) == (len(rows), batch["attention_mask"].sum())
    assert report["label_tokens"] == (batch["labels"] != -100).sum()
    assert report["packs"] == len(ow.PackingCallback(processor, 200, seed=42).pack(rows))
    assert Image.open(tmp_path / "plot.png").format == "PNG"
    run("inspect", "--model", checkpoint, "--data", data, "--show", 2)
    assert f"[[Noise.{processor.end_token}]]" in capsys.readouterr().out


def test_train_with_lora_from_yaml_then_generate(checkpoint, data, media, tmp_path, capsys):
    out, config = tmp_path / "out", tmp_path / "run.yaml"
    config.write_text(
        f"model: {checkpoint}\ndata: {data}\nlearning_rate: 1e-2\nlora_rank: 4\nnum_train_epochs: 1\nlogging_steps: 1\n"
        "save_strategy: no\n"
    )
    run("train", config, "--output_dir", out, "--num_train_epochs", 4, "--eval_data", data)
    assert len(losses(out)) == 4
    assert losses(out)[-1] < losses(out)[0]
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 4

    processor, image = ow.AutoOmniProcessor.from_pretrained(out), str(media / "wide.png")
    inputs = processor.encode([chat("<image>Well?", images=[image])])
    tokens = ow.AutoOmniModel.from_pretrained(out).generate_text(**inputs, max_new_tokens=5)[
        0, inputs["input_ids"].shape[1] :
    ]
    capsys.readouterr()
    for source in (["--model", checkpoint, "--adapter", out], ["--model", out]):
        run("generate", *source, "--prompt", "Well?", "--image", image, "--max_new_tokens", 5)
        assert capsys.readouterr().out == processor.decode(tokens, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize("towers", [False, True])
def test_full_tuning_freezes_the_towers_unless_told(checkpoint, data, tmp_path, towers):
    flags = ["--model", checkpoint, "--data", data, "--output_dir", tmp_path / "out", "--max_steps", 1]
    run("train", *flags, "--lora_rank", 0, "--train_towers", towers)
    before, after = load_file(f"{checkpoint}/model.safetensors"), load_file(tmp_path / "out/model.safetensors")
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert any("lm_head" in key for key in changed)
    assert any(re.search("visual|vision_model|audio_tower|abstractor", key) for key in changed) == towers
    assert not any(key.startswith(("talker", "code2wav")) for key in changed)

    with pytest.raises(SystemExit, match="holds an earlier run"):
        run("train", *flags)
    run("train", *flags, "--overwrite_output_dir")
    assert not (tmp_path / "out/model.safetensors").exists()


def test_bad_rows_stop_train_before_the_weights_load(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(ow.AutoOmniModel, "from_pretrained", lambda *_, **__: pytest.fail("the weights were loaded"))
    data = write_jsonl(
        tmp_path / "bad.jsonl", [chat("Q", "A"), {"messages": 3}, chat("<image>", "A", images=["no.png"])]
    )
    for command in (["train", "--output_dir", tmp_path / "out"], ["inspect"]):
        with pytest.raises(SystemExit, match=r"(?s)2 bad row.*bad.jsonl, line 2.*bad.jsonl, line 3.*no such file"):
            run(*command, "--model", checkpoint, "--data", data)


@pytest.mark.parametrize("name", ["qwen3_omni"])
def test_train_on_two_ranks_sharded_and_split(checkpoint, data, tmp_path):
    flags = ["train", "--model", checkpoint, "--data", data, "--max_steps", 3, "--logging_steps", 2, "--use_cpu"]
    run(*flags, "--output_dir", tmp_path / "one", "--lora_rank", 0)
    split = ["--output_dir", tmp_path / "two", "--lora_rank", 0, "--cp_size", 2, "--fsdp_size", 2, "--ep_size", 2]
    process = torchrun(2, "-m", "omniweave", *flags, *split)
    assert process.returncode == 0, process.stderr[-4000:]
    assert losses(tmp_path / "two")[:2] == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    assert losses(tmp_path / "two", "train_loss") == pytest.approx(losses(tmp_path / "one", "train_loss"), rel=1e-5)
    assert ow.AutoOmniModel.from_pretrained(tmp_path / "two").has_talker


@pytest.mark.parametrize("dataset", ["mllm_demo", "mllm_audio_demo", "mllm_video_demo", "mllm_video_audio_demo"])
def test_llama_factory_datasets_train_as_they_are(shared, qwen_standin, tmp_path, dataset):
    data = shared / f"samples/llama_factory/{dataset}.json"
    flags = ["--num_train_epochs", 3, "--learning_rate", 1e-2, "--logging_steps", 1]
    run("train", "--model", qwen_standin, "--data", data, "--output_dir", tmp_path, *flags)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]


def test_the_demo_learns(capsys):
    run("demo")
    before, after = re.findall(r"accuracy (?:before|after): +(\d+)%", capsys.readouterr().out)[-2:]
    assert int(before) < 40 < 90 <= int(after)

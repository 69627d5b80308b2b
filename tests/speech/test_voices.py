import json
import wave

import numpy as np
import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file

import omniweave as ow
from omniweave.processing.qwen3_omni.codec import MimiEncoder
from tests.builders import chat, write_jsonl
from tests.cli.test_commands import losses, run
from tests.speech.builders import GREEDY, gather, load_stock, random_codes, stock_reply


def codes_of(model, inputs, speaker):
    return gather(list(model.stream(**inputs, **GREEDY, speaker=speaker)))[1].tolist()


def test_a_new_voice_starts_as_its_model_and_leaves_the_others(model, speaker, hello):
    model.add_voice("Mia", like="aiden")
    assert (model.voices, speaker.voices) == (["aiden", "chelsie", "ethan", "mia"], ["aiden", "chelsie", "ethan"])
    assert codes_of(model, hello, "mia") == codes_of(speaker, hello, "aiden") != codes_of(model, hello, "ethan")
    with pytest.raises(ow.SetupError, match="needs a name other than"):
        model.add_voice("mia")
    with pytest.raises(ow.SetupError, match="needs talker=True"):
        ow.lora_config(model)
    with pytest.raises(ow.SetupError, match="before the adapter"):
        get_peft_model(model, ow.lora_config(model, talker=True)).add_voice("leo")


def train(checkpoint, rows, folder, *flags):
    data = write_jsonl(folder / "rows.jsonl", rows)
    flags = "--max_steps", 3, "--learning_rate", 1e-2, "--logging_steps", 1, "--save_strategy", "no", *flags
    run("train", "--model", checkpoint, "--data", data, "--output_dir", folder / "out", *flags)
    return folder / "out"


def test_a_voice_tuned_fully_is_saved_and_exported(checkpoint, rows, hello, tmp_path):
    out = train(checkpoint, rows, tmp_path, "--lora_rank", 0, "--tune", "talker", "--new_voice", "Mia")
    assert losses(out)[-1] < losses(out)[0]
    before, after = load_file(f"{checkpoint}/model.safetensors"), load_file(out / "model.safetensors")
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"talker"}
    old, new = (each["talker.model.codec_embedding.weight"] for each in (before, after))
    assert torch.equal(new[2302], old[2302]) and 0 < (new[2304] - old[2302]).abs().max() < 0.1

    expected = codes_of(ow.AutoOmniModel.from_pretrained(out), hello, "mia")
    run("convert", out, tmp_path / "megatron", "--to", "megatron")
    run("convert", tmp_path / "megatron", tmp_path / "served", "--to", "vllm")
    assert stock_reply(load_stock(tmp_path / "served"), hello, speaker="mia")[1].tolist() == expected


def test_a_voice_tuned_with_lora_is_saved_and_exported(checkpoint, rows, hello, tmp_path):
    out = train(checkpoint, rows, tmp_path, "--lora_rank", 2, "--new_voice", "mia", "--voice_like", "aiden")
    weights = load_file(out / "adapter_model.safetensors")
    tuned = {name.split(".")[2] for name, each in weights.items() if "lora_B" in name and each.any()}
    assert tuned == {"thinker", "talker"}
    model = ow.AutoOmniModel.from_pretrained(out)
    expected = codes_of(model, hello, "mia")
    assert expected != codes_of(ow.AutoOmniModel.from_pretrained(checkpoint), hello, "aiden")

    model.save_pretrained(tmp_path / "again")
    assert codes_of(ow.AutoOmniModel.from_pretrained(tmp_path / "again"), hello, "mia") == expected
    with pytest.warns(UserWarning, match="speaker_id"):
        stock = PeftModel.from_pretrained(load_stock(checkpoint), out).merge_and_unload()
    stock.config.talker_config.speaker_id |= {"mia": 2304}
    assert stock_reply(stock, hello, speaker="mia")[1].tolist() == expected
    run("convert", out, tmp_path / "merged", "--to", "hf", "--merge")
    assert stock_reply(load_stock(tmp_path / "merged"), hello, speaker="mia")[1].tolist() == expected


def test_train_refuses_to_tune_a_talker_without_speech_and_can_leave_speech_out(checkpoint, rows, tmp_path):
    with pytest.raises(SystemExit, match="no assistant turn has speech"):
        train(checkpoint, [chat("Hello?", "Hello.")], tmp_path, "--tune", "both", "--lora_rank", 0)
    out = train(checkpoint, rows[:1], tmp_path, "--tune", "thinker", "--max_steps", 1)
    assert not any("talker" in name for name in load_file(out / "adapter_model.safetensors"))


def test_inspect_counts_speech(checkpoint, rows, tmp_path, capsys):
    run("inspect", "--model", checkpoint, "--data", write_jsonl(tmp_path / "rows.jsonl", rows), "--json")
    assert json.loads(capsys.readouterr().out)["speech_labels"] == 10 + 5 + 2 + 8 + 6


def test_generate_writes_the_spoken_reply(checkpoint, speaker, processor, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(ow.modeling.qwen3_omni.speech.frames._PUBLISHED_SETTINGS, "max_new_tokens", 8)
    flags = "--model", checkpoint, "--prompt", "Hello?", "--max_new_tokens", 4, "--seed", 3, "--speak"
    run("generate", *flags, tmp_path / "reply.wav", "--speaker", "aiden")
    torch.manual_seed(3)
    ids, sound = speaker.generate(**processor.encode([chat("Hello?")]), max_new_tokens=4, speaker="aiden")
    assert capsys.readouterr().out == processor.decode(ids[0, -4:], skip_special_tokens=True) + "\n"
    with wave.open(str(tmp_path / "reply.wav")) as file:
        assert (file.getframerate(), file.getnchannels()) == (24_000, 1)
        np.testing.assert_allclose(np.frombuffer(file.readframes(10**6), np.int16) / 32767, sound[0, 0], atol=1e-4)
    with pytest.raises(SystemExit, match="this model has aiden, chelsie, ethan"):
        run("generate", *flags, tmp_path / "never.wav", "--speaker", "bob")
    assert not (tmp_path / "never.wav").exists()


def test_check_codec_fails_a_code2wav_that_does_not_fit(checkpoint, media, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(MimiEncoder, "__call__", lambda _, samples: random_codes(len(samples) // 1920))
    with pytest.raises(SystemExit, match="does not decode"):
        run("check-codec", "--model", checkpoint, "--audio", media / "long.wav", "--output_dir", tmp_path)
    assert "with shuffled codes" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"decoded.wav", "control.wav"}


def test_a_run_with_a_new_voice_resumes_exactly(checkpoint, rows, tmp_path):
    flags = "--lora_rank", 2, "--tune", "talker", "--new_voice", "mia", "--save_strategy", "steps", "--save_steps", 2
    unbroken = load_file(train(checkpoint, rows, tmp_path, *flags) / "adapter_model.safetensors")
    out = train(checkpoint, rows, tmp_path, *flags, "--resume_from_checkpoint", tmp_path / "out/checkpoint-2")
    torch.testing.assert_close(load_file(out / "adapter_model.safetensors"), unbroken, rtol=0, atol=0)

"""Uploads with the real client, to a stand-in server on loopback."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file
from transformers.utils import hub

import omniweave as ow
from tests.builders import write_jsonl
from tests.helpers import run_example
from tests.training.hub_server import hub_server

PROCESSOR_FILES = {"README.md", "chat_template.jinja", "processor_config.json", "tokenizer.json", "Notice"}


@pytest.fixture
def source(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "source")
    (folder / "Notice").write_text("The base model's notice.")
    return folder


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    with hub_server(tmp_path / "hub") as url:
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(hub.hf_api(), "endpoint", url)
        yield tmp_path / "hub"


def test_a_model_uploads_a_complete_folder(source, repositories, tmp_path):
    model = ow.AutoOmniModel.from_pretrained(source)
    model.push_to_hub("me/pushed", tags=["tuned"])
    model.save_pretrained(tmp_path / "local", push_to_hub=True, repo_id="me/saved")
    for folder in (repositories / "me/pushed", repositories / "me/saved"):
        assert PROCESSOR_FILES | {"config.json", "generation_config.json"} <= {each.name for each in folder.iterdir()}
        assert ModelCard.load(folder / "README.md").data.pipeline_tag == model.pipeline_tag
        assert type(ow.AutoOmniProcessor.from_pretrained(folder)) is model.processor_class
        torch.testing.assert_close(ow.AutoOmniModel.from_pretrained(folder).state_dict(), model.state_dict())


def test_trainer_uploads_an_adapter_that_generates(source, repositories, rows, media, tmp_path, capsys):
    run_example("train_lora", source, write_jsonl(tmp_path / "data.jsonl", rows), tmp_path / "out", "me/adapter")
    folder = repositories / "me/adapter"
    assert PROCESSOR_FILES | {"adapter_config.json"} <= {each.name for each in folder.iterdir()}
    assert not list(folder.glob("checkpoint-*"))
    assert all(each.any() for each in load_file(folder / "adapter_model.safetensors").values())
    capsys.readouterr()
    run_example("generate", folder, media / "wide.png", "What is it?")
    assert capsys.readouterr().out.strip()


def test_the_accelerate_example_trains(checkpoint, rows, tmp_path):
    run_example("accelerate_loop", checkpoint, write_jsonl(tmp_path / "data.jsonl", rows), tmp_path / "out")
    before, after = (ow.AutoOmniModel.from_pretrained(each) for each in (checkpoint, tmp_path / "out"))
    assert not torch.equal(before.get_output_embeddings().weight, after.get_output_embeddings().weight)

"""Several real processes against one process that takes one sample at a time."""

import functools
import json

import numpy as np
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from peft import get_peft_model
from PIL import Image
from safetensors.torch import load_file

import omniweave as ow
from tests import builders
from tests.helpers import ROOT, torchrun
from tests.reference import (
    assert_same_direction,
    assert_same_tensors,
    gradients,
    load_reference,
    reference_loss,
    wake_adapters,
)
from tests.training.hub_server import hub_server

CHECKPOINTING = {"activation_checkpointing": True}
STEPS = {
    "dp2": (2, {"settings": CHECKPOINTING}),
    "dp2-lora": (2, {"lora": {"towers": True}, "settings": {"per_device_train_batch_size": 2}}),
    "cp2": (2, {"cp": 2}),
    "cp2-lora-cache": (2, {"cp": 2, "lora": {}, "packing": {"tower_cache": True}, "settings": CHECKPOINTING}),
    "cp2-own-collator": (2, {"cp": 2, "data": "own collator", "balance": False}),
    "cp2-shared-rows": (2, {"cp": 2, "data": "shared", "settings": {"per_device_train_batch_size": 4}}),
    "cp2-own-loop": (2, {"cp": 2, "run": "own_loop"}),
    "fsdp2": (2, {"fsdp": 2, "settings": {"hub_model_id": "me/sharded"}}),
    "fsdp2-cp2": (2, {"fsdp": 2, "cp": 2, "settings": CHECKPOINTING}),
    "fsdp2-cp2-lora": (2, {"fsdp": 2, "cp": 2, "lora": {"towers": True}, "settings": CHECKPOINTING}),
    "fsdp2-ep2-cp2": (2, {"fsdp": 2, "ep": 2, "cp": 2}),
    "cp3": (3, {"cp": 3, "settings": CHECKPOINTING}),
    "dp3-own-loop": (3, {"run": "own_loop", "lora": {}}),
    "cp4": (4, {"cp": 4}),
    "dp2-cp2": (4, {"cp": 2, "settings": CHECKPOINTING}),
    "fsdp4-ep2-cp2-lora": (4, {"fsdp": 4, "ep": 2, "cp": 2, "lora": {}, "settings": CHECKPOINTING}),
}
RESUMES = {
    "resume-cp2-workers": (2, {"cp": 2, "settings": {"dataloader_num_workers": 2}}),
    "resume-fsdp2-cp2": (2, {"cp": 2, "fsdp": 2}),
    "resume-fsdp2-ep2-lora": (
        2,
        {"fsdp": 2, "ep": 2, "lora": {}, "max_length": 60, "packing": {"skip_bad_rows": True}},
    ),
}
FAULTS = {"fault-dp2": (2, {}), "fault-cp2": (2, {"cp": 2}), "fault-fsdp4": (4, {"cp": 2, "fsdp": 4})}
ROUNDED = {
    "fsdp2-cp2-bf16": (2, {"fsdp": 2, "cp": 2, "bf16": True, "settings": CHECKPOINTING}),
    "fsdp2-bf16-weights": (2, {"fsdp": 2, "dtype": "bfloat16", "only": "nemotron_omni"}),
}
SKIPS = {"skip-cp2": (2, {"cp": 2, "packing": {"skip_bad_rows": True}, "balance": False})}


def pairs(table):
    """Each case for each model that it applies to."""
    return [
        (label, name)
        for label, (_, case) in table.items()
        for name in builders.MODELS
        if ("ep" not in case or name != "kanana_v") and case.get("only", name) == name
    ]


@pytest.fixture(scope="module")
def launch(checkpoints, media, tmp_path_factory):
    """Runs all cases of a rank count in one launch, when the first of them is asked for."""
    corrupt = tmp_path_factory.mktemp("corrupt") / "cut.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(corrupt)
    corrupt.write_bytes(corrupt.read_bytes()[:2000])
    tables = {"step": STEPS | SKIPS | ROUNDED, "resume": RESUMES, "fault": FAULTS}

    @functools.cache
    def run(ranks):
        work, cases = tmp_path_factory.mktemp(f"ranks{ranks}"), {}
        for kind, table in tables.items():
            for label, name in pairs(table):
                if table[label][0] == ranks:
                    rows = builders.mixed_rows(name, media)
                    rows += [builders.chat("<image>", "Cut.", images=[str(corrupt)])] * (label in FAULTS | SKIPS)
                    rows *= 1 + (kind == "resume")
                    if table[label][1].get("data") == "own collator":
                        rows = rows[: len(rows) // 2 * 2]  # Accelerate would repeat an odd one
                    base = {"run": kind, "checkpoint": checkpoints[name], "rows": rows, "balance": True}
                    cases[f"{label}.{name}"] = base | table[label][1] | {"name": name}
        (work / "cases.json").write_text(json.dumps(cases))
        with hub_server(work / "hub") as url:
            hub = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_XET": "1"}
            return work, cases, torchrun(ranks, "-m", "tests.training.rank_cases", work, **hub)

    def result(label, name):
        work, cases, process = run((STEPS | SKIPS | ROUNDED | RESUMES | FAULTS)[label][0])
        path = work / f"{label}.{name}.pt"
        assert path.exists(), process.stdout[-300:] + process.stderr[-6000:]
        return cases[f"{label}.{name}"], torch.load(path), work / f"{label}.{name}"

    return result


@pytest.mark.parametrize(("label", "name"), pairs(STEPS | SKIPS))
def test_loss_and_gradients_equal_one_process(launch, label, name, model, checkpoint, processor):
    case, result, folder = launch(label, name)
    rows = case["rows"][: -1 if label in SKIPS else None]
    reference = load_reference(checkpoint)
    if "lora" in case:
        reference = wake_adapters(get_peft_model(reference, ow.lora_config(model, **case["lora"])))
    expected = reference_loss(reference, processor, rows, case["balance"])
    expected.backward()
    assert result["log"]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_tensors(result["gradients"], gradients(reference))
    if case["run"] != "step":
        return
    assert result["log"]["epoch"] == 1
    assert result["log"]["tokens"] == processor.encode(rows, add_generation_prompt=False)["attention_mask"].sum()
    if "eval_loss" in result and label not in SKIPS:
        assert result["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    if repository := case.get("settings", {}).get("hub_model_id"):
        folder = folder.parent / "hub" / f"{repository}-{name}"
    if "lora" in case:
        with torch.no_grad():
            saved = reference_loss(ow.AutoOmniModel.from_pretrained(folder), processor, rows[:2])
            torch.testing.assert_close(saved, reference_loss(reference, processor, rows[:2]))
    else:
        saved = {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}
        assert_same_tensors(saved, load_file(f"{checkpoint}/model.safetensors"), tolerance=0)
        assert type(load_reference(folder)) is type(reference)


@pytest.mark.parametrize(("label", "name"), pairs(RESUMES))
def test_a_resumed_run_ends_with_the_same_weights(launch, label, name):
    _, result, _ = launch(label, name)
    assert_same_tensors(result["resumed"], result["unbroken"], tolerance=0)
    assert result["tokens"][0] == result["tokens"][1]


@pytest.mark.parametrize(("label", "name"), pairs(FAULTS))
def test_a_bad_sample_ends_every_rank_with_its_message(launch, label, name):
    case, result, _ = launch(label, name)
    assert all(f"row {len(case['rows'])}: cannot read image" in (message or "") for message in result["messages"])


@pytest.mark.parametrize(("label", "name"), pairs(ROUNDED))
def test_bfloat16_stays_close(launch, label, name, checkpoint, processor):
    case, result, _ = launch(label, name)
    (expected := reference_loss(reference := load_reference(checkpoint), processor, case["rows"], True)).backward()
    assert result["log"]["loss"] == pytest.approx(expected.item(), rel=2e-2)
    assert_same_direction(result["gradients"], gradients(reference))


def test_the_accelerate_configs_load():
    configs = [load_config_from_file(str(path)) for path in sorted(ROOT.glob("configs/*.yaml"))]
    assert [(each.num_machines, each.num_processes) for each in configs] == [(1, 1), (1, 8), (2, 16)]

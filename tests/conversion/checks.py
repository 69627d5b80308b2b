import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import get_peft_model
from safetensors.torch import load_file, save_file

import omniweave as ow
from tests.helpers import ROOT

IDS = torch.randint(20, 500, (1, 24), generator=torch.Generator().manual_seed(0))


def tensors_in(folder):
    return {name: each for path in Path(folder).glob("*.safetensors") for name, each in load_file(path).items()}


def assert_same_tensors(folder, expected):
    found, expected = tensors_in(folder), expected if isinstance(expected, dict) else tensors_in(expected)
    assert expected
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name], tensor), name


def load_plainly(folder):
    entries = dcp.FileSystemReader(folder / "iter_0000001").read_metadata().state_dict_metadata
    state = {
        key: torch.empty(each.size, dtype=each.properties.dtype)
        for key, each in entries.items()
        if "_extra_state" not in key
    }
    dcp.load(state, checkpoint_id=folder / "iter_0000001", no_dist=True)
    return state


def edit_tensors(path, edit):
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(edit(tensors) or tensors, path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def logits_of(folder, ids=IDS, **inputs):
    model = ow.AutoOmniModel.from_pretrained(str(folder), dtype=torch.float32).eval()
    return model(input_ids=ids, **inputs).logits[0]


def write_adapter(base, folder, config=None, **options):
    model = ow.AutoOmniModel.from_pretrained(str(base))
    model = get_peft_model(model, config or ow.lora_config(model, **{"r": 5, "lora_alpha": 7} | options))
    torch.manual_seed(1)
    for each in model.parameters():
        if each.requires_grad:
            each.data += 0.05 * torch.randn_like(each)
    model.save_pretrained(folder)
    return folder


def run_oracle(package, jobs, folder, ranks=1):
    """Runs `oracles/run_<package>.py` on the real package, in processes of its own. Returns each job's result."""
    target = ROOT / "build/oracles" / package
    if not (target / "installed").exists():
        pytest.skip(f"needs `make test-{package}`")
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    environment = os.environ | {"PYTHONPATH": str(target), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling the package takes longer than running it
    command = [sys.executable, Path(__file__).parent / f"oracles/run_{package}.py", folder, str(ranks)]
    logs = [folder / f"rank{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                processes.append(subprocess.Popen([*command, str(rank)], env=environment, stdout=file, stderr=file))
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(400) == 0, log.read_text()[-5000:]
    finally:
        for process in processes:
            process.kill()
    return {name: torch.load(folder / f"{name}.pt") for name in jobs}

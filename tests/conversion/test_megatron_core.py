"""Against real megatron-core, which `make test` installs."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import omniweave as ow
from tests import builders
from tests.conversion.checks import IDS, assert_same_tensors, logits_of, run_oracle

PREFIXES = {"qwen3_omni": "thinker.language_model.", "kanana_v": "language_model.", "nemotron_omni": "language_model."}
CASES = {
    "qwen3_omni-tp1": {},
    "qwen3_omni-tp2": {"tp": 2, "etp": 2, "metadata": {"non_homogeneous_layers": True}},
    "qwen3_omni-ep2": {"ep": 2, "metadata": {"singleton_local_shards": True}},
    "qwen3_omni-tp2-ep2": {"tp": 2, "ep": 2, "etp": 2, "vocab_size": 768},
    "qwen3_omni-pp2": {"pp": 2, "ep": 2},
    "kanana_v-tp1": {"saved_prefix": ""},
    "kanana_v-tp2": {"tp": 2, "vocab_size": 768},
    "kanana_v-pp2": {"pp": 2, "tp": 2},
    "nemotron_omni-tp1": {},
    "nemotron_omni-tp2-ep2": {
        "tp": 2,
        "ep": 2,
        "etp": 2,
        "vocab_size": 768,
        "saved_prefix": "llava_model.language_model.",
    },
    "nemotron_omni-pp2": {"pp": 2, "ep": 2},
}


def job(original, export, name, ids=IDS):
    config = ow.AutoOmniConfig.from_pretrained(original).get_text_config()
    text = config.to_dict() | {"num_hidden_layers": config.num_hidden_layers}
    text["num_experts"] = getattr(config, "num_experts", text.get("n_routed_experts"))
    text["pattern"] = getattr(config, "hybrid_override_pattern", None)
    return {"text": text, "prefix": PREFIXES[name], "load": export / "iter_0000001", "ids": ids.tolist()}


@pytest.fixture(scope="module")
def megatron(originals, tmp_path_factory):
    """Each case's logits, and the folder in which Megatron saved each again."""
    folder = tmp_path_factory.mktemp("megatron")
    jobs = {name: job(each, ow.convert(each, folder / name, "megatron"), name) for name, each in originals.items()}
    jobs = {
        case: jobs[case.split("-")[0]] | sizes | {"save": folder / case / "iter_0000007"}
        for case, sizes in CASES.items()
    }
    return run_oracle("megatron", jobs, folder, ranks=4), folder


@pytest.mark.parametrize("case", [case for case, sizes in CASES.items() if "pp" not in sizes])
def test_megatron_gives_the_logits_of_our_export(megatron, originals, case):
    expected = logits_of(originals[case.split("-")[0]])
    torch.testing.assert_close(megatron[0][case][:, : expected.shape[1]], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_we_read_what_megatron_saved(megatron, originals, case, tmp_path):
    original, saved = originals[case.split("-")[0]], megatron[1] / case
    (saved / "latest_checkpointed_iteration.txt").write_text("7\n")
    with pytest.raises(ow.SetupError, match="--base"):
        ow.convert(saved, tmp_path / "back", "hf")
    assert_same_tensors(ow.convert(saved, tmp_path / "back", "hf", base=original), original)


def download(repository, folder):
    """In a process of its own, since this one is offline."""
    script = "import sys, huggingface_hub as hub; "
    script += "hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=sys.argv[3:])"
    command = [sys.executable, "-c", script, repository, folder, "config.json", "model.safetensors", "tokenizer*"]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True, timeout=300)
    return folder


def test_trained_weights(tmp_path):
    trained = download("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "trained")
    llama = AutoModelForCausalLM.from_pretrained(trained, dtype=torch.float32)
    text = {key: value for key, value in llama.config.to_dict().items() if key != "model_type"}
    model, _ = builders.kanana_v(text=text, projector={"output_hidden_size": llama.config.hidden_size})
    model.language_model.load_state_dict(llama.state_dict())
    model.save_pretrained(original := tmp_path / "original")
    export = ow.convert(original, tmp_path / "export", "megatron")
    assert_same_tensors(ow.convert(export, tmp_path / "back", "hf"), original)

    tokenizer = AutoTokenizer.from_pretrained(trained)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
    logits = run_oracle("megatron", {"trained": job(original, export, "kanana_v", ids)}, tmp_path)["trained"]
    torch.testing.assert_close(logits, logits_of(original, ids), atol=1e-4, rtol=0)
    assert tokenizer.decode(logits[-1].argmax()) == " Paris"

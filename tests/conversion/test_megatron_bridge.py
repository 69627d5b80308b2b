"""Against Megatron-Bridge's LoRA classes on megatron-core 0.21. `make test-bridge` installs them and runs these."""

import pytest
import torch
import yaml

import omniweave as ow
from tests.conversion.checks import assert_same_tensors, logits_of, run_oracle, write_adapter
from tests.conversion.test_megatron_core import job

pytestmark = pytest.mark.bridge

KINDS = {"fused": "lora.LoRA", "canonical": "canonical_lora.CanonicalLoRA"}


@pytest.fixture(scope="module")
def bridge(originals, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("bridge"), {}
    for name, original in originals.items():
        plain = job(original, ow.convert(original, folder / f"{name}-export", "megatron"), name)
        plain |= {"tp": 2, "ep": 1 if name == "kanana_v" else 2}
        # Our experts' adapters are for grouped experts, which need Transformer Engine.
        adapter = write_adapter(original, folder / f"{name}-peft", r=6, experts=name == "kanana_v")
        ours = ow.convert(adapter, folder / f"{name}-adapter", "megatron") / "iter_0000001"
        cases = {
            "plain": {},
            "ours": {"peft": yaml.safe_load((ours / "run_config.yaml").read_text())["peft"], "adapter": ours},
        }
        for kind, target in KINDS.items():
            cases[kind] = {"peft": {"_target_": f"megatron.bridge.peft.{target}", "dim": 4, "alpha": 6}}
        jobs |= {f"{name}-{case}": plain | more | {"save": folder / f"{name}-{case}"} for case, more in cases.items()}
    logits = run_oracle("bridge", jobs, folder, ranks=2)
    for each in jobs.values():
        model = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
        (each["save"] / "run_config.yaml").write_text(yaml.safe_dump({"model": model, "peft": each.get("peft")}))
    return logits, folder


def test_weights(bridge, name, original, tmp_path):
    logits, folder = bridge
    torch.testing.assert_close(logits[f"{name}-plain"], logits_of(original), atol=1e-4, rtol=0)
    assert_same_tensors(ow.convert(folder / f"{name}-plain", tmp_path / "back", "hf", base=original), original)


def test_bridge_runs_our_adapter(bridge, name, original, tmp_path):
    logits, folder = bridge
    torch.testing.assert_close(logits[f"{name}-ours"], logits_of(folder / f"{name}-peft"), atol=1e-4, rtol=0)
    back = ow.convert(folder / f"{name}-ours", tmp_path / "back", "hf", base=original)
    assert_same_tensors(back, folder / f"{name}-peft")


@pytest.mark.parametrize("kind", KINDS)
def test_peft_runs_an_adapter_of_bridge(bridge, name, original, kind, tmp_path):
    logits, folder = bridge
    peft = ow.convert(folder / f"{name}-{kind}", tmp_path / "peft", "hf", base=original)
    torch.testing.assert_close(logits_of(peft), logits[f"{name}-{kind}"], atol=1e-4, rtol=0)
    assert not torch.allclose(logits[f"{name}-{kind}"], logits[f"{name}-plain"], atol=0.01)

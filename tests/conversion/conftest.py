"""Checkpoints whose sizes all differ, with more than ten experts and layers that sort wrongly as text."""

import pytest

from tests import builders
from tests.conversion import checks

SIZES = {
    "qwen3_omni": {
        "text": {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
        | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "vocab_size": 520},
        "vision": {"depth": 3, "hidden_size": 80, "intermediate_size": 88, "num_heads": 4},
        "audio": {"d_model": 36, "encoder_ffn_dim": 44, "encoder_attention_heads": 6},
    },
    "kanana_v": {
        "text": {"num_hidden_layers": 12, "num_attention_heads": 8, "vocab_size": 520},
        "vision": {"depth": 3, "embed_dim": 48, "hidden_size": 48, "num_heads": 4},
        "projector": {"encoder_hidden_size": 48, "hidden_size": 24},
    },
    "nemotron_omni": {
        "text": {"hybrid_override_pattern": "M*E-MEM*EMEM", "num_attention_heads": 8, "vocab_size": 520}
        | {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 4, "ssm_state_size": 5},
        "vision": {"num_hidden_layers": 3, "hidden_size": 80, "num_attention_heads": 4},
    },
}


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in SIZES}
    for name, folder in folders.items():
        builders.write_checkpoint(name, folder, **SIZES[name])
    return folders


@pytest.fixture(params=SIZES)
def name(request):
    return request.param


@pytest.fixture
def original(originals, name):
    return originals[name]


@pytest.fixture
def qwen(originals):
    return originals["qwen3_omni"]


@pytest.fixture(scope="session")
def adapters(originals, tmp_path_factory):
    return {name: checks.write_adapter(each, tmp_path_factory.mktemp("adapter")) for name, each in originals.items()}


@pytest.fixture
def adapter(adapters, name):
    return adapters[name]

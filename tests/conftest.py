import os
import subprocess
import sys
import tempfile

# Before any Hugging Face library reads them: no test touches the network or the user's caches.
_HOME = tempfile.TemporaryDirectory()
os.environ |= {
    "HF_HOME": _HOME.name,
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Tests start ranks beside this process, and spinning threads would starve them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

import omniweave as ow  # noqa: E402
from tests import builders  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    if not builders.SHARED.is_dir():
        pytest.skip("needs the published files and samples in ../shared")
    return builders.SHARED


@pytest.fixture(scope="session")
def qwen_standin(shared, tmp_path_factory):
    """A small Qwen3-Omni with the published config layout, chat template and preprocessor."""
    folder = tmp_path_factory.mktemp("standin")
    subprocess.run([sys.executable, shared / "standins/make_qwen3_omni.py", "tiny", folder], check=True)
    return str(folder)


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    builders.write_media(folder := tmp_path_factory.mktemp("media"))
    return folder


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {name: builders.write_checkpoint(name, tmp_path_factory.mktemp(name)) for name in builders.MODELS}


@pytest.fixture(params=builders.MODELS)
def name(request):
    return request.param


@pytest.fixture
def checkpoint(checkpoints, name):
    return checkpoints[name]


@pytest.fixture
def model(checkpoint):
    return ow.AutoOmniModel.from_pretrained(checkpoint)


@pytest.fixture
def processor(checkpoint):
    return ow.AutoOmniProcessor.from_pretrained(checkpoint)


@pytest.fixture
def rows(name, media):
    return builders.mixed_rows(name, media)


@pytest.fixture(scope="session")
def qwen_processor(checkpoints):
    return ow.AutoOmniProcessor.from_pretrained(checkpoints["qwen3_omni"])

import pytest

import omniweave as ow
from tests.speech import builders


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return builders.write_checkpoint(tmp_path_factory.mktemp("speaking"))


@pytest.fixture(scope="session")
def processor(checkpoint):
    return ow.AutoOmniProcessor.from_pretrained(checkpoint)


@pytest.fixture(scope="session")
def speaker(checkpoint):
    """A model for the tests that leave it as it is."""
    return ow.AutoOmniModel.from_pretrained(checkpoint)


@pytest.fixture(scope="session")
def stock(checkpoint):
    return builders.load_stock(checkpoint)


@pytest.fixture(scope="session")
def prompts(media):
    def user(*files):
        kinds = {"png": "image", "wav": "audio", "mp4": "video"}
        parts = [{"type": kinds[file[-3:]], "path": str(media / file)} for file in files]
        return {"role": "user", "content": [*parts, {"type": "text", "text": "Say what this is."}]}

    earlier = [{"role": "system", "content": "Be brief."}, user("wide.png"), {"role": "assistant", "content": "Noise."}]
    return {
        "text": [user()],
        "history": [*earlier, user("small.png")],
        "audio": [user("long.wav")],
        "everything": [user("short.wav", "wide.png", "silent.mp4")],
    }


@pytest.fixture
def hello(processor, prompts):
    return processor.encode([prompts["text"]])


@pytest.fixture
def rows(media):
    return builders.spoken_rows(media)

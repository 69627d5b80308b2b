import os

import pytest
import torch
from peft import get_peft_model
from PIL import Image

import omniweave as ow
from omniweave.processing.patches import Patches
from omniweave.processing.qwen3_omni.mel import MelFrames
from omniweave.training.tower_cache import TowerCache
from tests.builders import chat
from tests.helpers import make_trainer, one_batch
from tests.reference import assert_same_tensors


@pytest.fixture
def decoded(monkeypatch):
    """Every item that is decoded, which is also every item that is encoded."""
    items = []
    for kind in (Patches, MelFrames):
        monkeypatch.setattr(kind, "load", lambda item, load=kind.load: items.append(item) or load(item))
    return items


def train(checkpoint, processor, rows, folder, cache, epochs=3, **lora):
    torch.manual_seed(0)
    model = ow.AutoOmniModel.from_pretrained(checkpoint)
    model = get_peft_model(model, ow.lora_config(model, **lora))
    packing = ow.PackingCallback(processor, tower_cache=cache)
    make_trainer(model, packing, packing.pack(rows), folder, num_train_epochs=epochs, learning_rate=0.1).train()
    return model.state_dict()


def test_later_epochs_and_runs_decode_nothing_and_train_the_same(checkpoint, processor, rows, tmp_path, decoded):
    expected = train(checkpoint, processor, rows, tmp_path, cache=False)
    per_epoch = len(decoded) // 3
    for fresh in (per_epoch, 0):
        decoded.clear()
        assert_same_tensors(train(checkpoint, processor, rows, tmp_path, tmp_path / "cache"), expected, tolerance=0)
        assert len(decoded) == fresh


@pytest.mark.parametrize("trainable", ["towers", "projectors"])
def test_a_trainable_tower_is_never_cached(checkpoint, processor, rows, tmp_path, trainable):
    train(checkpoint, processor, rows, tmp_path, tmp_path / "cache", epochs=2, **{trainable: True})
    assert not list(tmp_path.glob("cache/*.features"))


def test_the_same_media_twice_in_a_pack_is_encoded_once(processor, rows, decoded):
    one_batch(processor, rows * 2, share_prefixes=False)
    assert len(decoded) == len(set(decoded)) > 0


def test_keys_follow_weights_preprocessing_and_content(model, processor, tmp_path):
    def key(file="a.png"):
        packing = ow.PackingCallback(processor, tower_cache=tmp_path / "cache")
        packing.open_tower_cache(model.requires_grad_(False))
        packs = packing.pack([chat("<image>", "A", images=[str(tmp_path / file)])])
        return packing.collate([packs[0]])["layout"].towers["vision"].cache_keys[0]

    for file in ("a.png", "copy.png"):
        Image.new("RGB", (64, 64), "red").save(tmp_path / file)
    keys = [key()]
    assert key("copy.png") == keys[0]
    Image.new("RGB", (64, 64), "blue").save(tmp_path / "a.png")
    keys.append(key())
    processor.image_processor.image_std = (0.4, 0.4, 0.4)
    keys.append(key())
    next(model.towers()["vision"].parameters()).data[0] += 1
    assert len({*keys, key()}) == 4


def test_the_size_is_bounded_and_only_other_runs_files_make_way(tmp_path):
    def fill(cache, prefix):
        cache.write([f"{prefix}{number}" for number in range(10)], torch.ones(10, 1000))
        cache.flush()
        assert sum(each.stat().st_size for each in tmp_path.glob("*.features")) <= 13_000
        return sorted(each.stem for each in tmp_path.glob("*.features"))

    assert fill(TowerCache(tmp_path, 13_000, {}), "old") == ["old0", "old1", "old2"]
    for each in tmp_path.glob("*.features"):
        os.utime(each, (1, 1))
    first, second = TowerCache(tmp_path, 13_000, {}), TowerCache(tmp_path, 13_000, {})
    assert first.read("old1") is not None
    assert fill(first, "new") == fill(second, "other") == ["new0", "new1", "old1"]


def test_a_damaged_file_is_a_miss(tmp_path):
    cache = TowerCache(tmp_path, 10**6, {})
    cache.write(["key"], [torch.ones(100)])
    cache.flush()
    assert torch.equal(cache.read("key"), torch.ones(100))
    os.truncate(tmp_path / "key.features", 200)
    assert cache.read("key") is None

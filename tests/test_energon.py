"""Shards that the real Energon has prepared, through our command line and through its own loader."""

import itertools
import json
import sys
import traceback
import types

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from megatron import energon
from megatron.energon.cli.main import main as energon_command
from PIL import Image

import omniweave as ow
from omniweave.cli.main import main
from omniweave.energon import OmniTaskEncoder
from omniweave.processing.media import encode_wav
from tests.builders import chat
from tests.helpers import ROOT
from tests.processing.shard_files import chatml_rows, files_of, write_tar


def prepare(folder, *shards):
    for number, rows in enumerate(shards):
        write_tar(folder / f"shard-{number}.tar", files_of(rows, 100 * number))
    options = ["--non-interactive", "--split-ratio", f"{max(1, len(shards) - 1)},{min(1, len(shards) - 1)},0"]
    result = CliRunner().invoke(
        energon_command, ["prepare", str(folder), *options, "--sample-type", "CrudeWebdataset", "--num-workers", "1"]
    )
    assert result.exit_code == 0, result.output
    return folder


def loader(folder, encoder, workers=0, **options):
    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=workers)
    dataset = energon.get_val_dataset(folder, split_part="train", worker_config=config, task_encoder=encoder, **options)
    return energon.get_savable_loader(dataset)


@pytest.fixture(scope="module")
def prepared(media, tmp_path_factory):
    rows = chatml_rows(media)
    return prepare(tmp_path_factory.mktemp("shards"), rows[:4], rows[4:], rows[:2])


@pytest.fixture(scope="module")
def nemotron(checkpoints):
    return ow.AutoOmniProcessor.from_pretrained(checkpoints["nemotron_omni"])


@pytest.mark.parametrize("streaming", [False, True])
def test_prepared_shards_train_as_their_loose_files_do(checkpoints, nemotron, prepared, media, tmp_path, streaming):
    flags = ["--model", checkpoints["nemotron_omni"], "--data", prepared, "--eval_data", prepared, "--max_steps", 2]
    flags += ["--output_dir", tmp_path, "--streaming", streaming, "--logging_steps", 1, "--learning_rate", 1e-2]
    main(["train", *map(str, flags), "--eval_steps", "2", "--eval_on_start"])
    logs = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    model, rows = ow.AutoOmniModel.from_pretrained(checkpoints["nemotron_omni"]), chatml_rows(media)
    (first, second), (before, *_, after) = ([log[key] for log in logs if key in log] for key in ("loss", "eval_loss"))
    assert first == pytest.approx(model(**nemotron.encode(rows, False)).loss.item(), rel=1e-5)
    assert before == pytest.approx(model(**nemotron.encode(rows[:2], False)).loss.item(), rel=1e-5)
    assert second < first
    assert after < before


@pytest.mark.parametrize("name", ["qwen3_omni", "nemotron_omni"])
def test_a_padded_batch_is_the_processors(processor, prepared, media):
    (batch,) = loader(prepared, OmniTaskEncoder(processor), batch_size=6)
    expected = processor.encode(chatml_rows(media), add_generation_prompt=False, padding_side="right")
    assert batch["input_ids"].equal(expected["input_ids"])
    assert batch["attention_mask"].equal(expected["attention_mask"])
    assert batch["labels"][:, :-1].equal(expected["labels"][:, 1:])
    assert batch["loss_mask"].equal((batch["labels"] != -100).float())
    assert batch["position_ids"].shape[-2:] == batch["input_ids"].shape
    assert batch["pixel_values"] is not None


def test_the_media_fields_mean_what_megatron_reads(nemotron, prepared, media):
    (batch,) = loader(prepared, OmniTaskEncoder(nemotron), batch_size=6)
    rows, patch = chatml_rows(media), nemotron.image_processor.patch_size
    videos = [nemotron.encode([row])["pixel_values_videos"][0] for row in rows[2:4]]
    frames = [each.unflatten(1, (2, 3)).flatten(0, 1) for each in videos]
    assert batch["num_frames"].tolist() == [1, 1, 1, len(frames[0]), 4, 1]
    assert batch["num_patches"].tolist() == [1] * 6
    assert batch["num_image_tiles"].sum() == (batch["input_ids"] == nemotron.image_token_id).sum()

    # Every frame is a raster of patches, each of them channel, row, column.
    pieces = batch["pixel_values"][0].split((batch["imgs_sizes"] // patch).prod(1).tolist())
    for place, frame in enumerate([*frames[0], *frames[1]], 3):
        assert batch["imgs_sizes"][place].tolist() == list(frame.shape[1:])
        assert pieces[place].equal(torch.nn.functional.unfold(frame, patch, stride=patch).T)
    assert pieces[0].equal(pieces[2])

    sound = nemotron.encode(rows[4:])
    assert batch["sound_clips"].equal(sound["input_features"])
    assert batch["sound_length"].tolist() == [37, 263]


@pytest.mark.parametrize("frames", [15, 16, 17])
def test_sound_placeholders_match_megatrons_features(nemotron, tmp_path, frames):
    (clip := tmp_path / "a.wav").write_bytes(encode_wav(np.sin(np.arange(160 * frames + 9)), 16_000))
    folder = prepare(tmp_path / "shards", [chat("<audio>", "A", audios=[clip])])
    (batch,) = loader(folder, OmniTaskEncoder(nemotron), batch_size=1)
    assert batch["sound_length"].tolist() == [frames]
    assert (batch["input_ids"] == nemotron.audio_token_id).sum() == -(-frames // 8)
    assert nemotron.decode(batch["labels"][batch["labels"] >= 0]).endswith("A<|im_end|>")


def test_packs_hold_each_sample_once_and_the_loader_resumes(nemotron, prepared, media):
    samples = [nemotron.encode([row], False) for row in chatml_rows(media)]
    limit = max(each["input_ids"].numel() for each in samples) + 40
    encoder = OmniTaskEncoder(nemotron, limit, packed=True, pad_to_multiple_of=4)
    batches, found = list(loader(prepared, encoder, batch_size=1, packing_buffer_size=6)), []
    assert 1 < len(batches) < len(samples)
    for batch in batches:
        starts, lengths = batch["cu_seqlens"][: batch["cu_seqlens_argmin"]], batch["cu_seqlens_unpadded"].diff()
        assert starts[-1] == batch["total_tokens"] == batch["input_ids"].shape[1] <= limit
        assert batch["max_seqlen"] == starts.diff().max()
        assert not (starts % 4).any()
        assert batch["padding_mask"].sum() == starts[-1] - lengths.sum()
        for (start, end), length in zip(itertools.pairwise(starts), lengths, strict=True):
            assert batch["position_ids"][0, start : start + length].tolist() == list(range(length))
            assert not batch["loss_mask"][0, start + length - 1 : end].any()
            found.append(
                [batch["input_ids"][0, start:][:length].tolist(), batch["labels"][0, start:][: length - 1].tolist()]
            )
    assert sorted(found) == sorted([each["input_ids"][0].tolist(), each["labels"][0, 1:].tolist()] for each in samples)

    first, second = (loader(prepared, encoder, batch_size=1, packing_buffer_size=6) for _ in range(2))
    next(running := iter(first))
    second.restore_state_rank(first.save_state_rank())
    assert next(iter(second))["input_ids"].equal(next(running)["input_ids"])


def test_a_bad_sample_stops_the_loader_unless_skipping_is_asked_for(nemotron, tmp_path):
    folder = prepare(tmp_path, [chat("Q", "A"), chat("no answer")])
    with pytest.raises(energon.errors.FatalSampleError) as raised:
        list(loader(folder, OmniTaskEncoder(nemotron), batch_size=1))
    assert "no assistant turn" in "".join(traceback.format_exception(raised.value))
    assert len(list(loader(folder, OmniTaskEncoder(nemotron, skip_bad_rows=True), batch_size=1))) == 1


def test_a_sample_that_is_already_decoded(nemotron, media):
    row = chatml_rows(media)[4]
    pixels = torch.from_numpy(np.array(Image.open(row["images"][0]))).permute(2, 0, 1) / 255
    sound = torch.from_numpy(ow.processing.media.decode_audio(row["audios"][0], 16_000))

    @energon.edataclass
    class Decoded(energon.Sample):
        conversation: str
        imgs: list
        audio: torch.Tensor

    fields = {"conversation": json.dumps(row["messages"]), "imgs": [pixels], "audio": sound}
    sample = Decoded(__key__="a", __restore_key__=None, **fields)
    encoder, expected = OmniTaskEncoder(nemotron), nemotron.encode([row], False)
    batch = encoder.batch([encoder.encode_sample(sample)])
    assert batch["input_ids"].equal(expected["input_ids"])
    assert batch["pixel_values"][0].equal(expected["pixel_values"].flatten(0, -2))
    assert batch["sound_clips"].equal(expected["input_features"])


@pytest.mark.bridge
def test_megatron_bridges_own_dataset_class_feeds_the_encoder(nemotron, media, tmp_path, monkeypatch):
    for name in ("bridge", "bridge.data", "bridge.data.energon", "bridge.utils"):  # their own imports need CUDA
        package = types.ModuleType(f"megatron.{name}")
        package.__path__ = [str(ROOT / "build/oracles/bridge/megatron" / name.replace(".", "/"))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    rows = [chat("<image>Q", "A", images=[str(media / each)]) for each in ("wide.png", "small.png")]
    folder = prepare(tmp_path, rows)
    (expected,) = loader(folder, OmniTaskEncoder(nemotron), batch_size=2)
    description = "__module__: megatron.bridge.data.energon.task_encoder_utils\n__class__: ChatMLWebdataset\n"
    (folder / ".nv-meta/dataset.yaml").write_text(description + "field_map: {conversation: json, imgs: jpgs}")
    (batch,) = loader(folder, OmniTaskEncoder(nemotron), batch_size=2)
    assert all(batch[key].equal(expected[key]) for key in ("input_ids", "labels", "pixel_values", "imgs_sizes"))
    assert nemotron.encode(list(ow.load_conversations(folder)), False)["input_ids"].shape == batch["input_ids"].shape

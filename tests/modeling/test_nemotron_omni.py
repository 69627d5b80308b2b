"""What is Nemotron Omni's alone: its scan, its processor, its published files, and where stock code goes wrong."""

import functools
import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import get_peft_model
from PIL import Image
from torch.nn import functional as F
from transformers.models.nemotron_h import modeling_nemotron_h

import omniweave as ow
from omniweave.modeling.nemotron_omni import scan
from omniweave.modeling.nemotron_omni.mamba import head_shares
from omniweave.processing.dialects import parse_conversation
from omniweave.processing.media import decode_audio, decode_frames, encode_wav
from omniweave.processing.nemotron_omni import processor as processor_module
from omniweave.processing.sources import SourceResolver
from tests import builders
from tests.builders import chat
from tests.conversion.checks import edit_json, edit_tensors
from tests.conversion.oracles.recurrence import recurrence
from tests.helpers import arguments, logits_by_sample, one_batch
from tests.reference import (
    assert_same_tensors,
    load_reference,
    reference_loss,
    reference_outputs,
    results,
    wake_adapters,
)

GROUPS = 2


@pytest.fixture
def name():
    return "nemotron_omni"


def mamba_inputs(tokens, heads, size, state):
    torch.manual_seed(0)
    channels = heads * size + 2 * GROUPS * state
    steps, rates = torch.rand(tokens, heads) * torch.logspace(-2, 0, heads), -torch.linspace(0.3, 9, heads)
    return (
        torch.randn(tokens, channels),
        steps,
        rates,
        torch.randn(channels, 4) / 2,
        torch.randn(channels) / 4,
        torch.randn(heads),
    )


def _x_b_c(mixed, heads, state):
    x, b, c = mixed.tensor_split([-2 * GROUPS * state, -GROUPS * state], 1)
    return x.unflatten(1, (heads, -1)), b.unflatten(1, (GROUPS, state)), c.unflatten(1, (GROUPS, state))


def packed_mamba(sequences, state, rows, steps, rates, weight, bias, skip):
    x, b, c = _x_b_c(scan.causal_convolution(rows, weight, bias, sequences), len(rates), state)
    return scan.scan(x, steps, rates, b, c, skip, sequences, 128)


def plain_mamba(sequences, state, rows, steps, rates, weight, bias, skip):
    outputs = []
    for span in sequences.spans():
        mixed = F.silu(F.conv1d(F.pad(rows[span].T, (3, 0)), weight[:, None], bias, groups=len(weight))).T
        x, b, c = _x_b_c(mixed, len(rates), state)
        outputs.append(recurrence(x, steps[span], rates, b, c, skip))
    return torch.cat(outputs)


@pytest.mark.parametrize("lengths", [[1, 2, 3, 64, 65], [200, 128]])
def test_the_chunked_scan_equals_the_recurrence(lengths):
    sequences, inputs = scan.Sequences(np.cumsum([0, *lengths])), mamba_inputs(sum(lengths), 6, 5, 7)
    expected = results(functools.partial(plain_mamba, sequences, 7), *(each.double() for each in inputs))
    assert_same_tensors(results(functools.partial(packed_mamba, sequences, 7), *inputs), expected, 1e-5)


def test_ranks_share_the_published_heads_without_gap_or_overlap():
    for ranks in range(1, 65):
        shares = head_shares(64, 8, ranks)
        assert len(shares) == ranks
        assert [head for own in shares for head in range(64)[own.heads]] == list(range(64))
        assert all({head // 8 for head in range(64)[own.heads]} == set(range(8)[own.groups]) for own in shares)
    with pytest.raises(ow.SetupError, match="64 heads"):
        head_shares(64, 8, 65)


def test_the_published_config_builds_and_saves_as_a_native_one(shared, tmp_path):
    settings = json.loads((shared / builders.NEMOTRON_PUBLISHED / "config.fp8.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = ow.AutoOmniConfig.from_pretrained(tmp_path)
    assert type(config).from_json_file(tmp_path / "config.json").vision_config == config.vision_config
    with torch.device("meta"):
        model = ow.AutoOmniModel.from_config(config)
    assert [len(model.decoder.layers), len(model.vision_model.encoder.layer), len(model.audio_tower.layers)] == [
        52,
        32,
        24,
    ]
    assert round(model.language_model.num_parameters() / 1e8) == 316
    assert model.vision_model.embeddings.cls_register_token.shape == (10, 1280)
    assert (config.image_token_id, config.audio_token_id, config.video_temporal_patch_size) == (18, 27, 2)
    config.save_pretrained(tmp_path / "saved")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "saved").audio_config.num_mel_bins == 128


def test_a_folder_in_the_published_form_loads_without_remote_code(model, checkpoint, processor, rows, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "published")
    settings = json.loads((folder / "config.json").read_text())
    for old, new in ow.NemotronOmniConfig._legacy_field_names.items():
        settings[old] = settings.pop(new)
    settings["sound_config"]["model_type"] = "parakeet"
    settings["vision_config"] |= {"model_type": "", "video_target_num_patches": 16, "auto_map": {"AutoModel": "a.B"}}
    settings |= {"model_type": "NemotronH_Nano_Omni_Reasoning_V3", "auto_map": {"AutoConfig": "a.B"}}
    (folder / "config.json").write_text(json.dumps(settings | {"video_pruning_rate": 0.7}))
    edit_tensors(folder / "model.safetensors", builders.as_published_nemotron)
    (folder / "processor_config.json").unlink()
    images = {"image_processor_type": "Remote", "auto_map": {"AutoImageProcessor": "a.B"}, "max_num_patches": 64}
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"min_num_patches": 16}))

    loaded = ow.AutoOmniModel.from_pretrained(folder)
    assert_same_tensors(loaded.state_dict(), model.state_dict(), tolerance=0)
    inputs = ow.AutoOmniProcessor.from_pretrained(folder, video_fps=1.2).encode(rows, add_generation_prompt=False)
    assert torch.equal(loaded(**inputs).loss, model(**processor.encode(rows, add_generation_prompt=False)).loss)
    assert loaded(**processor.encode(rows[-1:])).logits.shape[1] == processor.encode(rows[-1:])["input_ids"].shape[1]


@pytest.mark.parametrize("samples", [100, 1279, 1280, 1439, 1440, 12_800])
def test_audio_equals_stock_and_does_not_depend_on_batch_mates(model, checkpoint, processor, media, samples):
    """At a multiple of 8 frames the last token is padding, which stock code lets attend to the whole padded batch."""
    clip = encode_wav(np.random.default_rng(0).normal(0, 0.1, samples), 16_000)
    rows = [chat("<audio>", "Hiss.", audios=[clip]), chat("<audio>", "More.", audios=[str(media / "long.wav")])]
    batch, ordered = one_batch(processor, rows)
    expected = reference_outputs(load_reference(checkpoint), processor, rows[0])[0].logits[0]
    torch.testing.assert_close(
        logits_by_sample(model.train(), batch)[ordered.index(rows[0])], expected, atol=1e-4, rtol=0
    )


def test_the_sound_encoder_neither_drifts_nor_drops_in_training(model, processor, rows):
    assert model.config.audio_config.layerdrop > 0
    before, (batch, _) = {name: each.clone() for name, each in model.state_dict().items()}, one_batch(processor, rows)
    assert torch.equal(model.train()(**batch).loss, model(**batch).loss)
    assert_same_tensors(model.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_samples_flattened_the_stock_way_are_refused(model, boundaries):
    ids = torch.arange(20, 28)[None]
    given = {"position_ids": torch.arange(8)[None] % 4, "cu_seq_lens_q": torch.tensor([0, 4, 8]), "seq_idx": ids // 24}
    with pytest.raises(ow.DataError, match="PackingCallback"):
        model(input_ids=ids, labels=ids, **{boundaries: given[boundaries]})


def test_audio_for_a_checkpoint_without_a_sound_encoder_is_an_error(checkpoint, processor, rows):
    config = ow.AutoOmniConfig.from_pretrained(checkpoint)
    config.audio_config = None
    model = ow.AutoOmniModel.from_config(config)
    assert model(**one_batch(processor, rows[:2])[0]).loss.isfinite()
    for batch in (one_batch(processor, rows)[0], processor.encode(rows)):
        with pytest.raises(ow.DataError, match="no sound encoder"):
            model(**batch)


def test_the_fused_kernel_that_bypasses_lora_is_never_called(model, monkeypatch):
    monkeypatch.setattr(modeling_nemotron_h, "mamba2_split_conv1d_scan_combined", pytest.fail)
    model, ids = wake_adapters(get_peft_model(model, ow.lora_config(model))).train(), torch.arange(20, 28)[None]
    model(input_ids=ids, labels=ids, position_ids=torch.arange(8)[None]).loss.backward()
    assert model.decoder.layers[0].mixer.out_proj.lora_A["default"].weight.grad.any()


def test_trainer_counts_labels_shifted(model, checkpoint, tmp_path):
    ids = torch.arange(20, 26)
    expected = load_reference(checkpoint)(input_ids=ids[None], labels=ids[None]).loss.item()
    result = transformers.Trainer(model, arguments(tmp_path), train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    assert result.training_loss == pytest.approx(expected, rel=1e-5)


def test_other_layers_and_videos_of_two_shapes_before_an_image(media, tmp_path):
    text = {"hybrid_override_pattern": "M-E*", "moe_latent_size": 16, "use_conv_bias": False, "n_groups": 1}
    text |= {"time_step_limit": [0.02, 0.5], "num_nextn_predict_layers": 1}
    checkpoint = builders.write_checkpoint("nemotron_omni", tmp_path, text=text)
    model, processor = ow.AutoOmniModel.from_pretrained(checkpoint), ow.AutoOmniProcessor.from_pretrained(checkpoint)
    videos = [str(media / "silent.mp4"), [str(media / "tall.jpg")] * 5]
    rows = [chat("<video>and<video>or<image>", "Noise.", videos=videos, images=[str(media / "wide.png")])]
    padded, expected = processor.encode(rows, False), reference_loss(load_reference(checkpoint), processor, rows)
    assert padded["is_video"].tolist() == [True, True, False]
    torch.testing.assert_close(model(**padded).loss, expected)
    torch.testing.assert_close(model(**one_batch(processor, rows)[0]).loss, expected)
    prompts = processor.encode([{**row, "messages": row["messages"][:1]} for row in rows * 2])
    beams = model.generate(**prompts, num_beams=2, num_return_sequences=2, max_new_tokens=2, min_new_tokens=2)
    assert torch.equal(beams[:2], beams[2:])
    assert torch.equal(beams[::2, :-2], prompts["input_ids"])


def test_without_a_video_embedder_frames_are_images(checkpoint, media, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "plain")
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | {"video_temporal_patch_size": None})
    with pytest.raises(ow.SetupError, match="no video embedder"):
        ow.AutoOmniProcessor.from_pretrained(folder)
    processor = ow.AutoOmniProcessor.from_pretrained(folder, video_temporal_patch_size=1)
    model, rows = ow.AutoOmniModel.from_pretrained(folder), [chat("<video>", "No.", videos=[str(media / "silent.mp4")])]
    assert model.vision_model.embeddings.video_patch_projection is None
    expected = reference_loss(load_reference(checkpoint), processor, rows)
    torch.testing.assert_close(model(**one_batch(processor, rows)[0]).loss, expected)


def test_the_processor_gives_what_the_stock_one_does(checkpoint, processor, media):
    stock = transformers.AutoProcessor.from_pretrained(checkpoint)
    assert type(stock) is transformers.NemotronH_Omni_Reasoning_V3Processor
    paths = {"image": media / "wide.png", "video": media / "silent.mp4", "audio": media / "long.wav"}
    parts = [{"type": kind, "path": str(path)} for kind, path in paths.items()]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]
    options = {"add_generation_prompt": True, "enable_thinking": False}
    decoded = {"images": [Image.open(paths["image"])], "audio": [decode_audio(str(paths["audio"]), 16_000)]}
    decoded["videos"] = [np.stack(list(decode_frames(str(paths["video"]), [0, 6, 12])))]
    decoded["video_metadata"] = [{"total_num_frames": 13, "fps": 5.0, "frames_indices": [0, 6, 12]}]
    text = stock.apply_chat_template(messages, **options)
    expected = dict(stock(text=text, **decoded, return_tensors="pt")) | {"is_video": torch.tensor([False, True])}
    for ours in (
        processor.encode([{"messages": messages}]),
        processor(text=text, **decoded, return_tensors="pt"),
        processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options),
    ):
        torch.testing.assert_close(dict(ours), expected, atol=1e-5, rtol=0)


def render(processor, row):
    return processor.render(parse_conversation(row, SourceResolver("/")))


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({"video_fps": 2.0}, [0, 3, 6, 9, 12, 12]),
        ({"video_num_frames": 4}, [0, 4, 8, 12]),
        ({"video_max_frames": 2}, [0, 12]),
    ],
)
def test_video_is_sampled_by_rate_or_count_from_a_file_or_its_bytes(checkpoint, media, options, frames):
    processor, path = ow.AutoOmniProcessor.from_pretrained(checkpoint, **options), media / "silent.mp4"
    items = [
        render(processor, chat("<video>", "", videos=[each])).media[0].item for each in (str(path), path.read_bytes())
    ]
    assert [list(item.frames) for item in items] == [frames, frames]
    assert torch.equal(items[0].load(), items[1].load())


def test_audio_is_cut_only_on_request_and_then_counted(checkpoint, processor, media, monkeypatch, tmp_path):
    monkeypatch.setattr(processor_module.logger, "warning", (logged := []).append)
    row = chat("<audio><audio>", "Hiss.", audios=[str(media / each) for each in ("longer.wav", "short.wav")])
    ow.AutoOmniProcessor.from_pretrained(checkpoint, audio_max_seconds=2).save_pretrained(tmp_path)
    for each, frames, cut in ((processor, 910, 0), (type(processor).from_pretrained(tmp_path), 200, 7.1)):
        assert [placed.item.cut_seconds for placed in render(each, row).media] == pytest.approx([cut, 0])
        assert each.encode([row])["input_features_mask"].sum(1).tolist() == [frames, 37]
    assert logged == ["audio_max_seconds cut 1 clip(s), by 7.1 s in all"]


@pytest.mark.parametrize(
    ("option", "value"),
    [("audio_mel_bins", 80), ("video_temporal_patch_size", 3), ("video_fps", 0), ("audio_max_seconds", -1)],
)
def test_an_option_that_does_not_fit_is_an_error(checkpoint, option, value):
    with pytest.raises(ow.SetupError, match=option):
        ow.AutoOmniProcessor.from_pretrained(checkpoint, **{option: value})


def test_strips_fit_the_image_limit(processor, tmp_path):
    processor.limit_image_tokens(6)
    for size in ((1, 9000), (9000, 3), (500, 400)):
        Image.new("RGB", size).save(path := tmp_path / f"{size[0]}.png")
        (placed,) = render(processor, chat("<image>", "", images=[str(path)])).media
        assert 0 < placed.item.tokens == len(placed.item.load()) // 4 <= 6


def test_labels_start_where_each_generation_prompt_ends(processor):
    row = chat("Is <video> a tag?", "Yes, as <think> is.", "Why?", "So it is.")
    row["messages"] = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in row["messages"]]
    for turn, thought in zip(row["messages"][1::2], ("Dropped.", "Kept."), strict=True):
        turn["reasoning_content"] = thought
    sample = render(processor, row)
    runs = [[*run] for is_label, run in itertools.groupby(sample.labels, lambda label: label >= 0) if is_label]
    answers = ["Yes, as <think> is.<|im_end|>", "Kept.\n</think>\nSo it is.<|im_end|>"]
    assert [processor.decode(run) for run in runs] == answers
    assert processor.decode(sample.input_ids) == processor.apply_chat_template(
        [{**turn, "content": turn["content"][0]["text"]} for turn in row["messages"]]
    )

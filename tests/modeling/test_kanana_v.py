import json
import math
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import omniweave as ow
from tests import builders
from tests.helpers import one_batch
from tests.reference import reference_loss

CASES = ("one_image", "two_images", "thin_image", "two_turns", "text_only")


@pytest.fixture
def name():
    return "kanana_v"


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("case", CASES)
def test_matches_the_original_code(shared, case, attention):
    folder = shared / "standins/kanana_v"
    settings = json.loads((folder / "cases.json").read_text())[case]
    recorded = load_file(folder / "expected.safetensors").items()
    expected = {key.partition(".")[2]: value for key, value in recorded if key.startswith(f"{case}.")}
    processor = transformers.AutoProcessor.from_pretrained(folder / "checkpoint")
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder / "checkpoint", dtype=torch.float32, attn_implementation=attention
    )

    paths, prompts = [str(folder / each) for each in settings["images"]], settings["add_generation_prompt"]
    text = processor.apply_chat_template(settings["messages"], add_generation_prompt=prompts)
    called = processor(text=text, images=[Image.open(each) for each in paths], return_tensors="pt")
    encoded = processor.encode([{"messages": settings["messages"], "images": paths}], prompts)
    encoded.pop("labels", None)
    original_ids = expected["input_ids"].reshape(1, -1)
    for inputs in (called, encoded):
        assert torch.equal(inputs["input_ids"], original_ids.where(original_ids >= 0, model.config.image_token_id))
        if paths:
            assert torch.equal(inputs["image_grid_thw"], expected["vision_grid_thw"])
            torch.testing.assert_close(inputs["pixel_values"], expected["pixel_values"], rtol=0, atol=1e-6)
            features = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).last_hidden_state
            torch.testing.assert_close(features, expected["image_features"], rtol=0, atol=1e-4)
        for ids in (inputs["input_ids"], original_ids):
            for labels in (None, ids.clamp(min=0)):  # with labels, the packed path runs
                logits = model(**inputs | {"input_ids": ids}, labels=labels).logits[0, -16:]
                torch.testing.assert_close(logits, expected["last_logits"].reshape(16, -1), rtol=0, atol=1e-4)
        if prompts:
            generated = model.generate(**inputs, max_new_tokens=8, min_new_tokens=8, do_sample=False)
            assert generated[0, -8:].tolist() == expected["greedy_ids"].flatten().tolist()
    assert model.generation_config.use_cache


def test_the_published_config_builds_the_published_tensors(shared):
    folder = shared / "published/kanana-1.5-v-3b-instruct"
    with torch.device("meta"):
        model = ow.AutoOmniModel.from_config(ow.AutoOmniConfig.from_pretrained(folder))
    shapes = json.loads((folder / "tensor_shapes.json").read_text())
    assert {name: list(each.shape) for name, each in model.state_dict().items()} == shapes
    assert model.num_parameters() == 3_667_900_224
    assert model.config.text_config.rope_parameters["rope_theta"] == 8e6
    images = transformers.AutoImageProcessor.from_pretrained(folder)
    grids = {
        (480, 640): [34, 46],
        (1080, 1920): [58, 106],
        (100, 100): [20, 20],
        (3508, 2480): [94, 66],
        (10, 300): [4, 110],
    }
    for (height, width), grid in grids.items():
        assert images(Image.new("RGB", (width, height)))["image_grid_thw"][0].tolist() == [1, *grid]
        assert images.get_number_of_image_patches(height, width) == math.prod(grid)


def test_a_save_of_the_published_layout_needs_no_remote_code_and_keeps_the_notice(shared, tmp_path):
    source = shutil.copytree(
        shared / "standins/kanana_v/checkpoint", tmp_path / "source", copy_function=shutil.copyfile
    )
    source.chmod(0o755)
    (source / "Notice").write_text("Powered by Kanana")
    ow.AutoOmniModel.from_pretrained(source).save_pretrained(saved := tmp_path / "saved")
    assert (saved / "Notice").read_text() == "Powered by Kanana"
    assert not any("auto_map" in each.read_text() for each in saved.glob("*.json"))
    assert load_file(saved / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    messages = [{"role": "user", "content": "안녕"}]
    original, again = (transformers.AutoProcessor.from_pretrained(each) for each in (source, saved))
    assert again.apply_chat_template(messages, tokenize=True) == original.apply_chat_template(messages, tokenize=True)
    assert again.image_processor.size == original.image_processor.size
    assert transformers.AutoTokenizer.from_pretrained(source).eos_token_id == 509


def test_works_in_the_pipeline(model, checkpoint, processor, media):
    image = str(media / "wide.png")
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]}],
        [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
    ]
    pipe = transformers.pipeline("image-text-to-text", checkpoint, device="cpu")
    for chat in chats:
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        expected = processor.decode(model.generate(**inputs, max_new_tokens=5)[0, -5:], skip_special_tokens=True)
        (result,) = pipe(text=chat, max_new_tokens=5, return_full_text=False, generate_kwargs={"do_sample": False})
        assert result["generated_text"] == expected


def test_beam_search_repeats_each_prompts_images(model, processor, rows):
    prompts = [row | {"messages": row["messages"][:1]} for row in rows[2:4]]
    prompts[1]["images"] = prompts[1]["images"][:2]
    together = model.generate(**processor.encode(prompts), num_beams=2, max_new_tokens=3, min_new_tokens=3)
    for prompt, tokens in zip(prompts, together, strict=True):
        alone = model.generate(**processor.encode([prompt]), num_beams=2, max_new_tokens=3, min_new_tokens=3)
        assert torch.equal(alone[0, -3:], tokens[-3:])


@pytest.mark.parametrize(
    "projector", [{"depth": 0}, {"depth": 1, "mlp_depth": 1}, {"depth": 3, "prenorm": True}, {"pos_emb": False}]
)
def test_abstractor_variants_save_load_and_train(projector, rows, tmp_path):
    checkpoint = builders.write_checkpoint("kanana_v", tmp_path, projector=projector)
    model, processor = ow.AutoOmniModel.from_pretrained(checkpoint), ow.AutoOmniProcessor.from_pretrained(checkpoint)
    depth = projector.get("depth", 2)
    assert model.abstractor.readout[0].in_features == (16 if depth else 4 * 32)
    assert len(model.abstractor.net[0]) == len(model.abstractor.net[2]) == depth
    loss = model.train()(**one_batch(processor, rows)[0]).loss
    loss.backward()
    torch.testing.assert_close(loss, reference_loss(model, processor, rows))
    assert all(each.grad.any() for each in model.abstractor.parameters())


@pytest.mark.parametrize(("index", "blocks"), [(-1, 2), (2, 2), (-2, 1), (1, 1), (0, 0), (-3, 0)])
def test_feature_layer_index_picks_a_hidden_state(model, checkpoint, processor, rows, index, blocks):
    states = []
    for module in (model.vision_model.patch_embed, *model.vision_model.blocks):
        module.register_forward_hook(lambda _, __, output: states.append(output))
    inputs = processor.encode(rows[1:2])
    images = inputs["pixel_values"], inputs["image_grid_thw"]
    model.get_image_features(*images)
    config = ow.AutoOmniConfig.from_pretrained(checkpoint)
    config.projector_config.feature_layer_index = index
    chosen = ow.AutoOmniModel.from_pretrained(checkpoint, config=config)
    expected = model.abstractor(states[blocks], [tuple(images[1][0].tolist())])
    torch.testing.assert_close(chosen.get_image_features(*images).last_hidden_state, expected)
    assert len(chosen.unused_modules()) == 2 - blocks


def test_an_old_position_table_loses_its_class_entry(model, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "old")
    weights = load_file(folder / "model.safetensors")
    weights["abstractor.pos_emb"] = torch.cat([torch.ones(1, 1, 32), weights["abstractor.pos_emb"]], 1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert torch.equal(ow.AutoOmniModel.from_pretrained(folder).abstractor.pos_emb, model.abstractor.pos_emb)


@pytest.mark.parametrize("other", [2, 5])
def test_pixels_may_be_stacked_on_a_batch_axis(model, processor, rows, other):
    inputs = processor.encode([rows[1], rows[other]], add_generation_prompt=False)
    images = inputs["pixel_values"].split(inputs["image_grid_thw"].prod(-1).tolist())
    stacked = inputs | {"pixel_values": torch.nn.utils.rnn.pad_sequence(images, batch_first=True)}
    for changes in ({}, {"image_grid_thw": inputs["image_grid_thw"][:, None]}, {"labels": None}):
        torch.testing.assert_close(model(**stacked | changes).logits, model(**inputs | changes).logits)

import json

import pytest
import torch
import transformers
from peft import get_peft_model
from safetensors.torch import load_file

import omniweave as ow
from tests import builders
from tests.helpers import one_batch
from tests.modeling.test_contract import assert_matches_reference
from tests.reference import assert_same_tensors, load_reference, wake_adapters


@pytest.fixture
def name():
    return "qwen3_omni"


def test_the_published_config_builds_the_published_tensors(shared):
    folder = shared / "published/Qwen3-Omni-30B-A3B-Instruct"
    with torch.device("meta"):
        model = ow.AutoOmniModel.from_config(ow.AutoOmniConfig.from_pretrained(folder))
    names = {key for name, each in model.state_dict().items() for key in model.published_views(name, each)}
    assert names == json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys()
    assert model.num_parameters() == 35_259_818_545
    config = ow.lora_config(model)
    assert (len(config.target_modules), len(config.target_parameters)) == (48 * 4, 48 * 2)


def test_the_standin_equals_stock_and_its_save_reloads_there(qwen_standin, rows, tmp_path):
    model = ow.AutoOmniModel.from_pretrained(qwen_standin, dtype=torch.float32)
    processor = ow.AutoOmniProcessor.from_pretrained(qwen_standin, video_min_tokens=8, video_max_tokens=16)
    assert_matches_reference(model, load_reference(qwen_standin), processor, rows, one_batch(processor, rows)[0])

    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(f"{qwen_standin}/model.safetensors").keys()
    stock, info = transformers.AutoModelForMultimodalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(stock) is transformers.Qwen3OmniMoeForConditionalGeneration
    assert not any(info.values())
    assert_same_tensors(stock.state_dict(), model.state_dict(), tolerance=0)
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path)) is transformers.Qwen3OmniMoeProcessor


def test_a_checkpoint_may_have_no_talker(model, processor, rows, tmp_path):
    batch, _ = one_batch(processor, rows)
    expected = model(**batch).loss
    model.disable_talker()
    model.save_pretrained(tmp_path)
    thinker_only = ow.AutoOmniModel.from_pretrained(tmp_path)
    assert not thinker_only.has_talker
    torch.testing.assert_close(thinker_only(**batch).loss, expected)
    assert thinker_only.generate(**processor.encode([rows[0]["messages"][:1]]), max_new_tokens=2).ndim == 2


def test_a_model_built_from_its_config_saves_the_published_names(checkpoint, tmp_path):
    ow.AutoOmniModel.from_config(ow.AutoOmniConfig.from_pretrained(checkpoint)).save_pretrained(tmp_path)
    names = load_file(tmp_path / "model.safetensors").keys()
    assert {"thinker.model.layers.0.mlp.experts.11.up_proj.weight", "thinker.visual.merger_list.1.ln_q.bias"} <= names


def test_a_silent_video_beside_one_with_sound_keeps_its_positions(model, processor, media):
    def video(file):
        return {"type": "video", "video": str(media / file), "use_audio_in_video": True}

    rows = [builders.chat([video(each)], "Seen.") for each in ("silent.mp4", "loud.mp4")]
    together = processor.encode(rows, add_generation_prompt=False, padding_side="right")
    logits = model(**together | {"labels": None}).logits
    for row, own in zip(rows, logits, strict=True):
        alone = model(**processor.encode([row], add_generation_prompt=False)).logits[0]
        torch.testing.assert_close(own[: len(alone)], alone, rtol=0, atol=1e-4)


def test_the_balance_loss_is_off_unless_asked_for(model, checkpoint, processor, rows):
    batch, _ = one_batch(processor, rows)
    plain, asked = model(**batch), model(**batch, output_router_logits=True)
    assert plain.aux_loss is None
    torch.testing.assert_close(asked.loss, plain.loss + 0.5 * asked.aux_loss)
    configured = ow.AutoOmniModel.from_pretrained(checkpoint, output_router_logits=True)
    torch.testing.assert_close(configured(**batch).loss, asked.loss)


def test_stock_models_in_the_process_are_untouched(model, checkpoint):
    stock = transformers.AutoModelForMultimodalLM.from_pretrained(checkpoint)
    assert not any(type(each).__module__.startswith("omniweave") for each in stock.modules())
    assert stock.config.get_text_config()._experts_implementation != "omniweave"
    assert model.decoder.config._experts_implementation == "omniweave"


def test_an_adapter_tuned_without_the_talker_loads_on_the_whole_model(checkpoint, processor, rows, tmp_path):
    thinker_only = ow.AutoOmniModel.from_pretrained(checkpoint, enable_audio_output=False)
    adapted = wake_adapters(get_peft_model(thinker_only, ow.lora_config(thinker_only, target_modules=["o_proj"])))
    adapted.save_pretrained(tmp_path)
    whole, (batch, _) = ow.AutoOmniModel.from_pretrained(tmp_path), one_batch(processor, rows)
    assert whole.has_talker
    torch.testing.assert_close(whole(**batch).loss, adapted(**batch).loss)


def test_speech_is_generated_as_stock_generates_it(qwen_standin):
    model, stock = ow.AutoOmniModel.from_pretrained(qwen_standin, dtype=torch.float32), load_reference(qwen_standin)
    inputs = ow.AutoOmniProcessor.from_pretrained(qwen_standin).encode([builders.chat("Say hello.")])
    limits = {"thinker_max_new_tokens": 6, "talker_max_new_tokens": 4, "talker_do_sample": False}
    torch.testing.assert_close(
        model.generate(**inputs, **limits), stock.generate(**inputs, **limits), rtol=0, atol=1e-4
    )

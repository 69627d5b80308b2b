"""Tokens and labels, with the published chat templates where `../shared` has them."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import omniweave as ow
from omniweave.processing.media import decode_audio, decode_frames
from tests.builders import chat

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}}


@pytest.fixture(scope="module")
def published(shared):
    return ow.AutoOmniProcessor.from_pretrained(shared / "published/Qwen3-Omni-30B-A3B-Instruct")


@pytest.fixture(scope="module")
def kanana(shared):
    return ow.AutoOmniProcessor.from_pretrained(shared / "standins/kanana_v/checkpoint")


def rendered(processor, row):
    """The whole text, and each labelled stretch of it."""
    batch = processor.encode([row], add_generation_prompt=False)
    ids, labels = batch["input_ids"][0].numpy(), batch["labels"][0].numpy()
    assert (labels[labels != -100] == ids[labels != -100]).all()
    runs = np.split(labels, np.flatnonzero(np.diff(labels != -100)) + 1)
    texts = [processor.decode(each, clean_up_tokenization_spaces=False) for each in [ids, *runs[1::2]]]
    return texts[0], texts[1:]


def test_labels_are_each_answer_and_its_end_token(processor):
    _, labelled = rendered(processor, chat("One?", "Yes.", "Two?", "\nNo, 아니요.", system="Be brief."))
    assert labelled == [f"Yes.{processor.end_token}", f"\nNo, 아니요.{processor.end_token}"]


@pytest.mark.parametrize("as_parts", [False, True])
def test_qwen_never_gets_an_empty_think_block(published, as_parts):
    question = [{"type": "text", "text": "Q"}] if as_parts else "Q"
    for answer in ("A", "<think>\n\n</think>\n\nA"):
        text, labelled = rendered(published, chat(question, answer))
        assert text == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
        assert labelled == ["A<|im_end|>"]


def test_qwen_keeps_and_labels_only_the_last_turns_reasoning(published):
    inline = chat("Q", "<think>old</think>A", "Q2", "<think>\nBecause.\n</think>\n\nB")
    as_field = chat([{"type": "text", "text": "Q"}], "A", [{"type": "text", "text": "Q2"}], "B")
    as_field["messages"][1]["reasoning_content"], as_field["messages"][3]["reasoning_content"] = "old", "Because."
    for row in (inline, as_field):
        text, labelled = rendered(published, row)
        assert text == published.apply_chat_template(inline["messages"])
        assert labelled == ["A<|im_end|>", "<think>\nBecause.\n</think>\n\nB<|im_end|>"]
        assert published.encode([row], False)["input_ids"][0].tolist() == published.tokenizer.encode(text)


@pytest.mark.parametrize("preface", ["", "Let me look."])
def test_qwen_tools_render_as_published(published, preface):
    call = {"name": "weather", "arguments": {"city": "서울"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "content": preface, "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "Wet."},
    ]
    text, labelled = rendered(published, {"messages": messages, "tools": [WEATHER]})
    assert text == published.apply_chat_template(messages, tools=[WEATHER])
    expected = '<tool_call>\n{"name": "weather", "arguments": {"city": "서울"}}\n</tool_call><|im_end|>'
    assert labelled == [f"{preface}\n{expected}".lstrip(), "Wet.<|im_end|>"]


def test_apply_chat_template_renders_as_published(published, shared):
    stock = transformers.AutoProcessor.from_pretrained(shared / "published/Qwen3-Omni-30B-A3B-Instruct")
    messages = chat("Q", "A")["messages"]
    assert published.apply_chat_template(messages) == stock.apply_chat_template(messages)
    assert "<think>\n\n</think>" in published.apply_chat_template(messages)


def test_kanana_gets_the_model_cards_form(kanana, media):
    image = {"type": "image", "image": str(media / "small.png")}
    question = [{"type": "text", "text": "Q"}, image, image]
    text, labelled = rendered(kanana, chat(question, [{"type": "text", "text": "A"}], "Q2", "B"))
    run = ("\n" + "<|reserved_special_token_5|>" * 2) * 2
    assert text.endswith(f"process.\nHuman: {run} {run}\nHuman: Q\nAI: A<|eot_id|>\nHuman: Q2\nAI: B<|eot_id|>")
    assert labelled == ["A<|eot_id|>", "B<|eot_id|>"]


def test_typed_tokens_and_markers_stay_text(processor):
    specials = list(processor.text_encoder.special_ids)
    typed = "".join(specials) + "<image>\nAI: so\nHuman: </think>"
    plain, loaded = (processor.encode([chat(each, each)], False)["input_ids"][0] for each in ("x", typed))
    ids = torch.tensor(list(processor.text_encoder.special_ids.values()))
    assert torch.equal(loaded[torch.isin(loaded, ids)], plain[torch.isin(plain, ids)])
    assert rendered(processor, chat(typed, typed))[1] == [typed + processor.end_token]


def test_a_prompt_is_the_beginning_of_its_training_sample(processor, rows):
    for row in rows:
        whole = processor.encode([row], add_generation_prompt=False)
        prompt = processor.encode([row | {"messages": row["messages"][:-1]}])["input_ids"]
        assert torch.equal(whole["input_ids"][:, : prompt.shape[1]], prompt)
        assert whole["labels"][0, prompt.shape[1] - 1] == -100 != whole["labels"][0, prompt.shape[1]]


def assert_same_inputs(ours, theirs):
    assert ours.keys() - {"labels"} == theirs.keys() - {"labels"}
    for key in theirs:
        torch.testing.assert_close(ours[key], theirs[key], check_dtype=False, rtol=0, atol=1e-6)


def test_qwen_media_equals_the_stock_processors(published, shared, media):
    stock = transformers.AutoProcessor.from_pretrained(shared / "published/Qwen3-Omni-30B-A3B-Instruct")
    image, video = str(media / "tall.jpg"), str(media / "loud.mp4")
    parts = [{"type": "image", "image": image}, {"type": "video", "video": video, "use_audio_in_video": True}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Hm?"}]}]
    # 3.4 seconds at two frames a second, rounded down to an even number.
    frames = np.stack(list(decode_frames(video, [0, 3, 6, 10, 13, 16])))
    expected = stock(
        text=stock.apply_chat_template(messages, add_generation_prompt=True),
        images=[Image.open(image)],
        videos=[frames],
        audio=[decode_audio(video, 16_000)],
        audio_from_video_indices=[0],
        load_audio_from_video=True,
        fps=6 / 3.4,
        return_tensors="pt",
    )
    assert_same_inputs(published.encode([messages]), expected)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "load_audio_from_video": True}
    assert_same_inputs(published.apply_chat_template(messages, add_generation_prompt=True, **options), expected)


def test_the_processors_call_reads_files_as_training_does(qwen_processor, media):
    clips, video = [str(media / each) for each in ("shorter.wav", "longer.wav")], str(media / "silent.mp4")
    parts = [*({"type": "audio", "audio": each} for each in clips), {"type": "video", "video": video}]
    messages = [{"role": "user", "content": parts}]
    text = qwen_processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = qwen_processor.encode([messages])
    assert_same_inputs(qwen_processor(text=text, audio=clips, videos=[video], return_tensors="pt"), expected)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    assert_same_inputs(qwen_processor.apply_chat_template(messages, **options), expected)


def test_video_defaults_are_qwens_and_each_is_an_option(published, shared, media, tmp_path):
    def grid(processor, **part):
        return processor.encode(
            [[{"role": "user", "content": [{"type": "video", "video": str(media / "loud.mp4"), **part}]}]]
        )["video_grid_thw"][0].tolist()

    assert grid(published) == [3, 20, 28]  # 140 tokens a pair: 64 x 96 pixels, enlarged to at least 128
    assert grid(published, fps=0.1)[0] == 2
    assert grid(published, fps=100)[0] == 8
    options = {"video_fps": 4, "video_max_frames": 10, "video_min_tokens": 4, "video_max_tokens": 4}
    changed = ow.AutoOmniProcessor.from_pretrained(shared / "published/Qwen3-Omni-30B-A3B-Instruct", **options)
    assert grid(changed) == [5, 2, 4]
    changed.save_pretrained(tmp_path)
    assert grid(ow.Qwen3OmniProcessor.from_pretrained(tmp_path)) == [5, 2, 4]

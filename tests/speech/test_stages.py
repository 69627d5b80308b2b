import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import omniweave as ow
from omniweave import Code2Wav, Talker, Thinker
from tests.speech.builders import gather, random_codes
from tests.speech.test_stream import assert_same_sound


def with_only(stage, checkpoint, folder):
    shutil.copytree(checkpoint, folder)
    weights = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in weights.items() if name.startswith(stage)}, folder / "model.safetensors")
    return folder


def test_stages_loaded_alone_give_the_whole_models_reply(checkpoint, speaker, processor, prompts, tmp_path):
    thinker, talker, code2wav = (
        stage.from_pretrained(with_only(name, checkpoint, tmp_path / name), device_map="cpu")
        for stage, name in ((Thinker, "thinker"), (Talker, "talker"), (Code2Wav, "code2wav"))
    )
    inputs = processor.encode([prompts["text"], prompts["everything"]])
    events = list(speaker.stream(**inputs, max_new_tokens=4, talker_max_new_tokens=9, speaker="aiden", seed=5))
    ids, states = thinker(**inputs, max_new_tokens=4)
    codes = talker(states, speaker="aiden", seed=5, max_new_tokens=9)
    for row, sound in enumerate(code2wav(codes)):
        text, expected_codes, audio = gather(events, row)
        assert (ids[row, -4:].tolist(), codes[row].tolist()) == (text.tolist(), expected_codes.tolist())
        assert_same_sound(sound, audio)
    with pytest.raises(ow.SetupError, match=r"lacks .* of the talker's weights"):
        Talker.from_pretrained(tmp_path / "code2wav")
    with pytest.raises(ow.SetupError, match="not a Qwen3-Omni checkpoint"):
        Talker.from_pretrained(tmp_path)


def test_a_stage_of_a_whole_checkpoint_holds_only_its_weights_in_its_own_dtype(checkpoint, speaker, hello):
    talker = Talker.from_pretrained(checkpoint, dtype=torch.bfloat16)
    assert talker.model.state_dict().keys() == speaker.talker.state_dict().keys()
    (codes,) = talker(Thinker(speaker)(**hello, max_new_tokens=3)[1], talker_max_new_tokens=4)
    assert codes.shape == (16, 3)


@torch.no_grad()
def test_rows_of_different_lengths_decode_as_each_alone(speaker, stock):
    rows = [random_codes(frames, frames) for frames in (3, 107, 1, 20)]
    expected = [stock.code2wav(row[None])[0, 0] for row in rows]
    code2wav = Code2Wav(speaker.code2wav)
    for sound, whole in zip(code2wav(rows), expected, strict=True):
        assert_same_sound(sound, whole)
    for sound, whole, frames in zip(code2wav(rows, [2, 100, 0, 5]), expected, (1, 7, 1, 15), strict=True):
        assert_same_sound(sound, whole[-frames * 1920 :])

    state = code2wav.start()
    chunks = [state.decode([row[:, start:end] for row in rows]) for start, end in ((0, 2), (2, 11), (11, 107))]
    for pieces, whole in zip(zip(*chunks, strict=True), expected, strict=True):
        assert_same_sound(torch.cat(pieces), whole)
    with pytest.raises(ow.DataError, match="cannot go on"):
        state.decode(rows)


def test_a_chunk_costs_the_same_however_many_came_before(speaker):
    def cost_after(frames):
        state.decode([random_codes(frames)])
        with FlopCounterMode(display=False) as counter:
            state.decode([random_codes(2)])
        held = [*state.tails.values(), *(layer.keys for layer in state.cache.layers)]
        return counter.get_total_flops(), sum(each.numel() for each in held)

    state = Code2Wav(speaker.code2wav).start()
    assert cost_after(80) == cost_after(50)


@pytest.mark.parametrize("codes", [random_codes(3).T, random_codes(3) + 2048, random_codes(3).float()])
def test_bad_codes_are_refused(speaker, codes):
    with pytest.raises(ow.DataError, match="codes must be"):
        Code2Wav(speaker.code2wav)([codes])

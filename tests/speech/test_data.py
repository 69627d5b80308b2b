import numpy as np
import pytest
import torch
from transformers import MimiConfig, MimiModel

import omniweave as ow
from omniweave.processing.conversation import Speech
from omniweave.processing.loading import Rows
from omniweave.processing.media import decode_audio, encode_wav
from omniweave.processing.qwen3_omni.codec import SpeechCodes
from omniweave.processing.qwen3_omni.codec_check import check_codec
from tests.builders import chat, write_jsonl
from tests.helpers import one_batch
from tests.speech.builders import random_codes, spoken

CODES = random_codes(3, 3)


def answer(content, **more):
    return {"messages": [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": content, **more}]}


def test_every_way_to_give_speech_has_one_stored_form(media, tmp_path):
    clip, text = str(media / "short.wav"), {"type": "text", "text": "Hi."}
    clips = [
        answer("Hi. <audio>", speaker="Aiden") | {"audios": [clip]},
        answer([{"type": "audio", "audio": clip, "speaker": "aiden"}, text]),
    ]
    codes = [answer(spoken("Hi.", 3)), answer("Hi.", codes=CODES.tolist()), answer([text, {"codes": CODES.tolist()}])]
    stored = ow.load_conversations(write_jsonl(tmp_path / "rows.jsonl", clips + codes))
    turns = [row.turns[1] for _, row in Rows(stored).read(range(5))]
    assert {turn.parts for turn in turns} == {("Hi.",)}
    expected = [Speech(clip, (), "aiden")] * 2 + [Speech(None, tuple(map(tuple, CODES.tolist())))] * 3
    assert [turn.speech for turn in turns] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (answer("", codes=CODES), "needs its words"),
        (answer(spoken("Hi.", 3), codes=CODES), "at most one"),
        (answer("Hi.", codes=CODES.T), "must be 16 lists"),
        (answer("Hi.", codes=CODES + 2048), "below 2048"),
        (answer("Hi.", codes=[[1, 2], [3]]), "all of one length"),
        (answer("Hi.", codes=CODES / 2), "whole numbers"),
        (answer("Hi.<audio>") | {"audios": ["absent.wav"]}, "absent.wav"),
        (answer("Hi.", codes=random_codes(99)), "more than max_length=100"),
        (chat(spoken("Hi.", 3), "Hello."), "speech of an assistant turn"),
    ],
)
def test_bad_speech_is_named_with_its_row(processor, row, message):
    with pytest.raises(ow.DataError, match=f"row 1: .*{message}"):
        ow.PackingCallback(processor, 100).pack([row])


def test_a_model_that_cannot_speak_refuses_speech(checkpoints):
    packing = ow.PackingCallback(ow.AutoOmniProcessor.from_pretrained(checkpoints["kanana_v"]))
    with pytest.raises(ow.DataError, match="does not speak"):
        packing.pack([answer("Hi.", codes=CODES)])


def test_mimi_encodes_each_clip_alone_in_whole_frames(processor, media, tmp_path):
    sizes = {
        "hidden_size": 16,
        "num_filters": 2,
        "num_hidden_layers": 1,
        "intermediate_size": 16,
        "upsample_groups": 16,
    }
    sizes |= {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 18}
    torch.manual_seed(0)
    mimi = MimiModel(MimiConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)).eval()
    for name, buffer in mimi.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_(std=0.05)
    mimi.save_pretrained(tmp_path)
    rows = [answer("Hi.<audio>") | {"audios": [str(media / name)]} for name in ("short.wav", "long.wav")]
    batch, rows = one_batch(processor, rows, speech_encoder=tmp_path)
    for turn, row in zip(batch["layout"].speech, rows, strict=True):
        samples = torch.from_numpy(decode_audio(row["audios"][0], 24_000))
        samples = torch.nn.functional.pad(samples, (0, -len(samples) % 1920))
        assert turn.codes.tolist() == mimi.encode(samples[None, None]).audio_codes[0, :16].tolist()
        assert len(np.unique(turn.codes)) > 4
    assert SpeechCodes().encoder.path == "kyutai/mimi"


def test_codes_are_cached_by_content_and_encoder(tmp_path):
    calls, clip = [], tmp_path / "clip.wav"

    def encode(name, seconds):
        def encoder(samples):
            calls.append(name)
            return random_codes(len(samples) // 1920, len(calls))

        encoder.name = name and f"{tmp_path} {name}"
        clip.write_bytes(encode_wav(np.ones(int(8000 * seconds)), 8000))
        return SpeechCodes(encoder)(Speech(str(clip))).tolist()

    assert encode("first", 0.3) == encode("first", 0.3) != encode("second", 0.3)
    assert len(encode("first", 0.5)[0]) == 7
    assert encode(None, 0.3) != encode(None, 0.3)
    assert calls == ["first", "second", "first", None, None]
    with pytest.raises(ow.SetupError, match=r"must return \(16, 4\)"):
        SpeechCodes(lambda samples: random_codes(5))(Speech(str(clip)))


def test_the_codec_check_tells_a_decoder_that_fits_from_one_that_does_not():
    """A codec of tones: a frame's first code is its pitch."""

    def decode(codes):
        return np.sin(2 * np.pi * np.cumsum(np.repeat(12.5 * codes[0], 1920)) / 24_000).astype(np.float32)

    def encode(samples):
        return np.abs(np.fft.rfft(samples.reshape(-1, 1920))).argmax(1)[None].repeat(16, 0)

    clip = encode_wav(decode(np.random.default_rng(0).integers(10, 300, (1, 50))), 24_000)
    assert check_codec(clip, SpeechCodes(encode), lambda codes: decode(codes)[555:]).matches
    assert not check_codec(clip, SpeechCodes(encode), lambda codes: decode(codes * 37 % 300)).matches

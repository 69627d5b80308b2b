import asyncio

import numpy as np
import pytest
import torch

import omniweave as ow
from tests.speech.builders import GREEDY, gather
from tests.speech.test_stream import assert_same_sound


def listen(model, processor, chunks, is_over=lambda: True, **options):
    async def microphone():
        for chunk in chunks:
            yield chunk
            await asyncio.sleep(0)
        for _ in range(3000):  # the sound came faster than a microphone gives it
            if is_over():
                break
            yield chunks[0][:0]
            await asyncio.sleep(0.01)

    async def reply():
        return [event async for event in model.stream_live(microphone(), processor, **options)]

    return asyncio.run(reply())


@pytest.mark.parametrize(("rate", "seconds", "louder"), [(16_000, 20.5, False), (48_000, 16.5, True)])
def test_a_live_recording_gets_the_reply_of_the_whole_one(model, processor, prompts, rate, seconds, louder):
    samples = np.random.default_rng(0).normal(0, 30, int(rate * seconds))
    samples[rate : 2 * rate] = 0  # silence lies on the floor, which the loudest sound sets
    samples[-rate // 4 :] *= 100 if louder else 0.5
    samples[:rate] *= 2
    samples, history = samples.astype(np.int16), [*prompts["audio"], {"role": "assistant", "content": "A hiss."}]
    turn = [{"type": "audio", "audio": {"array": samples, "sampling_rate": rate}}, {"type": "text", "text": "Well?"}]
    inputs = processor.encode([[*history, {"role": "user", "content": turn}]])
    read, encoded = [], []
    model.decoder.layers[0].register_forward_pre_hook(lambda _, arguments: read.append(arguments[0]))
    expected = gather(list(model.stream(**inputs, **GREEDY)))
    whole_prompt = read[0]

    def is_over():
        encoded.extend(["end"] if len(encoded) >= 2 - louder else [])
        return "end" in encoded

    read.clear()
    model.thinker.model.audio_tower.register_forward_pre_hook(lambda _, mels: encoded.append(mels[0].shape[1]))
    chunks = np.split(samples, range(rate // 50, len(samples), rate // 50))
    options = {"sampling_rate": rate, "history": history, "prompt": "Well?"}
    text, codes, audio = gather(listen(model, processor, chunks, is_over, **options, **GREEDY))
    torch.testing.assert_close(read[0], whole_prompt, rtol=0, atol=1e-4)
    assert (text.tolist(), codes.tolist()) == (expected[0].tolist(), expected[1].tolist())
    assert_same_sound(audio, expected[2])
    if not louder:
        assert encoded == [800, 800, "end", 263, 450]  # afterwards, only the earlier turn and the last window


def test_a_bad_recording_or_voice_is_refused(speaker, processor):
    with pytest.raises(ow.SetupError, match="no voice"):
        listen(speaker, processor, None, speaker="Bob")
    with pytest.raises(ow.DataError, match="a chunk must be"):
        listen(speaker, processor, [b"bytes"])

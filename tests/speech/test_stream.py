import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from accelerate import dispatch_model
from peft import get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig, TopKLogitsWarper, TopPLogitsWarper

import omniweave as ow
from omniweave.modeling.qwen3_omni.speech import decoders, steps
from omniweave.modeling.qwen3_omni.speech.sampling import Rules, choose_residual
from tests.reference import wake_adapters
from tests.speech.builders import END, GREEDY, gather, load_stock, stock_reply


def assert_same_sound(actual, expected):
    assert 0.02 < expected.std() < 0.5
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def assert_streams_as_stock(model, stock, inputs, **options):
    ids, codes, sound = stock_reply(stock, inputs, **options)
    text, our_codes, audio = gather(list(model.stream(**inputs, **GREEDY | options)))
    assert text.tolist() == ids[0, inputs["input_ids"].shape[1] :].tolist()
    assert our_codes.tolist() == codes.tolist()
    assert_same_sound(audio, sound[0, 0])


@pytest.mark.parametrize("prompt", ["text", "history", "audio", "everything"])
def test_text_codes_and_sound_equal_stock(speaker, stock, processor, prompts, prompt):
    assert_streams_as_stock(speaker, stock, processor.encode([prompts[prompt]]), speaker="Chelsie")


def test_a_reply_that_the_prompt_begins_is_spoken_from_its_start(speaker, stock, hello):
    ids = torch.cat([hello["input_ids"], torch.tensor([[70, 80]])], 1)
    assert_streams_as_stock(speaker, stock, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def test_generates_arguments_reach_their_stage(speaker, stock, hello):
    first = stock_reply(stock, hello)[1][0, 0].item()
    banned = [first, *(code for code in range(2048, 3072) if code != END)]
    options = {"repetition_penalty": 0.3, "talker_repetition_penalty": 0.3, "talker_suppress_tokens": banned}
    assert_streams_as_stock(speaker, stock, hello, **options)
    ids, sound = speaker.generate(**hello, max_new_tokens=3, talker_max_new_tokens=3)
    assert (ids.shape[1] - hello["input_ids"].shape[1], sound.shape) == (3, (1, 1, 2 * 1920 - 555))


@pytest.fixture(scope="module")
def long_reply(stock, processor, prompts):
    return stock_reply(stock, processor.encode([prompts["text"]]), talker_max_new_tokens=86, talker_min_new_tokens=86)


@pytest.mark.parametrize("frames", [1, 10, 25])
def test_chunks_add_up_to_one_decode_beyond_the_window(speaker, hello, long_reply, frames, monkeypatch):
    monkeypatch.setattr(decoders, "_SMALLEST_CAPACITY", 32)  # so that the cache grows twice
    limits = GREEDY | {"talker_max_new_tokens": 86, "talker_min_new_tokens": 86}
    events = list(speaker.stream(**hello, **limits, chunk_frames=frames, first_chunk_frames=frames))
    _, codes, audio = gather(events)
    assert {event.codes.shape[1] for event in events if event.codes is not None} == {frames, 85 % frames or frames}
    assert codes.tolist() == long_reply[1].tolist()
    assert_same_sound(audio, long_reply[2][0, 0])


def test_sound_starts_on_the_first_word_and_chunks_double(speaker, hello):
    events = list(speaker.stream(**hello, **GREEDY | {"talker_max_new_tokens": 30}))
    assert [(event.text_ids is None, event.audio is None) for event in events[:2]] == [(False, True), (True, False)]
    assert [event.codes.shape[1] for event in events if event.audio is not None] == [1, 2, 4, 8, 10, 4]


def test_each_row_of_a_batch_equals_its_single_run(speaker, processor, prompts):
    rows, voices = list(prompts.values()), ["ethan", "aiden", "chelsie", "ethan"]
    plain = list(speaker.stream(**processor.encode(rows), **GREEDY, speaker=voices))
    # Rows end at different times, in text and in speech.
    ends = {"eos_token_id": gather(plain, 1)[0][2].item(), "talker_eos_token_id": gather(plain, 2)[1][0, 4].item()}
    for options in (GREEDY | ends, GREEDY | {"do_sample": True, "talker_do_sample": True}):
        ids, sounds = speaker.generate(**processor.encode(rows), **options, speaker=voices, seed=7)
        lengths = set()
        for number, row in enumerate(rows):
            events = speaker.stream(**processor.encode([row]), **options, speaker=voices[number], seed=7 + number)
            text, _, audio = gather(list(events))
            assert ids[number, -6:][: len(text)].tolist() == text.tolist()
            assert_same_sound(sounds[number], audio)
            lengths.add((len(text), len(audio)))
        assert len(lengths) >= (1 if options.get("do_sample") else 3)


def test_sampling_follows_the_seed(speaker, hello):
    def reply(global_seed, **options):
        torch.manual_seed(global_seed)
        return speaker.generate(**hello, do_sample=True, max_new_tokens=5, talker_max_new_tokens=4, **options)

    torch.testing.assert_close(reply(0), reply(0), rtol=0, atol=0)
    assert all(not torch.equal(first, second) for first, second in zip(reply(0), reply(1), strict=True))
    assert torch.equal(reply(0, seed=3)[0], reply(1, seed=3, return_audio=False))


def test_residual_codes_are_drawn_as_transformers_draws_them():
    logits = torch.randn(1, 2048, generator=torch.Generator().manual_seed(0)) * 2
    expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(50)(None, logits)).softmax(-1)[0]
    drawn = choose_residual(logits.expand(2000, -1), (torch.arange(2000)[:, None] + 0.5) / 2000)
    torch.testing.assert_close(drawn[:, 0].bincount(minlength=2048) / 2000, expected, rtol=0, atol=1e-3)


def test_tokens_are_drawn_by_their_probabilities(speaker, hello):
    logits = torch.tensor([2.0, -1.0, 1.0, 0.5, -3.0])
    rules = Rules.of(speaker.thinker, **hello, do_sample=True, temperature=0.5, top_k=3, max_new_tokens=1)
    even = SimpleNamespace(roll=lambda *_: torch.arange(2000)[:, None] / 2000)
    drawn = rules.choose(torch.zeros(2000, 1, dtype=torch.long), logits.expand(2000, -1), even)
    expected = (2 * logits).masked_fill(logits < 0, -torch.inf).softmax(0)
    torch.testing.assert_close(drawn.bincount(minlength=5) / 2000, expected, rtol=0, atol=1e-3)


def test_the_end_code_ends_speech_and_an_empty_reply_has_none(model, hello):
    assert model.generate(**hello, max_new_tokens=1)[1].shape == (1, 1, 0)
    calls = []

    def end_at_the_fourth(module, inputs, logits):
        calls.append(None)
        return logits.index_fill(1, torch.tensor([END]), 1e4 if len(calls) == 4 else -1e4)

    model.talker.codec_head.register_forward_hook(end_at_the_fourth)
    text, codes, _ = gather(list(model.stream(**hello, **GREEDY)))
    assert (len(text), codes.shape[1]) == (6, 3)


def test_closing_stops_the_work_and_frees_it(model, hello, monkeypatch):
    caches, calls, reserve = [], [], decoders.StaticDecoder._reserve

    def watched(self, *arguments):
        reserve(self, *arguments)
        caches.append(weakref.ref(self.cache[0][0]))

    def thinker_step(module, arguments, options):
        calls.append(None)
        caches.append(weakref.ref(options["cache"]))

    monkeypatch.setattr(decoders.StaticDecoder, "_reserve", watched)
    model.thinker.model.register_forward_pre_hook(thinker_step, with_kwargs=True)
    gc.disable()
    try:
        events = model.train().stream(**hello, max_new_tokens=500)
        while next(events).audio is None:
            assert torch.is_grad_enabled()
        assert [each() is None for each in caches] == [False] * 3
        events.close()
        assert [each() is None for each in caches] == [True] * 3
    finally:
        gc.enable()
    assert (len(calls), list(events), model.talker.training) == (1, [], True)


def test_a_model_left_in_training_with_checkpointing_speaks_the_same(model, stock, hello):
    model.gradient_checkpointing_enable()
    assert_streams_as_stock(model.train(), stock, hello)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speaker": "Bob"}, "no voice 'Bob'; this model has aiden, chelsie, ethan"),
        ({"speaker": ["ethan", "aiden"]}, "2 speakers for 1 row"),
        ({"num_beams": 2}, "beam_search needs"),
        ({"chunk_frames": 0}, "must be positive"),
        ({"max_new_tokenz": 2}, "max_new_tokenz"),
        ({"input_ids": torch.tensor([[5, 6]]), "attention_mask": None}, "add_generation_prompt"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(speaker, hello, options, message):
    with pytest.raises(ValueError, match=message):
        speaker.stream(**dict(hello) | options)


def test_without_a_talker_only_text_is_streamed(checkpoint, speaker, hello):
    silent = ow.AutoOmniModel.from_pretrained(checkpoint, enable_audio_output=False)
    text, _, audio = gather(list(silent.stream(**hello, max_new_tokens=4)))
    assert (text.tolist(), len(audio)) == (speaker.generate_text(**hello, max_new_tokens=4)[0, -4:].tolist(), 0)
    with pytest.raises(ow.SetupError, match="no talker"):
        silent.stream(**hello, return_audio=True)


@pytest.mark.parametrize("options", [{}, {"experts": False, "use_dora": True}], ids=["static", "upstream"])
def test_an_adapter_speaks_as_its_merged_weights(model, checkpoint, processor, prompts, options):
    adapted = wake_adapters(get_peft_model(model, ow.lora_config(model, r=2, talker=True, **options)))
    inputs = processor.encode([prompts["text"], prompts["history"]])
    events, sounds = list(adapted.stream(**inputs, **GREEDY)), adapted.generate(**inputs, **GREEDY)[1]
    merged = load_stock(checkpoint)
    merged.load_state_dict(adapted.merge_and_unload().state_dict())
    _, codes, sound = stock_reply(merged, processor.encode([prompts["text"]]))
    assert gather(events)[1].tolist() == codes.tolist()
    assert_same_sound(sounds[0], sound[0, 0])


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_stages_that_a_device_map_places_speak_the_same(model, stock, hello, where, tmp_path):
    dispatch_model(
        model, {"thinker": "cpu", "talker": where, "code2wav": where}, offload_dir=tmp_path, force_hooks=True
    )
    assert_streams_as_stock(model, stock, hello)
    is_static = isinstance(decoders.decoder_for(model.talker.model, 1, None, None), decoders.StaticDecoder)
    assert is_static == (where == "cpu")


def test_threads_may_share_a_product(speaker, stock, hello, monkeypatch):
    monkeypatch.setattr(steps, "_BYTES_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert_streams_as_stock(speaker, stock, hello)


def test_a_stop_string_ends_the_text(speaker, processor, hello):
    words = processor.tokenizer.encode("the end of it all")
    script = {"prefix_allowed_tokens_fn": lambda _, ids: [words[len(ids) - hello["input_ids"].shape[1]]]}
    events = speaker.stream(**hello, **script, stop_strings=" of", tokenizer=processor.tokenizer, return_audio=False)
    assert processor.decode(gather(list(events))[0]) == "the end of"


class CountOperators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


def test_a_frame_takes_under_half_of_stocks_operators_and_no_generate_call(speaker, stock, hello, monkeypatch):
    def per_frame(model):
        counts = []
        for frames in (2, 6):
            with CountOperators() as operators:
                model.generate(**hello, **GREEDY | {"talker_max_new_tokens": frames})
            counts.append(operators.count)
        return (counts[1] - counts[0]) / 4

    monkeypatch.setattr(speaker.talker.code_predictor, "generate", None)
    assert per_frame(speaker) < per_frame(stock) / 2


def test_steps_compile_to_whole_graphs_that_later_replies_reuse(speaker, stock, hello):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiling = CompileConfig(fullgraph=True, dynamic=False, backend=backend, mode=None)
    expected = stock_reply(stock, hello)[1].tolist()
    for _ in range(2):
        assert gather(list(speaker.stream(**hello, **GREEDY, talker_compile_config=compiling)))[1].tolist() == expected
        assert len(graphs) == 3  # the talker's, and the code predictor's for two rows and for one


@pytest.mark.gpu
def test_cuda_graphs_give_the_codes_of_eager_steps(model, stock, hello):
    expected, inputs = stock_reply(stock, hello)[1].tolist(), hello.to("cuda")
    for options in ({"disable_compile": True}, {}, {}, {}):  # a graph is warmed up, recorded and then replayed
        assert gather(list(model.cuda().stream(**inputs, **GREEDY, **options)))[1].tolist() == expected

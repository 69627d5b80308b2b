"""A tiny Qwen3-Omni that speaks, with the published sixteen code groups, codec ids and upsampling."""

import torch

import omniweave as ow
from omniweave.demo.model import small_config, small_processor
from tests.builders import CORPUS, chat, randomise
from tests.reference import load_reference

GROUPS, CODEBOOK, END = 16, 2048, 2150
GREEDY = {"thinker_max_new_tokens": 6, "talker_max_new_tokens": 9, "talker_do_sample": False}


def _decoder(layers, **more):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    return {"hidden_size": 24, "num_hidden_layers": layers, "intermediate_size": 40, **heads, **more}


def write_checkpoint(folder):
    processor = small_processor(CORPUS, video_min_tokens=4, video_max_tokens=8)
    # The talker listens at a layer that DeepStack adds to, so that taking it a moment late would show.
    config = small_config(processor.tokenizer, text={"hidden_size": 32, "num_hidden_layers": 2})
    thinker = config.thinker_config
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    marks = {"pad": 2148, "bos": 2149, "eos_token": END, "nothink": 2155, "think_bos": 2156, "think_eos": 2157}
    shared = ("image", "video", "audio", "vision_start", "audio_start")
    talker = {
        "thinker_hidden_size": 32,
        "accept_hidden_layer": 1,
        "spatial_merge_size": 2,
        "position_id_per_seconds": 13,
        "num_code_groups": GROUPS,
        "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
        "text_config": _decoder(2, shared_expert_intermediate_size=16, rope_parameters=rope, **experts),
        "code_predictor_config": _decoder(1, num_code_groups=GROUPS),
        **{f"codec_{name}_id": value for name, value in marks.items()},
        **{f"{name}_token_id": getattr(thinker, f"{name}_token_id") for name in shared},
    }
    code2wav = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24, "decoder_dim": 32}
    code2wav |= {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_scale_initial_scale": 1.0}
    settings = config.to_dict() | {"enable_audio_output": True, "talker_config": talker, "code2wav_config": code2wav}
    torch.manual_seed(0)
    model = randomise(ow.AutoOmniModel.from_config(type(config)(**settings)))
    with torch.no_grad():
        for weight in model.code2wav.decoder.parameters():
            weight.mul_(0.85 if weight.ndim > 1 else 0.2)  # so that the sound is neither clipped nor mere bias
    model.processor = processor
    model.save_pretrained(folder)
    return str(folder)


def load_stock(checkpoint):
    stock = load_reference(checkpoint)
    stock.talker.config.audio_config = stock.thinker.config.audio_config  # its lack crashes audio beside an image
    return stock


def stock_reply(stock, inputs, **options):
    """Stock's ids, codes and waveform for one prompt."""
    seen = []
    hook = stock.code2wav.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0]))
    ids, sound = stock.generate(**inputs, **{"thinker_eos_token_id": stock.config.im_end_token_id} | GREEDY | options)
    hook.remove()
    return ids, seen[0], sound


def gather(events, row=0):
    """One row's text ids, codes and audio."""
    own = [event for event in events if event.index == row]
    fields = ([getattr(event, name) for event in own] for name in ("text_ids", "codes", "audio"))
    return [torch.cat([each for each in field if each is not None] or [torch.zeros(0)], -1) for field in fields]


def random_codes(frames, seed=0):
    return torch.randint(CODEBOOK, (GROUPS, frames), generator=torch.Generator().manual_seed(seed))


def spoken(text, frames, speaker=None):
    codes = {"type": "audio", "codes": random_codes(frames, frames).tolist(), "speaker": speaker}
    return [{"type": "text", "text": text}, codes]


def spoken_rows(media):
    """Media, history, two spoken turns, a shared prefix, more words than frames, and rows with no speech."""
    image, sound, video = ([str(media / name)] for name in ("wide.png", "short.wav", "silent.mp4"))
    return [
        chat("Say hello.", spoken("Hello.", 9), system="Be brief."),
        chat("<image>What is this?", spoken("Noise.", 4, "Aiden"), images=image),
        chat("<image>What is this? Look again.", spoken("It is still noise, and no more.", 1), images=image),
        chat("<audio>", spoken("A click.", 7, "chelsie"), "<video>Now?", spoken("No.", 5), audios=sound, videos=video),
        chat("What is a list? " * 9, "A mutable sequence."),
        chat("And a tuple? " * 11, "An immutable one."),
    ]

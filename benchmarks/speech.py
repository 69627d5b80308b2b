"""A five-second spoken reply, beside stock `generate`: python -m benchmarks.speech

On CPU it runs a tiny and a quarter-width stand-in. On a GPU it runs the published widths in bfloat16, which needs
about 75 GB; `--thinker_layers 24` halves that. Both sides share one set of random weights, and sample as published.
"""

import argparse
import copy
import statistics
import warnings

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.initialization import no_init_weights

import omniweave as ow
from benchmarks.measuring import now, peak_flops
from benchmarks.standins import config_and_processor, randomise

FRAMES, WORDS = 63, 20  # five seconds of speech
QUESTION = "Tell me in one sentence what the weather will be like tomorrow, and whether I should take a coat."
# Width, layers, heads, key heads and head size; then the widths of the feed-forward layers.
SIZES = {
    "tiny": {
        "thinker": ((48, 3, 4, 2, 16), {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}),
        "talker": ((32, 2, 4, 2, 16), (6, 2, 24, 40, 56)),
        "predictor": ((32, 1, 4, 2, 16), 56),
        "code2wav": ((32, 1, 2, 2, 16), 56, 32),
    },
    "bench": {
        "talker": ((256, 4, 8, 1, 64), (128, 6, 96, 192, 512)),
        "predictor": ((256, 5, 8, 4, 64), 768),
        "code2wav": ((256, 2, 4, 4, 64), 768, 384),
    },
    "published": {
        "talker": ((1024, 20, 16, 2, 128), (128, 6, 384, 768, 2048)),
        "predictor": ((1024, 5, 16, 8, 128), 3072),
        "code2wav": ((1024, 8, 16, 16, 64), 3072, 1536),
    },
}
_SHAPE = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"
_MLP = "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"


def _decoder(shape, **more):
    return dict(zip(_SHAPE, shape, strict=True)) | more


def speaking_config(name, thinker_layers):
    size, (config, processor) = SIZES[name], config_and_processor("qwen3_omni", name == "published")
    settings = copy.deepcopy(config.to_dict())
    text = settings["thinker_config"]["text_config"]
    if "thinker" in size:
        text |= _decoder(size["thinker"][0], **size["thinker"][1])
        text["rope_parameters"]["mrope_section"] = [4, 2, 2]
    text["num_hidden_layers"] = thinker_layers or text["num_hidden_layers"]
    (shape, (*experts, projection)), (predictor, mlp) = size["talker"], size["predictor"]
    own = dict(zip(_MLP, experts, strict=True)) | {"rope_parameters": text["rope_parameters"], "norm_topk_prob": True}
    marks = {"pad": 2148, "bos": 2149, "eos_token": 2150, "nothink": 2155, "think_bos": 2156, "think_eos": 2157}
    settings["talker_config"] = {
        "text_config": _decoder(shape, intermediate_size=projection, **own),
        "code_predictor_config": _decoder(predictor, intermediate_size=mlp, num_code_groups=16),
        "thinker_hidden_size": text["hidden_size"],
        "accept_hidden_layer": text["num_hidden_layers"] // 2,
        "spatial_merge_size": 2,
        "num_code_groups": 16,
        "speaker_id": {"ethan": 2302},
        **{f"codec_{mark}_id": value for mark, value in marks.items()},
    }
    shape, mlp, channels = size["code2wav"]
    settings["code2wav_config"] = _decoder(shape, intermediate_size=mlp, decoder_dim=channels)
    return type(config)(**settings | {"enable_audio_output": True}), processor


def build(name, device, dtype, thinker_layers):
    config, processor = speaking_config(name, thinker_layers)
    with torch.device(device), no_init_weights():
        ours = ow.AutoOmniModel.from_config(copy.deepcopy(config), dtype=dtype)
    randomise(ours)
    with torch.device("meta"):
        stock = transformers.AutoModelForMultimodalLM.from_config(config, dtype=dtype)
    stock.load_state_dict(ours.state_dict(), assign=True)
    for path, buffer in ours.named_buffers():
        owner, _, attribute = path.rpartition(".")
        setattr(stock.get_submodule(owner), attribute, buffer)
    return ours.eval(), stock.eval(), processor


def load(folder, device, dtype):
    classes = ow.AutoOmniModel, transformers.AutoModelForMultimodalLM
    models = [each.from_pretrained(folder, dtype=dtype, device_map=device) for each in classes]
    return *models, ow.AutoOmniProcessor.from_pretrained(folder)


def measure(ours, stock, inputs, device, repeats):
    """Median seconds. The runs take turns, so that a busy machine slows all of them alike."""
    lengths = {"thinker_max_new_tokens": WORDS, "thinker_min_new_tokens": WORDS, "thinker_eos_token_id": 0}
    arguments = dict(inputs) | lengths | {"talker_max_new_tokens": FRAMES + 1, "talker_min_new_tokens": FRAMES + 1}

    def whole(model):
        start = now(device)
        samples = model.generate(**arguments)[1].shape[-1]
        assert samples == FRAMES * 1920 - 555
        return now(device) - start

    def streamed():
        start = now(device)
        arrivals = [now(device) - start for event in ours.stream(**arguments) if event.audio is not None]
        return arrivals[0], arrivals[-1]

    for _ in range(3 if device == "cuda" else 1):  # compiling, and recording graphs
        whole(ours), streamed()
    whole(stock)
    runs = [(whole(stock), *streamed(), whole(ours)) for _ in range(repeats)]
    return map(statistics.median, zip(*runs, strict=True))


def _active_bytes(module, config):
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    return sum(each.nbytes * (share if each.ndim == 3 else 1) for each in module.parameters())


def _reading_rate(size, device):
    """Bytes a second, for reading this many again and again from whichever cache or memory holds them."""
    block, best = torch.ones(max(int(size), 2**20) // 4, device=device), float("inf")
    for _ in range(20):
        start = now(device)
        block.sum()
        best = min(best, now(device) - start)
    return block.nbytes / best


def bound(model, device):
    """The least seconds for a reply in which every step reads its weights once, and code2wav runs at the peak."""
    talker, predictor = model.talker, model.talker.code_predictor
    repeated = _active_bytes(predictor.model.layers, predictor.config)
    frame = _active_bytes(predictor.lm_head, predictor.config) + talker.codec_head.weight.nbytes
    frame += _active_bytes(talker.model.layers, talker.model.config)
    word = _active_bytes(model.decoder.layers, model.decoder.config) + model.thinker.lm_head.weight.nbytes
    with FlopCounterMode(display=False) as counter:
        model.code2wav(torch.zeros(1, 16, FRAMES, dtype=torch.long, device=device))
    parts = {
        "GB of the code predictor's layers": (15 * FRAMES * repeated, _reading_rate(repeated, device)),
        "GB of other weights": (FRAMES * frame + WORDS * word, _reading_rate(repeated + frame + word, device)),
        "GFLOP of code2wav": (counter.get_total_flops(), peak_flops(device, model.dtype)),
    }
    why = ", ".join(f"{work / 1e9:.2f} {name} at {rate / 1e9:.0f} a second" for name, (work, rate) in parts.items())
    return sum(work / rate for work, rate in parts.values()), why


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", help=f"{', '.join(SIZES)}, or folders of checkpoints")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--thinker_layers", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else f'CPU, {torch.get_num_threads()} thread(s)'}\n")
    print("| Size | Stock (ms) | First audio | Sooner | Streamed | Faster | `generate` | Faster | Bound | At most |")
    print("|---" * 10 + "|")
    notes = []
    for name in options.sizes or (["published"] if device == "cuda" else ["tiny", "bench"]):
        ours, stock, processor = (
            build(name, device, dtype, options.thinker_layers) if name in SIZES else load(name, device, dtype)
        )
        inputs = processor.encode([[{"role": "user", "content": QUESTION}]]).to(device)
        (base, *times), (least, why) = measure(ours, stock, inputs, device, options.repeats), bound(ours, device)
        cells = "".join(f" {1000 * each:.0f} | {base / each:.1f}x |" for each in (*times, least))
        print(f"| {name} | {1000 * base:.0f} |{cells}", flush=True)
        notes.append(f"The bound for {name}: {why}.")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()

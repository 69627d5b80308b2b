"""Models with random weights, shaped so that no part's share of the work is flattered.

On a GPU they have the published widths. On CPU they have a quarter of the width and every expert, and each of
decoder, head and towers has about the same fraction (1/192 for Qwen3-Omni, 1/170 for Kanana-V) of its published
multiply-adds per token. Attention's share at length L is then the published model's at 4L.
"""

import functools
import zlib
from pydoc_data.topics import topics

import torch
import transformers
from transformers.initialization import no_init_weights

import omniweave as ow
from omniweave.demo.model import small_config, small_processor, train_tokenizer

MODELS = ("qwen3_omni", "kanana_v")
CORPUS = " ".join(" ".join(sorted(topics.values())).split())


def _decoder(width, layers, heads, kv_heads, head_dim, vocab):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "head_dim": head_dim, "vocab_size": vocab}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 65536}


def _qwen3_omni(published):
    processor = small_processor([CORPUS], 3168)
    if published:
        text, sections, expert = _decoder(2048, 48, 32, 4, 128, 152064), [24, 20, 20], 768
        vision, audio = (27, 1152, 4304, 16, [8, 16, 24]), (32, 1280, 5120, 20, 480)
    else:
        text, sections, expert = _decoder(512, 4, 16, 2, 64, 3168), [12, 10, 10], 192
        vision, audio = (3, 208, 776, 4, [1]), (3, 320, 1280, 5, 32)
    text |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    vision_keys = "depth", "hidden_size", "intermediate_size", "num_heads", "deepstack_visual_indexes"
    audio_keys = "encoder_layers", "d_model", "encoder_ffn_dim", "encoder_attention_heads", "downsample_hidden_size"
    towers = {"vision": dict(zip(vision_keys, vision, strict=True)), "audio": dict(zip(audio_keys, audio, strict=True))}
    return small_config(processor.tokenizer, text=text, **towers), processor


def _kanana_v(published):
    specials = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "<|reserved|>"]
    names = dict(zip(("bos_token", "pad_token", "eos_token"), specials, strict=False))
    tokenizer = train_tokenizer([CORPUS], specials, 3008, **names)
    # The published template opens every prompt with about a hundred tokens.
    preamble = " ".join(filter(str.isalpha, CORPUS.split()[: 100 if published else 25]))
    template = (
        "{{ bos_token }}" + preamble + "{% for turn in messages %}"
        "{{ '\\nAI: ' + turn.content + eos_token if turn.role == 'assistant' else '\\nHuman: ' + turn.content }}"
        "{% endfor %}"
    )
    if published:
        text, mlp, depth, width, heads, inner = _decoder(2048, 32, 32, 8, 128, 128259), 9216, 32, 1280, 16, 1024
    else:
        text, mlp, depth, width, heads, inner = _decoder(512, 3, 16, 4, 64, 3008), 2304, 3, 320, 4, 64
    config = ow.KananaVConfig(
        text_config=text
        | {"intermediate_size": mlp}
        | {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in names},
        vision_config={"depth": depth, "embed_dim": width, "hidden_size": width, "num_heads": heads},
        projector_config={
            "encoder_hidden_size": width,
            "hidden_size": inner,
            "output_hidden_size": text["hidden_size"],
        },
    )
    return config, ow.KananaVProcessor(ow.KananaVImageProcessor(), tokenizer, template)


@functools.cache
def config_and_processor(name, published):
    return {"qwen3_omni": _qwen3_omni, "kanana_v": _kanana_v}[name](published)


@torch.no_grad()
def randomise(model, only=""):
    """Seeded by name, so that every class of the model gets the same weights. They keep the routers spread out."""
    for name, weight in model.named_parameters():
        if only not in name:
            continue
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if weight.ndim == 1 or "lora_B" in name:
            weight.fill_(weight.ndim == 1 and not name.endswith("bias"))
        else:
            fan_in = 1 if "embed_tokens" in name else weight.shape[-1] if ".experts." in name else weight[0].numel()
            weight.normal_(std=fan_in**-0.5, generator=generator)


def build_model(config, stock, device, dtype):
    """Kanana-V has no stock class, so its rival is ours, run the ordinary way."""
    is_stock_class = stock and config.model_type == "qwen3_omni_moe"
    factory = transformers.AutoModelForMultimodalLM if is_stock_class else ow.AutoOmniModel
    with torch.device(device), no_init_weights():
        model = factory.from_config(config, dtype=dtype)
    randomise(model)
    return model

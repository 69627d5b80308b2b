"""Models with random weights, shaped so that no part's share of the work is flattered.

On a GPU they have the published widths. On CPU they have a quarter of the width and every expert, and each of
decoder, head and towers has about the same fraction (1/192 for Qwen3-Omni, 1/170 for Kanana-V, 1/184 for
Nemotron Omni) of its published multiply-adds per token. Attention's share at length L is then the published model's
at 4L.
"""

import functools
import zlib
from pydoc_data.topics import topics

import torch
import transformers
from transformers.initialization import no_init_weights

import omniweave as ow
from omniweave.demo.model import small_config, small_processor, train_tokenizer

MODELS = ("qwen3_omni", "kanana_v", "nemotron_omni")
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


def nemotron_processor(
    texts, vocab_size, template, image_patches=(1024, 13312), video_patches=1024, mel_bins=128, **options
):
    specials = ["<unk>", "<|im_start|>", "<|im_end|>", "<image>", "<img>", "</img>"]
    specials += ["<so_embedding>", "<so_start>", "<so_end>"]
    texts = [*texts, *["system", "user", "assistant", "Frame 1 sampled at 0.00 seconds and frame 2"] * 1000]
    tokenizer = train_tokenizer(texts, specials, vocab_size - 2, pad_token="<unk>", eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    limits = dict(zip(("min_num_patches", "max_num_patches"), image_patches, strict=True))
    images = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(**limits)
    videos = transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(
        norm_mean=list(images.image_mean), norm_std=list(images.image_std), video_target_num_patches=video_patches
    )
    mels = transformers.ParakeetFeatureExtractor(feature_size=mel_bins)
    return ow.NemotronOmniProcessor(images, videos, tokenizer, mels, template, **options)


def _nemotron_omni(published):
    template = (
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
        "{{ '<think></think>' if turn.role == 'assistant' }}"
        "{% for part in ([{'text': turn.content}] if turn.content is string else turn.content) %}"
        "{{ part.text if part.text is defined else '<image>\\n' }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    )
    processor = nemotron_processor([CORPUS], 2848, template, video_max_frames=10**4)
    if published:
        text, pattern = _decoder(2688, 52, 32, 2, 128, 131072), "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"
        mamba, expert, projector = (64, 128, 128), 1856, 20480
        vision, audio = (32, 1280, 16, 2048), (24, 1024, 8, 4096, 256, 4096)
    else:
        # The scan's products shrink with the state, and stock code's elementwise work with the chunk.
        text, pattern = _decoder(672, 5, 8, 1, 64, 2848), "MEM*E"
        mamba, expert, projector = (16, 32, 64), 464, 464
        vision, audio = (3, 304, 4, 1024), (2, 256, 2, 1024, 8, 88)
    text |= dict(zip(("mamba_num_heads", "ssm_state_size", "chunk_size"), mamba, strict=True))
    text |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
    text |= {"moe_intermediate_size": expert, "moe_shared_expert_intermediate_size": 2 * expert}
    shared_keys = "num_hidden_layers", "hidden_size", "num_attention_heads"
    audio_keys = *shared_keys, "intermediate_size", "subsampling_conv_channels", "projection_hidden_size"
    fixed = {"num_mel_bins": 128, "convolution_bias": False, "projection_bias": False}
    config = ow.NemotronOmniConfig(
        text_config=text | {"hybrid_override_pattern": pattern},
        vision_config=dict(zip((*shared_keys, "max_img_size"), vision, strict=True), video_temporal_patch_size=2),
        audio_config=dict(zip(audio_keys, audio, strict=True)) | fixed,
        vision_hidden_size=vision[1],
        projector_hidden_size=projector,
        image_token_id=processor.image_token_id,
        audio_token_id=processor.audio_token_id,
    )
    return config, processor


@functools.cache
def config_and_processor(name, published):
    return {"qwen3_omni": _qwen3_omni, "kanana_v": _kanana_v, "nemotron_omni": _nemotron_omni}[name](published)


@torch.no_grad()
def randomise(model, only=""):
    """Seeded by name, so that every class of the model gets the same weights. They keep the routers spread out."""
    for name, weight in model.named_parameters():
        if only not in name:
            continue
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if name.endswith("dt_bias"):
            weight.fill_(-4)  # steps as small as a trained model's; large ones would slow stock code with subnormals
        elif weight.ndim == 1 or "lora_B" in name:
            weight.fill_(weight.ndim == 1 and not name.endswith("bias"))
        else:
            is_table = name.endswith(("embed_tokens.weight", "embeddings.weight"))
            fan_in = 1 if is_table else weight.shape[-1] if ".experts." in name else weight[0].numel()
            weight.normal_(std=fan_in**-0.5, generator=generator)


def build_model(config, stock, device, dtype):
    """Kanana-V has no stock class, so its rival is ours, run the ordinary way."""
    stock_factories = {
        "qwen3_omni_moe": transformers.AutoModelForMultimodalLM.from_config,
        "nemotron_h_omni": transformers.NemotronH_Omni_Reasoning_V3._from_config,
    }
    factory = (stock and stock_factories.get(config.model_type)) or ow.AutoOmniModel.from_config
    with torch.device(device), no_init_weights():
        model = factory(config, dtype=dtype)
    randomise(model)
    return model

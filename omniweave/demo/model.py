"""A Qwen3-Omni small enough to train from nothing on a laptop."""

from collections.abc import Iterable
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import (
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
    Qwen3OmniMoeConfig,
    TokenizersBackend,
    WhisperFeatureExtractor,
)

from omniweave.processing.qwen3_omni.processor import Qwen3OmniProcessor

_MEDIA_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_TEMPLATE = r"""
{%- set runs = {'image': vision_bos_token ~ image_token ~ vision_eos_token,
                'video': vision_bos_token ~ video_token ~ vision_eos_token,
                'audio': audio_bos_token ~ audio_token ~ audio_eos_token} %}
{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    {%- for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}
        {{- runs[part.type] if part.type in runs else part.text }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""


def train_tokenizer(texts: Iterable[str], special_tokens: list[str], vocab_size: int, **names: Any) -> Any:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size - len(special_tokens), min_frequency=1, show_progress=False)
    bpe.add_special_tokens(special_tokens)
    return TokenizersBackend(tokenizer_object=bpe._tokenizer, **names)


def small_processor(texts: Iterable[str], vocab_size: int = 512, **options: Any) -> Qwen3OmniProcessor:
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
    names = {"pad_token": specials[0], "eos_token": specials[2], "extra_special_tokens": _MEDIA_TOKENS}
    roles = ["system", "user", "assistant"] * 1000
    tokenizer = train_tokenizer([*texts, *roles], [*specials, *_MEDIA_TOKENS.values()], vocab_size, **names)
    pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels["size"] = {"shortest_edge": 3136, "longest_edge": 12_845_056}
    parts = Qwen2VLImageProcessor(**pixels), Qwen2VLVideoProcessor(**pixels), WhisperFeatureExtractor(feature_size=128)
    return Qwen3OmniProcessor(*parts, tokenizer, _TEMPLATE, **options)


def small_config(tokenizer: Any, **sizes: dict[str, Any]) -> Qwen3OmniMoeConfig:
    """`sizes` overrides fields of the `text`, `vision` and `audio` configs."""
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]},
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    } | sizes.get("text", {})
    width = text["hidden_size"]
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "deepstack_visual_indexes": [0]}
    audio = {"encoder_layers": 1, "d_model": 32, "encoder_ffn_dim": 64, "encoder_attention_heads": 2}
    audio |= {"downsample_hidden_size": 8, "n_window": 50, "n_window_infer": 800, "output_dim": width}

    def ids(**tokens: str) -> dict[str, int]:
        return {
            f"{name}_token_id": tokenizer.encode(token, add_special_tokens=False)[0] for name, token in tokens.items()
        }

    thinker = {
        "text_config": text,
        "vision_config": vision | {"out_hidden_size": width} | sizes.get("vision", {}),
        "audio_config": audio | sizes.get("audio", {}),
        "position_id_per_seconds": 13,
        **ids(image="<|image_pad|>", video="<|video_pad|>", audio="<|audio_pad|>"),
        **ids(vision_start="<|vision_start|>", audio_start="<|audio_start|>"),
    }
    return Qwen3OmniMoeConfig(
        thinker_config=thinker,
        enable_audio_output=False,
        **ids(im_start="<|im_start|>", im_end="<|im_end|>", system="system", user="user", assistant="assistant"),
        **ids(tts_pad="<tts_pad>", tts_bos="<tts_text_bos>", tts_eos="<tts_text_eod>"),
    )

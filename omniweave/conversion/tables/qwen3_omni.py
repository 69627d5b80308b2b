"""Qwen3-Omni. Megatron-Bridge and vLLM hold the thinker alone."""

import math
from typing import Any

from torch import Tensor
from transformers.utils import CONFIG_NAME

from omniweave.conversion.decoder import Decoder
from omniweave.conversion.files import Files, read_json, to_json
from omniweave.conversion.table import Row, Table

_DEFAULT_SECTIONS = [24, 20, 20]  # what transformers takes when a config has none


def _vision(name: str, **how: Any) -> Row:
    return Row(f"thinker.visual.{name}", f"thinker.visual.{name}", f"visual.{name}", **how)


def _audio(name: str, **how: Any) -> Row:
    return Row(f"thinker.audio_tower.{name}", f"thinker.audio_model.{name}", f"audio_tower.{name}", **how)


class Qwen3OmniTable(Table):
    model_type = "qwen3_omni_moe"
    part_types = ("qwen3_omni_moe_thinker",)
    separable = ("thinker.visual.", "thinker.audio_tower.", "talker.", "code2wav.")
    megatron_decoder = "thinker.language_model."
    vllm_has_lora = True

    @property
    def _decoder(self) -> Decoder:
        return Decoder(self.config.thinker_config.text_config, "thinker.", self.megatron_decoder, "language_model.")

    def rows(self) -> list[Row]:
        thinker = self.config.thinker_config
        audio_heads, vision_heads = thinker.audio_config.encoder_attention_heads, thinker.vision_config.num_heads
        audio_qkv = tuple(f"layers.{{n}}.self_attn.{part}_proj.{{kind}}" for part in "qkv")
        return [
            *self._decoder.expert_rows(),
            _vision("blocks.{n}.attn.qkv.{kind}", split=0, blocks=3, heads=(vision_heads,), may_replicate=True),
            _vision("blocks.{n}.attn.proj.{kind}", split=1, may_replicate=True),
            _vision("blocks.{n}.mlp.linear_fc1.{kind}", split=0),
            _vision("blocks.{n}.mlp.linear_fc2.{kind}", split=1),
            _vision("{rest}.mlp.0.{kind}", split=0),
            _vision("{rest}.mlp.2.{kind}", split=1),
            _vision("{rest}"),
            Row(
                tuple(f"thinker.audio_tower.{name}" for name in audio_qkv),
                tuple(f"thinker.audio_model.{name}" for name in audio_qkv),
                "audio_tower.layers.{n}.self_attn.qkv_proj.{kind}",
                split=0,
                divides=audio_heads,
            ),
            _audio("layers.{n}.self_attn.out_proj.{kind}", split=1, divides=audio_heads),
            _audio("layers.{n}.fc1.{kind}", split=0, divides=audio_heads),
            _audio("layers.{n}.fc2.{kind}", split=1, divides=audio_heads),
            _audio("{rest}"),
            Row("talker.{rest}", None, None),
            Row("code2wav.{rest}", None, None),
        ]

    def vllm_constants(self) -> dict[str, Tensor]:
        return self._decoder.vllm_constants()

    def adapted_files(self, files: Files, adapter_settings: dict[str, Any]) -> Files:
        """An adapter names the voices that it adds."""
        if not (voices := adapter_settings.get("speaker_id")):
            return files
        settings = read_json(files, CONFIG_NAME)
        settings["talker_config"]["speaker_id"] = (settings["talker_config"].get("speaker_id") or {}) | voices
        return files | {CONFIG_NAME: to_json(settings)}

    def vllm_files(self, files: Files) -> Files:
        """vLLM reads from the config several things that transformers takes for granted."""
        settings = read_json(files, CONFIG_NAME)
        settings["architectures"] = [self.model_class.published_architecture]
        thinker, vision = settings["thinker_config"], self.config.thinker_config.vision_config
        thinker["model_type"] = self.part_types[0]
        image_size = math.isqrt(vision.num_position_embeddings) * vision.patch_size
        thinker.setdefault("vision_config", {}).update(image_size=image_size, apply_vit_abs_pos_embed=True)
        for stage in ("thinker_config", "talker_config")[: 1 + self.config.enable_audio_output]:
            text = settings[stage]["text_config"]
            rope = text.get("rope_scaling") or text.setdefault("rope_parameters", {"rope_type": "default"})
            rope.setdefault("mrope_section", _DEFAULT_SECTIONS)
            rope["mrope_interleaved"] = True
        return files | {CONFIG_NAME: to_json(settings)}

    @classmethod
    def full_name(cls, name: str) -> str:
        return f"thinker.{name}" if name.startswith(("model.", "lm_head.", "visual.", "audio_tower.")) else name

    @classmethod
    def full_settings(cls, own: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
        if own["model_type"] in cls.part_types:
            return base | {"thinker_config": {key: value for key, value in own.items() if key != "architectures"}}
        return own if own.get("enable_audio_output", True) else base | {"thinker_config": own["thinker_config"]}

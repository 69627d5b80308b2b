"""Qwen3-Omni: thinker, talker and code2wav, with a forward pass that trains the first two."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.initialization import normal_
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as upstream

from omniweave.errors import DataError
from omniweave.modeling.attention_kernels import Segments
from omniweave.modeling.experts import EXPERTS_IMPLEMENTATION, can_replace_experts
from omniweave.modeling.forward import LoraTargets
from omniweave.modeling.kernels import specialise
from omniweave.modeling.layers import PatchProjection
from omniweave.modeling.loss import Head
from omniweave.modeling.padded import UNPLACED, unpad, vision_items
from omniweave.modeling.pretrained import OmniModel
from omniweave.modeling.qwen3_omni import layers
from omniweave.modeling.qwen3_omni.speech import teacher
from omniweave.modeling.qwen3_omni.speech.speaking import Speaking
from omniweave.modeling.qwen3_omni.speech.voices import voice_ids
from omniweave.modeling.towers import Tower
from omniweave.modeling.voice import Voice
from omniweave.processing.qwen3_omni.mel import audio_tokens
from omniweave.processing.qwen3_omni.positions import mrope_positions
from omniweave.processing.qwen3_omni.processor import Qwen3OmniProcessor
from omniweave.processing.sample import DecodedItem, Placement, Sample

_SUBCLASSES = {
    subclass.__base__: subclass
    for subclass in (
        layers.Qwen3OmniAudioAttention,
        layers.Qwen3OmniAudioEncoder,
        layers.Qwen3OmniDecoderLayer,
        layers.Qwen3OmniMoeBlock,
        layers.Qwen3OmniTalkerLayer,
        layers.Qwen3OmniTalkerMoeBlock,
        layers.Qwen3OmniVisionBlock,
        teacher.Qwen3OmniTalker,
        PatchProjection,
    )
}
_DECODER = r"thinker\.model\.language_model\.layers\.\d+"
_TALKER = r"talker(\.code_predictor)?\.model\.layers\.\d+"


def _specialise_all(root: nn.Module) -> None:
    for module in root.modules():
        if type(module) in _SUBCLASSES:
            specialise(module, _SUBCLASSES[type(module)])


class Qwen3OmniForConditionalGeneration(Speaking, OmniModel, transformers.Qwen3OmniMoeForConditionalGeneration):
    config: transformers.Qwen3OmniMoeConfig
    config_class = transformers.Qwen3OmniMoeConfig
    processor_class = Qwen3OmniProcessor
    published_architecture = "Qwen3OmniMoeForConditionalGeneration"
    pipeline_tag = "any-to-any"
    lora_targets = LoraTargets(
        attention=rf"{_DECODER}\.self_attn\.[qkvo]_proj",
        mlp=None,
        experts=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        towers=r"thinker\.model\.(visual\.blocks\.\d+\.(attn\.(qkv|proj)|mlp\.linear_fc[12])"
        r"|visual\.merger(_list\.\d+)?\.mlp\.[02]"
        r"|audio_tower\.(layers\.\d+\.(self_attn\.(q|k|v|out)_proj|fc[12])|proj[12]))",
        projectors=r"thinker\.model\.(visual\.merger(_list\.\d+)?|audio_tower\.proj[12])",
        talker=rf"{_TALKER}\.self_attn\.[qkvo]_proj"
        r"|talker\.((text|hidden)_projection\.linear_fc[12]|codec_head|code_predictor\.lm_head\.\d+)",
        talker_mlp=rf"{_TALKER}\.mlp(\.shared_expert)?\.(gate|up|down)_proj",
        voices=r"talker\.model\.codec_embedding",
    )
    _no_split_modules: Any = [
        *upstream.Qwen3OmniMoePreTrainedModel._no_split_modules,
        "Qwen3OmniDecoderLayer",
        "Qwen3OmniTalkerLayer",
        "Qwen3OmniAudioEncoder",
        "Qwen3OmniVisionBlock",
    ]

    def __init__(self, config: transformers.Qwen3OmniMoeConfig) -> None:
        texts = config.thinker_config.text_config, config.talker_config.text_config
        takes_ours = [can_replace_experts(config, text) and text.hidden_act == "silu" for text in texts]
        super().__init__(config)
        if takes_ours[0]:
            self.decoder.config._experts_implementation = EXPERTS_IMPLEMENTATION
        if takes_ours[1] and self.has_talker:
            self.talker.model.config._experts_implementation = EXPERTS_IMPLEMENTATION
        _specialise_all(self.thinker)
        specialise(self.thinker.lm_head, Head)
        self._no_split_modules = set(self._no_split_modules) - {each.__name__ for each in _SUBCLASSES if each}
        self._fsdp_plan = self.sharding_plan()

    @classmethod
    def published_views(cls, name: str, tensor: Tensor) -> dict[str, Tensor]:
        name = re.sub(r"^thinker\.model\.(visual|audio_tower)\.", r"thinker.\1.", name)
        name = name.replace("thinker.model.language_model.", "thinker.model.")
        stem, _, last = name.rpartition(".")
        if not stem.endswith(".experts"):
            return {name: tensor}
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        return {
            f"{stem}.{number}.{part}.weight": view
            for number, expert in enumerate(tensor)
            for part, view in zip(parts, expert.chunk(len(parts)), strict=True)
        }

    def post_init(self) -> None:
        super().post_init()
        if self.has_talker:
            # Upstream leaves the talker's experts as they were allocated.
            for layer in self.talker.model.layers:
                for weight in (*layer.mlp.experts.parameters(), layer.mlp.gate.weight):
                    normal_(weight, std=self.config.initializer_range)

    def enable_talker(self) -> None:
        super().enable_talker()
        _specialise_all(self.talker)

    def disable_talker(self) -> None:
        super().disable_talker()
        self.config.enable_audio_output = False

    @property
    def decoder(self) -> Any:
        return self.thinker.model.language_model

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.decoder.embed_tokens = value

    def get_output_embeddings(self) -> nn.Module:
        return self.thinker.lm_head

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.thinker.lm_head = value

    def unused_modules(self) -> list[nn.Module]:
        return [self.talker, self.code2wav] if self.has_talker else []

    def voice(self) -> Voice | None:
        if not self.has_talker:
            return None
        config, loss = self.config.talker_config, functools.partial(teacher.speech_loss, self)
        check = functools.partial(voice_ids, config)
        return Voice(self, self.talker, self.talker.codec_head, config.accept_hidden_layer, loss, check)

    def towers(self) -> dict[str, Tower]:
        config, thinker = self.config.thinker_config, self.thinker.model
        vision, width = config.vision_config, config.text_config.hidden_size
        merge, patch_values = (
            vision.spatial_merge_size,
            vision.in_channels * vision.temporal_patch_size * vision.patch_size**2,
        )
        levels = 1 + len(vision.deepstack_visual_indexes)
        audio, smallest_image = config.audio_config, ((1, merge, merge), (merge**2, patch_values))
        return {
            "audio": Tower((thinker.audio_tower,), self._encode_audio, width, (8,), (8, audio.num_mel_bins), (audio,)),
            "vision": Tower((thinker.visual,), self._encode_vision, width * levels, *smallest_image, (vision,)),
        }

    def _encode_audio(self, frames: Tensor, shapes: Sequence[tuple[int, ...]]) -> Tensor:
        return self.thinker.model.audio_tower(frames.T, feature_lens=np.array(shapes)[:, 0]).last_hidden_state

    def _encode_vision(self, patches: Tensor, shapes: Sequence[tuple[int, ...]]) -> Tensor:
        grids = np.array(shapes)
        segments = Segments.bidirectional(np.repeat(grids[:, 1] * grids[:, 2], grids[:, 0]))
        grid_thw = torch.tensor(grids, device=patches.device)
        outputs = self.thinker.model.visual(patches, grid_thw=grid_thw, segments=segments, return_dict=True)
        return torch.cat([outputs.pooler_output, *outputs.deepstack_features], 1)

    @classmethod
    def unpad(cls, config: Any, inputs: Mapping[str, Any]) -> list[Sample]:
        config = config.thinker_config
        merge = config.vision_config.spatial_merge_size
        images = vision_items(inputs.get("pixel_values"), inputs.get("image_grid_thw"), merge)
        videos = vision_items(inputs.get("pixel_values_videos"), inputs.get("video_grid_thw"), merge)
        seconds = inputs.get("video_second_per_grid") if videos else ()
        if seconds is None or len(seconds) != len(videos):
            raise DataError("every video needs its entry in video_second_per_grid, which the processor returns")
        clips = []
        if (features := inputs.get("input_features")) is not None:
            mask = inputs.get("feature_attention_mask")
            for number, padded in enumerate(features):
                frames = padded.T if mask is None else padded.T[mask[number].bool()]
                clips.append(DecodedItem("audio", (len(frames),), audio_tokens(len(frames)), frames))
        media = {
            "image": ([config.image_token_id], [Placement(item, UNPLACED) for item in images]),
            "video": (
                [config.video_token_id],
                [Placement(item, UNPLACED, float(seconds[n])) for n, item in enumerate(videos)],
            ),
            "audio": ([config.audio_token_id], [Placement(item, UNPLACED) for item in clips]),
        }
        positions = functools.partial(mrope_positions, merge_size=merge, ids_per_second=config.position_id_per_seconds)
        return unpad(inputs, media, positions)

    def _with_positions(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Upstream's need a mask, and one choice of soundtracks for the whole batch. This also counts placeholders."""
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        cache = inputs.get("cache", inputs.get("past_key_values"))
        is_prompt = ids is not None and (cache is None or cache.get_seq_length() == 0)
        if not is_prompt or "mm_encoder_outputs" in inputs or getattr(mask, "ndim", 2) != 2:
            return inputs
        assert ids is not None
        samples = self.unpad(self.config, inputs)
        if inputs.get("position_ids") is not None:
            return inputs
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        positions = torch.zeros(3, *ids.shape, device=ids.device)
        positions[:, real] = torch.from_numpy(np.concatenate([each.positions for each in samples], 1)).to(ids.device)
        self.thinker.model.rope_deltas = positions.amax((0, 2))[:, None] + 1 - real.sum(1, keepdim=True)
        return inputs | {"position_ids": positions}

    def ordinary_forward(self, **inputs: Any) -> Any:
        return self.thinker(**self._with_positions(inputs))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        video_second_per_grid: Tensor | None = None,
        input_features: Tensor | None = None,
        feature_attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The thinker's logits or loss, for a packed batch or for the processor's padded one."""
        named = {name: value for name, value in locals().items() if name not in ("self", "kwargs")}
        return self.dispatch(named | kwargs)


# A subclass outside transformers is given no conversion of its own, and would keep random experts.
register_checkpoint_conversion_mapping(
    Qwen3OmniForConditionalGeneration.__name__, get_checkpoint_conversion_mapping("qwen3_omni_moe"), overwrite=True
)

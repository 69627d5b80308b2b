"""Nemotron Omni: RADIO and Parakeet before a decoder of Mamba-2, attention and expert layers."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

from omniweave.errors import DataError
from omniweave.modeling.experts import EXPERTS_IMPLEMENTATION, can_replace_experts
from omniweave.modeling.forward import LoraTargets
from omniweave.modeling.kernels import specialise
from omniweave.modeling.loss import Head
from omniweave.modeling.nemotron_omni import layers, mamba, padded, towers, weights
from omniweave.modeling.nemotron_omni.configuration import PUBLISHED_MODEL_TYPE, NemotronOmniConfig
from omniweave.modeling.padded import UNPLACED, check_placeholders, unpad
from omniweave.modeling.pretrained import OmniModel
from omniweave.modeling.towers import Tower
from omniweave.processing.nemotron_omni.processor import NemotronOmniProcessor
from omniweave.processing.sample import DecodedItem, Placement, Sample

_SUBCLASSES = {
    subclass.__bases__[-1]: subclass
    for subclass in (
        layers.NemotronOmniBlock,
        layers.NemotronOmniMLP,
        layers.NemotronOmniMoE,
        mamba.NemotronOmniGatedNorm,
        mamba.NemotronOmniMamba,
        towers.NemotronOmniBatchNorm,
        towers.NemotronOmniPatchEmbeddings,
        towers.NemotronOmniProjector,
        towers.NemotronOmniSoundAttention,
        towers.NemotronOmniSoundLayer,
        towers.NemotronOmniSubsampling,
        towers.NemotronOmniVisionLayer,
    )
}
_MIXER = r"language_model\.model\.layers\.\d+\.mixer"


class NemotronOmniForConditionalGeneration(OmniModel, transformers.NemotronH_Omni_Reasoning_V3):
    config: NemotronOmniConfig
    config_class = NemotronOmniConfig
    processor_class = NemotronOmniProcessor
    published_architecture = "NemotronH_Omni_Reasoning_V3"
    other_model_types = (PUBLISHED_MODEL_TYPE,)
    pipeline_tag = "any-to-any"
    lora_targets = LoraTargets(
        attention=rf"{_MIXER}\.([qkvo]|in|out)_proj",
        mlp=rf"{_MIXER}\.(shared_experts\.)?(up|down)_proj",
        experts=("mixer.experts.up_proj", "mixer.experts.down_proj"),
        towers=r"vision_model\.encoder\.layer\.\d+\.(attention\.[qkvo]_proj|mlp\.fc[12])"
        r"|audio_tower\.layers\.\d+\.(self_attn\.[qkvo]_proj|feed_forward[12]\.linear[12])"
        r"|(multi_modal_projector|embed_audio)\.linear_[12]",
        projectors="multi_modal_projector|embed_audio",
    )
    _keys_to_ignore_on_load_missing = ["summary_idxs"]  # it follows from the config
    _skip_keys_device_placement = ["cache"]
    # Constants of the original preprocessing, which the published files hold.
    _keys_to_ignore_on_load_unexpected = [r"\.feature_extractor\.", r"\.input_conditioner\."]

    def __init__(self, config: NemotronOmniConfig) -> None:
        takes_ours = can_replace_experts(config, config.text_config) and config.text_config.mlp_hidden_act == "relu2"
        super().__init__(config)
        if takes_ours:
            self.decoder.config._experts_implementation = EXPERTS_IMPLEMENTATION
        for module in self.modules():
            if type(module) in _SUBCLASSES:
                specialise(module, _SUBCLASSES[type(module)])
            if isinstance(module, mamba.NemotronOmniMamba):
                specialise(module.conv1d, mamba.NemotronOmniConvolution)
        specialise(self.language_model.lm_head, Head)
        renamed = {base.__name__: subclass.__name__ for base, subclass in _SUBCLASSES.items()}
        self._no_split_modules: Any = {renamed.get(name, name) for name in self._no_split_modules}
        self._fsdp_plan = self.sharding_plan()

    @classmethod
    def published_views(cls, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return weights.published_views(name, tensor)

    @property
    def decoder(self) -> Any:
        return self.language_model.model

    @property
    def final_norm(self) -> nn.Module:
        return self.decoder.norm_f

    def rotary_angles(self, hidden: Tensor, positions: np.ndarray) -> None:
        return None

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.lm_head

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.language_model.lm_head = value

    def sharding_plan(self) -> dict[str, str]:
        """A router stays in float32, and the weights of one unit must share a dtype."""
        routers = "language_model.model.layers.*.mixer.gate"
        return {routers: "free_full_weight"} | super().sharding_plan()

    def unused_modules(self) -> list[nn.Module]:
        return []

    def towers(self) -> dict[str, Tower]:
        config, vision, sound = self.config, self.vision_model, self.audio_tower
        width, merge = config.text_config.hidden_size, round(1 / config.downsample_ratio)
        parts = vision.embeddings, *vision.encoder.layer, self.vision_final_layernorm, self.multi_modal_projector
        smallest = (1, merge, merge, 1), (merge**2, vision.config.patch_dim)
        encode = functools.partial(towers.encode_pictures, self)
        found = {"vision": Tower(tuple(filter(None, parts)), encode, width, *smallest, (vision.config,))}
        if sound is not None:
            parts, encode = (
                (sound.subsampling, *sound.layers, self.embed_audio),
                functools.partial(towers.encode_sounds, self),
            )
            found["audio"] = Tower(parts, encode, width, (8,), (8, sound.config.num_mel_bins), (sound.config,))
        return found

    @staticmethod
    def _media(config: Any, inputs: Mapping[str, Any]) -> dict[str, tuple[int, list[DecodedItem]]]:
        return {
            "image": (config.image_token_id, padded.pictures(config, inputs)),
            "audio": (-1 if config.audio_token_id is None else config.audio_token_id, padded.sounds(config, inputs)),
        }

    @classmethod
    def unpad(cls, config: Any, inputs: Mapping[str, Any]) -> list[Sample]:
        media = {
            kind: ([token], [Placement(item, UNPLACED) for item in items])
            for kind, (token, items) in cls._media(config, inputs).items()
        }
        return unpad(inputs, media, lambda length, _: np.arange(length, dtype=np.float32)[None])

    def _embed(self, inputs: dict[str, Any]) -> Tensor:
        """The prompt's embeddings with the media in place. The media leaves `inputs`."""
        given = {name: inputs.pop(name, None) for name in padded.MEDIA_INPUTS}
        ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
        embeddings = self.get_input_embeddings()(ids) if embeddings is None else embeddings
        cache = inputs.get("cache", inputs.get("past_key_values"))
        is_bare_prompt = inputs.get("inputs_embeds") is None and (cache is None or cache.get_seq_length() == 0)
        for kind, (token, items) in self._media(self.config, given).items():
            if not items and not is_bare_prompt:
                continue
            if ids is None:
                raise DataError("media needs input_ids, whose placeholders say where it goes")
            is_placeholder = (ids == token).to(embeddings.device)
            check_placeholders(kind, int(is_placeholder.sum()), sum(item.tokens for item in items))
            if items:
                values = torch.cat([item.values for item in items]).to(embeddings.device)
                features = self.towers()[items[0].tower].encode(values, [item.shape for item in items])
                embeddings = embeddings.masked_scatter(is_placeholder[..., None], features.to(embeddings))
        return embeddings

    def ordinary_forward(self, **inputs: Any) -> Any:
        embeddings = self._embed(inputs)
        return self.language_model(**inputs | {"input_ids": None, "inputs_embeds": embeddings})

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_hw: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        is_video: Tensor | None = None,
        input_features: Tensor | None = None,
        input_features_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Logits or the loss, for a packed batch or for the processor's padded one. Video tokens are never pruned."""
        inputs = {name: value for name, value in locals().items() if name not in ("self", "kwargs")} | kwargs
        padded.refuse_flattened(inputs)
        if inputs.get("layout") is not None and "audio" in inputs["layout"].towers:
            padded.require_sound_encoder(self.config)
        if inputs.get("mm_encoder_outputs"):
            raise DataError("mm_encoder_outputs cannot order images among videos: pass the media, or inputs_embeds")
        return self.dispatch(inputs)

    @torch.no_grad()
    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """As upstream's. The media is encoded once beforehand, so that beams and samples can repeat any mix of it."""
        if inputs is not None:
            kwargs["input_ids"] = inputs
        if any(kwargs.get(name) is not None for name in padded.MEDIA_INPUTS):
            kwargs["inputs_embeds"] = self._embed(kwargs)
        return super().generate(None, *args, **kwargs)


# A subclass outside transformers is given no conversion of its own, and would keep a random projector.
register_checkpoint_conversion_mapping(
    NemotronOmniForConditionalGeneration.__name__, weights.loading_conversions(), overwrite=True
)

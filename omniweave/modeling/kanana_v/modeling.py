"""Kanana-V: a Qwen2-VL vision tower, a C-Abstractor and Llama."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationMixin, LlamaForCausalLM
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.initialization import trunc_normal_
from transformers.modeling_outputs import BaseModelOutputWithPooling

from omniweave.errors import DataError, SetupError
from omniweave.modeling.forward import LoraTargets
from omniweave.modeling.kanana_v.configuration import KananaVConfig
from omniweave.modeling.kanana_v.layers import Grids, KananaVAbstractor, KananaVDecoderLayer, KananaVVisionModel
from omniweave.modeling.kernels import specialise
from omniweave.modeling.loss import Head
from omniweave.modeling.padded import UNPLACED, check_placeholders, flat_patches, unpad, vision_items
from omniweave.modeling.pretrained import OmniModel
from omniweave.modeling.towers import Tower
from omniweave.processing.kanana_v.image_processor import KananaVImageProcessor
from omniweave.processing.kanana_v.processor import KananaVProcessor
from omniweave.processing.sample import Placement, Sample

_ORIGINAL_PLACEHOLDER = -1
_DECODER = r"language_model\.model\.layers\.\d+"


class KananaVForConditionalGeneration(OmniModel, GenerationMixin):
    config: KananaVConfig
    config_class = KananaVConfig
    processor_class = KananaVProcessor
    published_architecture = "KananaVForConditionalGeneration"
    pipeline_tag = "image-text-to-text"
    lora_targets = LoraTargets(
        attention=rf"{_DECODER}\.self_attn\.[qkvo]_proj",
        mlp=rf"{_DECODER}\.mlp\.(gate|up|down)_proj",
        experts=(),
        towers=r"vision_model\.blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc[12])|abstractor\.readout\.\d*[02468]",
        projectors="abstractor",
    )
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _no_split_modules = ["KananaVDecoderLayer", "KananaVAbstractor"]
    _skip_keys_device_placement = ["cache"]
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = True

    def __init__(self, config: KananaVConfig) -> None:
        super().__init__(config)
        index, blocks = config.projector_config.feature_layer_index, config.vision_config.depth
        if not isinstance(index, int) or not -blocks - 1 <= index <= blocks:
            raise SetupError(f"feature_layer_index must be one of the tower's {blocks + 1} hidden states, not {index}")
        if getattr(config.projector_config, "num_eos_tokens", 0):
            raise SetupError("an abstractor with num_eos_tokens is not supported")
        self.vision_depth = index % (blocks + 1)
        self.vision_model = KananaVVisionModel._from_config(config.vision_config)
        self.abstractor = KananaVAbstractor(config.projector_config)
        self.language_model = LlamaForCausalLM._from_config(config.text_config)
        for layer in self.decoder.layers:
            specialise(layer, KananaVDecoderLayer)
        specialise(self.language_model.lm_head, Head)
        self.post_init()
        self._no_split_modules.discard("LlamaDecoderLayer")  # type: ignore[attr-defined]
        self._fsdp_plan = self.sharding_plan()
        self.generation_config.use_cache = True

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, KananaVAbstractor) and module.pos_emb is not None:
            trunc_normal_(module.pos_emb, std=0.02)

    @property
    def decoder(self) -> Any:
        return self.language_model.model

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.lm_head

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.language_model.lm_head = value

    def unused_modules(self) -> list[nn.Module]:
        return list(self.vision_model.blocks[self.vision_depth :])

    def towers(self) -> dict[str, Tower]:
        vision, merge = self.config.vision_config, self.config.projector_config.merge_size
        smallest = (1, merge, merge), (merge**2, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)
        width, configs = self.config.text_config.hidden_size, (vision, self.config.projector_config)
        return {"vision": Tower((self.vision_model, self.abstractor), self._encode, width, *smallest, configs)}

    def _encode(self, patches: Tensor, grids: Grids, packed: bool = True) -> Tensor:
        if any(grid[0] != 1 for grid in grids):
            raise DataError("Kanana-V takes images, not video")
        return self.abstractor(self.vision_model(patches, grids, self.vision_depth, packed), grids)

    def get_image_features(self, pixel_values: Tensor, image_grid_thw: Tensor, **kwargs: Any) -> Any:
        """`pooler_output` holds each image's features."""
        patches, grids = flat_patches(pixel_values, image_grid_thw)
        features = self._encode(patches, [tuple(grid) for grid in grids.tolist()], packed=False)
        counts = (grids.prod(-1) // self.config.projector_config.merge_size**2).tolist()
        return BaseModelOutputWithPooling(last_hidden_state=features, pooler_output=features.split(counts))

    @classmethod
    def unpad(cls, config: Any, inputs: Mapping[str, Any]) -> list[Sample]:
        items = vision_items(
            inputs.get("pixel_values"), inputs.get("image_grid_thw"), config.projector_config.merge_size
        )
        images = [config.image_token_id, _ORIGINAL_PLACEHOLDER], [Placement(item, UNPLACED) for item in items]
        return unpad(inputs, {"image": images}, lambda length, _: np.arange(length, dtype=np.float32)[None])

    def ordinary_forward(self, **inputs: Any) -> Any:
        ids, images = inputs.pop("input_ids", None), inputs.pop("mm_encoder_outputs", {}).get("image")
        pixel_values, grids = inputs.pop("pixel_values", None), inputs.pop("image_grid_thw", None)
        images = images if pixel_values is None else self.get_image_features(pixel_values, grids)
        if ids is None:
            if images is not None:
                raise DataError("images need input_ids, whose placeholders say where they go")
            return self.language_model(**inputs)

        embeddings = self.get_input_embeddings()(ids.clamp(min=0))
        cache = inputs.get("cache", inputs.get("past_key_values"))
        if images is not None or cache is None or cache.get_seq_length() == 0:
            is_image = ((ids == self.config.image_token_id) | (ids == _ORIGINAL_PLACEHOLDER)).to(embeddings.device)
            features = embeddings[0, :0] if images is None else torch.cat(images.pooler_output).to(embeddings)
            check_placeholders("image", int(is_image.sum()), len(features))
            embeddings = embeddings.masked_scatter(is_image[..., None], features)
        return self.language_model(**inputs | {"inputs_embeds": embeddings})

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Logits or the loss, for a packed batch or for the processor's padded one."""
        named = {name: value for name, value in locals().items() if name not in ("self", "kwargs")}
        return self.dispatch(named | kwargs)

    def adjust_generation_fn(self, *args: Any, **kwargs: Any) -> None:
        """The published config and generation config both turn the KV cache off."""
        super().adjust_generation_fn(*args, **kwargs)
        self.generation_config.use_cache = True


class _DropClassEntry(ConversionOps):
    """Old position tables start with an entry for a class token."""

    def convert(self, input_dict: dict[str, Any], target_patterns: list[str], **kwargs: Any) -> dict[str, Tensor]:
        (table,) = input_dict.values()
        table = table[0] if isinstance(table, list) else table
        entries = int(kwargs["config"].projector_config.pos_emb_size ** 0.5) ** 2
        return {target_patterns[0]: table[:, 1:].contiguous() if table.shape[1] == entries + 1 else table}

    @property
    def reverse_op(self) -> ConversionOps:
        return self


register_checkpoint_conversion_mapping(
    KananaVForConditionalGeneration.__name__,
    [WeightConverter("abstractor.pos_emb", "abstractor.pos_emb", [_DropClassEntry()])],
    overwrite=True,
)
transformers.AutoConfig.register(KananaVConfig.model_type, KananaVConfig)
transformers.AutoModel.register(KananaVConfig, KananaVForConditionalGeneration)
transformers.AutoModelForImageTextToText.register(KananaVConfig, KananaVForConditionalGeneration)
transformers.AutoModelForMultimodalLM.register(KananaVConfig, KananaVForConditionalGeneration)
transformers.AutoTokenizer.register(KananaVConfig, transformers.TokenizersBackend)
transformers.AutoImageProcessor.register(KananaVConfig, image_processor_classes={"pil": KananaVImageProcessor})
transformers.AutoProcessor.register(KananaVConfig, KananaVProcessor)

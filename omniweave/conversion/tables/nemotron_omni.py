"""Nemotron Omni. Megatron's hybrid stack numbers its layers, and keeps each section of a Mamba tensor apart."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from omniweave.conversion.decoder import Decoder
from omniweave.conversion.files import Files
from omniweave.conversion.lazy import Lazy, held
from omniweave.conversion.table import Row, Table
from omniweave.conversion.tables.nemotron_omni_vllm import served_files
from omniweave.modeling.nemotron_omni.configuration import PUBLISHED_MODEL_TYPE
from omniweave.modeling.weights import part_name

logger = logging.get_logger("transformers.omniweave")

_RADIO = "vision_model.radio_model."
_BLOCKS = f"{_RADIO}model.blocks."
# By layer type: the name with Transformer Engine, which fuses the norm into the next layer, and the name without.
_NORMS = {
    "linear_attention": ("mixer.in_proj.layer_norm_weight", "norm.weight"),
    "full_attention": ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    "mlp": ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
    "moe": ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
}
_SCALED = {"layer_scale1": "attn.proj", "layer_scale2": "mlp.fc2"}


class NemotronOmniTable(Table):
    model_type = "nemotron_h_omni"
    other_types = (PUBLISHED_MODEL_TYPE,)
    separable = ("vision_model.", "mlp1.", "sound_encoder.", "sound_projection.")
    carried = (f"{_RADIO}input_conditioner.", "sound_encoder.encoder.feature_extractor.", "mtp.", "language_model.mtp.")
    megatron_decoder = "language_model."
    megatron_wrapper = "llava_model."
    vllm_has_lora = True
    vllm_adapts_towers = vllm_stacks_lora = False

    @property
    def _decoder(self) -> Decoder:
        prefix = self.megatron_decoder
        return Decoder(self.config.text_config, prefix, prefix, prefix, body="backbone.", stacked=False)

    def rows(self) -> list[Row]:
        final = "language_model.decoder.final_"
        return [
            *self._decoder.vocabulary_rows("embeddings"),
            *self._decoder.attention_rows("mixer"),
            Row(
                "language_model.backbone.norm_f.weight",
                f"{final}norm.weight",
                "language_model.model.norm_f.weight",
                alias=f"{final}layernorm.weight",
                native=True,
            ),
            *self._norm_rows(),
            *self._mamba_rows(),
            *self._feed_forward_rows(),
            *self._vision_rows(),
            *_projector_rows("mlp1.", ("0", "1", "3"), "vision_projection", "mlp1."),
            *_projector_rows(
                "sound_projection.", ("norm", "linear1", "linear2"), "sound_projection", "sound_encoder.projection."
            ),
            Row("sound_encoder.{rest}", "sound_model.{rest}", "sound_encoder.{rest}"),
        ]

    def _norm_rows(self) -> Iterator[Row]:
        for number, kind in enumerate(self.config.text_config.layers_block_type):
            name, alias = _NORMS[kind]
            row = self._decoder.layer("norm.weight", name, alias=alias, writes_alias=kind == "moe")
            names = {"published": row.templates[0], "megatron": row.megatron, "vllm": row.vllm, "alias": row.alias}
            numbered: dict[str, Any] = {field: str(each).format(layer=number) for field, each in names.items()}
            yield replace(row, **numbered)

    def _mamba_rows(self) -> list[Row]:
        text, layer = self.config.text_config, self._decoder.layer
        heads, groups = text.mamba_num_heads, text.n_groups
        inner, state = heads * text.mamba_head_dim, groups * text.ssm_state_size
        convolved, divisible = (("x", inner), ("B", state), ("C", state)), (heads, groups, groups)

        def same(name: str, **how: Any) -> Row:
            return layer(f"mixer.{name}", f"mixer.{name}", **how)

        projected = (("z", inner), *convolved, ("dt", heads))
        return [
            same("in_proj.{kind}", sections=projected, heads=(heads, *divisible, heads), split=0, lora=("in_proj",)),
            same("conv1d.{kind}", sections=convolved, heads=divisible, split=0),
            same("out_proj.{kind}", split=1, lora=("out_proj",)),
            same("A_log", vllm="mixer.A", split=0, in_vllm=(lambda logs: -logs.exp(), lambda rates: (-rates).log())),
            *(same(name, split=0) for name in ("D", "dt_bias", "norm.weight")),
        ]

    def _feed_forward_rows(self) -> Iterator[Row]:
        layer, routed = self._decoder.layer, "mixer.experts.routed_experts."
        yield layer("mixer.gate.weight", "mlp.router.weight")
        yield layer("mixer.gate.e_score_correction_bias", "mlp.router.expert_bias", f"{routed}e_score_correction_bias")
        yield layer("mixer.fc{n}_latent_proj.{kind}", "mlp.fc{n}_latent_proj.{kind}")
        for axis, (own, theirs, stack) in enumerate((("up", "linear_fc1", "w13"), ("down", "linear_fc2", "w2"))):
            how: dict[str, Any] = {"lora": (theirs,), "split": axis}
            own, theirs = f"{own}_proj.{{kind}}", f"{theirs}.{{kind}}"
            yield layer(f"mixer.{own}", f"mlp.{theirs}", **how)
            shared = f"mixer.experts._shared_experts._layer.{own}"
            yield layer(f"mixer.shared_experts.{own}", f"mlp.shared_experts.{theirs}", shared, **how)
            experts = f"mixer.experts.{{expert}}.{own}", f"mlp.experts.experts.{{expert}}.{theirs}"
            yield layer(*experts, f"{routed}{stack}_{{kind}}", **how)

    def _vision_rows(self) -> list[Row]:
        heads, layer = self.config.vision_config.num_attention_heads, "vision_model.decoder.layers.{n}."

        def patches(name: str, megatron: str, vllm: str, **how: Any) -> Row:
            published = f"{_RADIO}model.patch_generator.{name}"
            return Row(published, f"vision_model.{megatron}", f"vision_model.embeddings.{vllm}", **how)

        def block(name: str, megatron: str | None, vllm: str | None = None, parts: int = 0, **how: Any) -> Row:
            whole = f"{_BLOCKS}{{n}}.{name}"
            return Row(
                tuple(part_name(whole, part) for part in range(parts)) or whole,
                megatron and layer + megatron,
                f"vision_model.encoder.layer.{{n}}.{vllm or name}",
                native=True,
                **how,
            )

        qkv, by_head = "self_attention.linear_qkv.", {"divides": heads, "may_replicate": True}
        return [
            patches("cls_token.token", "class_token", "cls_register_token"),
            patches("pos_embed", "position_embeddings", "position_embedding"),
            patches("embedder.weight", "embedder.weight", "patch_projection.weight", native=True),
            patches("video_embedder.weight", "video_embedder.weight", "video_patch_projection.weight", native=True),
            block("attn.qkv.{kind}", qkv + "{kind}", "attention.qkv.{kind}", 3, groups=heads, split=0, **by_head),
            block(
                "attn.proj.{kind}", "self_attention.linear_proj.{kind}", "attention.proj.{kind}", 0, split=1, **by_head
            ),
            block("norm1.{kind}", qkv + "layer_norm_{kind}", alias=layer + "input_layernorm.{kind}"),
            block("norm2.{kind}", "mlp.linear_fc1.layer_norm_{kind}", alias=layer + "pre_mlp_layernorm.{kind}"),
            block("mlp.fc1.{kind}", "mlp.linear_fc1.{kind}", split=0, may_replicate=True),
            block("mlp.fc2.{kind}", "mlp.linear_fc2.{kind}", split=1, may_replicate=True),
            block("layer_scale{k}.lambda1", None),
            Row(f"{_RADIO}summary_idxs", None, "vision_model.summary_idxs"),
            Row(
                "vision_projector.vision_final_layernorm.{kind}",
                "vision_model.decoder.final_layernorm.{kind}",
                "vision_final_layernorm.{kind}",
                native=True,
            ),
        ]

    @property
    def defaults(self) -> dict[str, Tensor]:
        vision = self.config.vision_config
        scale = torch.full([vision.hidden_size], vision.layerscale_value, dtype=self.config.dtype or torch.float32)
        found = {name: scale for name in self.shapes if name.endswith(".lambda1")}
        found |= {name: torch.tensor(0) for name in self.shapes if name.endswith(".num_batches_tracked")}
        return found | {f"{_RADIO}summary_idxs": torch.tensor(vision.summary_idxs)}

    def for_megatron(self, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
        """Its RADIO has no layer scales. The published ones are all one; tuned ones go into the layers before them."""
        tensors, defaults = dict(tensors), self.defaults
        for name in [name for name in defaults if name.endswith(".lambda1")]:
            stored = tensors.get(name, held(defaults[name]))
            if (scale := stored.read().float()).eq(1).all():
                continue
            logger.warning_once("Megatron has no vision layer scales: they are multiplied into the weights")
            block, which, _ = name.rsplit(".", 2)
            for key in (f"{block}.{_SCALED[which]}.{kind}" for kind in ("weight", "bias")):
                tensors[key] = _rows_times(tensors[key], scale)
            tensors[name] = held(torch.ones_like(scale)).to(stored.dtype)
        return tensors

    def vllm_constants(self) -> dict[str, Tensor]:
        kinds = enumerate(self.config.text_config.layers_block_type)
        return self._decoder.vllm_constants("mixer", [number for number, kind in kinds if kind == "full_attention"])

    def vllm_files(self, files: Files) -> Files:
        return served_files(self.config, self.model_class.published_architecture, files)


def _rows_times(tensor: Lazy, scale: Tensor) -> Lazy:
    factors = scale.view(-1, *[1] * len(tensor.shape[1:]))
    return tensor.map(lambda values: (values * factors).to(values.dtype), tensor.shape)


def _projector_rows(published: str, names: tuple[str, ...], megatron: str, vllm: str) -> Iterator[Row]:
    for own, theirs in zip(names, ("linear_fc1.layer_norm_", "linear_fc1.", "linear_fc2."), strict=True):
        name = f"{own}.{{kind}}"
        yield Row(published + name, f"{megatron}.encoder.{theirs}{{kind}}", vllm + name, native=True)

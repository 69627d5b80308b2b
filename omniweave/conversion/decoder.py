"""The rows that decoders have in common."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from omniweave.conversion.table import Row


@dataclass(frozen=True)
class Decoder:
    """Each prefix is that of the module which holds the head, in its layout."""

    config: Any
    published: str
    megatron: str
    vllm: str
    body: str = "model."  # what follows the published prefix, but for the head
    stacked: bool = True

    def layer(self, published: str | tuple[str, ...], megatron: str, vllm: str | None = None, **how: Any) -> Row:
        names = (published,) if isinstance(published, str) else published
        layer = self.megatron + "decoder.layers.{layer}."
        if "alias" in how:
            how["alias"] = layer + how["alias"]
        sources = tuple(self.published + self.body + "layers.{layer}." + name for name in names)
        vllm = self.vllm + "model.layers.{layer}." + (vllm or names[0])
        return Row(sources, layer + megatron, vllm, native=True, stacked=self.stacked, **how)

    def _outer(self, name: str, megatron: str, **how: Any) -> Row:
        return Row(self.published + name, self.megatron + megatron, self.vllm + name, native=True, **how)

    def vocabulary_rows(self, embedding: str = "embed_tokens") -> list[Row]:
        row = self._outer("model.embed_tokens.weight", "embedding.word_embeddings.weight", vocabulary=True, split=0)
        return [
            replace(row, published=f"{self.published}{self.body}{embedding}.weight"),
            self._outer("lm_head.weight", "output_layer.weight", vocabulary=True, split=0),
        ]

    def attention_rows(self, block: str = "self_attn") -> list[Row]:
        queries, groups = self.config.num_attention_heads, self.config.num_key_value_heads
        return [
            self.layer(
                tuple(f"{block}.{part}_proj.{{kind}}" for part in "qkv"),
                "self_attention.linear_qkv.{kind}",
                block + ".qkv_proj.{kind}",
                groups=groups,
                lora=("linear_q", "linear_k", "linear_v"),
                split=0,
                heads=(queries, groups, groups),
            ),
            self.layer(block + ".o_proj.{kind}", "self_attention.linear_proj.{kind}", lora=("linear_proj",), split=1),
        ]

    def _common_rows(self, has_experts: bool) -> list[Row]:
        return [
            *self.vocabulary_rows(),
            *self.attention_rows(),
            self._outer("model.norm.weight", "decoder.final_layernorm.weight"),
            self.layer(
                "input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight", alias="input_layernorm.weight"
            ),
            self.layer("self_attn.q_norm.weight", "self_attention.q_layernorm.weight"),
            self.layer("self_attn.k_norm.weight", "self_attention.k_layernorm.weight"),
            # Before experts, Megatron's local spec saves the first name and its Transformer Engine spec the second.
            self.layer(
                "post_attention_layernorm.weight",
                "mlp.linear_fc1.layer_norm_weight",
                alias="pre_mlp_layernorm.weight",
                writes_alias=has_experts,
            ),
        ]

    def dense_rows(self) -> list[Row]:
        return [
            *self._common_rows(has_experts=False),
            self.layer(
                ("mlp.gate_proj.{kind}", "mlp.up_proj.{kind}"),
                "mlp.linear_fc1.{kind}",
                "mlp.gate_up_proj.{kind}",
                lora=("linear_fc1_gate", "linear_fc1_up"),
                split=0,
            ),
            self.layer("mlp.down_proj.{kind}", "mlp.linear_fc2.{kind}", lora=("linear_fc2",), split=1),
        ]

    def expert_rows(self) -> list[Row]:
        return [
            *self._common_rows(has_experts=True),
            self.layer("mlp.gate.weight", "mlp.router.weight", "mlp.experts.gate.weight"),
            self.layer(
                ("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"),
                "mlp.experts.experts.{expert}.linear_fc1.weight",
                "mlp.experts.routed_experts.w13_weight",
                lora=("linear_fc1_gate", "linear_fc1_up"),
                split=0,
            ),
            self.layer(
                "mlp.experts.{expert}.down_proj.weight",
                "mlp.experts.experts.{expert}.linear_fc2.weight",
                "mlp.experts.routed_experts.w2_weight",
                lora=("linear_fc2",),
                split=1,
            ),
        ]

    def vllm_constants(self, block: str = "self_attn", layers: Iterable[int] | None = None) -> dict[str, Tensor]:
        """The scales of a quantised KV cache, which are one without it."""
        return {
            f"{self.vllm}model.layers.{layer}.{block}.attn._{part}_scale": torch.tensor(1.0)
            for layer in (range(self.config.num_hidden_layers) if layers is None else layers)
            for part in ("q", "k", "v", "prob")
        }

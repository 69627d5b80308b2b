"""The rows that decoders of the Llama and Qwen3-MoE kind have in common."""

from dataclasses import dataclass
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

    def _layer(self, published: str | tuple[str, ...], megatron: str, vllm: str | None = None, **how: Any) -> Row:
        names = (published,) if isinstance(published, str) else published
        layer = self.megatron + "decoder.layers.{layer}."
        if "alias" in how:
            how["alias"] = layer + how["alias"]
        sources = tuple(self.published + "model.layers.{layer}." + name for name in names)
        return Row(
            sources, layer + megatron, self.vllm + "model.layers.{layer}." + (vllm or names[0]), native=True, **how
        )

    def _outer(self, name: str, megatron: str, **how: Any) -> Row:
        return Row(self.published + name, self.megatron + megatron, self.vllm + name, native=True, **how)

    def _common_rows(self, has_experts: bool) -> list[Row]:
        queries, groups = self.config.num_attention_heads, self.config.num_key_value_heads
        return [
            self._outer("model.embed_tokens.weight", "embedding.word_embeddings.weight", vocabulary=True, split=0),
            self._outer("lm_head.weight", "output_layer.weight", vocabulary=True, split=0),
            self._outer("model.norm.weight", "decoder.final_layernorm.weight"),
            self._layer(
                "input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight", alias="input_layernorm.weight"
            ),
            self._layer(
                ("self_attn.q_proj.{kind}", "self_attn.k_proj.{kind}", "self_attn.v_proj.{kind}"),
                "self_attention.linear_qkv.{kind}",
                "self_attn.qkv_proj.{kind}",
                groups=groups,
                lora=("linear_q", "linear_k", "linear_v"),
                split=0,
                heads=(queries, groups, groups),
            ),
            self._layer("self_attn.o_proj.{kind}", "self_attention.linear_proj.{kind}", lora=("linear_proj",), split=1),
            self._layer("self_attn.q_norm.weight", "self_attention.q_layernorm.weight"),
            self._layer("self_attn.k_norm.weight", "self_attention.k_layernorm.weight"),
            # Before experts, Megatron's local spec saves the first name and its Transformer Engine spec the second.
            self._layer(
                "post_attention_layernorm.weight",
                "mlp.linear_fc1.layer_norm_weight",
                alias="pre_mlp_layernorm.weight",
                writes_alias=has_experts,
            ),
        ]

    def dense_rows(self) -> list[Row]:
        return [
            *self._common_rows(has_experts=False),
            self._layer(
                ("mlp.gate_proj.{kind}", "mlp.up_proj.{kind}"),
                "mlp.linear_fc1.{kind}",
                "mlp.gate_up_proj.{kind}",
                lora=("linear_fc1_gate", "linear_fc1_up"),
                split=0,
            ),
            self._layer("mlp.down_proj.{kind}", "mlp.linear_fc2.{kind}", lora=("linear_fc2",), split=1),
        ]

    def expert_rows(self) -> list[Row]:
        return [
            *self._common_rows(has_experts=True),
            self._layer("mlp.gate.weight", "mlp.router.weight", "mlp.experts.gate.weight"),
            self._layer(
                ("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"),
                "mlp.experts.experts.{expert}.linear_fc1.weight",
                "mlp.experts.routed_experts.w13_weight",
                lora=("linear_fc1_gate", "linear_fc1_up"),
                split=0,
            ),
            self._layer(
                "mlp.experts.{expert}.down_proj.weight",
                "mlp.experts.experts.{expert}.linear_fc2.weight",
                "mlp.experts.routed_experts.w2_weight",
                lora=("linear_fc2",),
                split=1,
            ),
        ]

    def vllm_constants(self) -> dict[str, Tensor]:
        """The scales of a quantised KV cache, which are one without it."""
        return {
            f"{self.vllm}model.layers.{layer}.self_attn.attn._{part}_scale": torch.tensor(1.0)
            for layer in range(self.config.num_hidden_layers)
            for part in ("q", "k", "v", "prob")
        }

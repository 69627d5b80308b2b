"""Upstream's Qwen3-Omni layers, with a packed forward pass beside their own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as upstream

from omniweave.modeling.attention import attention
from omniweave.modeling.attention_kernels import Segments, to_device
from omniweave.modeling.elementwise import rms_norm
from omniweave.modeling.experts import factored_adapters
from omniweave.modeling.layers import packed_attention, vision_block
from omniweave.modeling.linear import project
from omniweave.modeling.mlp import gated_mlp
from omniweave.processing.qwen3_omni.mel import audio_tokens


def _routed(block: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The experts' output, and the router's logits."""
    logits, weights, choices = block.gate(rows)
    with factored_adapters(block.experts) as experts:
        return experts(rows, choices, weights), logits


class Qwen3OmniMoeBlock(upstream.Qwen3OmniMoeThinkerTextSparseMoeBlock):
    def forward(self, hidden_states: Tensor, with_router_logits: bool = False) -> Any:
        output, logits = _routed(self, hidden_states.flatten(0, -2))
        return (output.view_as(hidden_states), logits) if with_router_logits else output.view_as(hidden_states)


class Qwen3OmniTalkerMoeBlock(upstream.Qwen3OmniMoeTalkerTextSparseMoeBlock):
    def forward(self, hidden_states: Tensor, with_router_logits: bool = False) -> Any:
        rows = hidden_states.flatten(0, -2)
        output, logits = _routed(self, rows)
        output = output + self.shared_expert_gate(rows).sigmoid() * gated_mlp(self.shared_expert, rows)
        return (output.view_as(hidden_states), logits) if with_router_logits else output.view_as(hidden_states)


def _packed_layer(layer: Any, rows: Tensor, position_embeddings: Any, layout: Any, kept: list[Any]) -> Any:
    rows = packed_attention(layer, rows, position_embeddings, layout, kept)
    normed = rms_norm(layer.post_attention_layernorm, rows)
    if not isinstance(layer.mlp, Qwen3OmniMoeBlock | Qwen3OmniTalkerMoeBlock):
        return rows + gated_mlp(layer.mlp, normed), None
    output, router_logits = layer.mlp(normed, with_router_logits=True)
    return rows + output, router_logits


class Qwen3OmniDecoderLayer(upstream.Qwen3OmniMoeThinkerTextDecoderLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _packed_layer(self, *args, **kwargs) if "layout" in kwargs else super().forward(*args, **kwargs)


class Qwen3OmniTalkerLayer(upstream.Qwen3OmniMoeTalkerDecoderLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _packed_layer(self, *args, **kwargs) if "layout" in kwargs else super().forward(*args, **kwargs)


class Qwen3OmniVisionBlock(upstream.Qwen3OmniMoeVisionBlock):
    def forward(self, hidden_states: Tensor, segments: Segments | None = None, **kwargs: Any) -> Tensor:
        if segments is None:
            return super().forward(hidden_states, **kwargs)
        mlp = self.mlp.linear_fc1, self.mlp.act_fn, self.mlp.linear_fc2
        return vision_block(self, mlp, hidden_states, kwargs["position_embeddings"], segments)


class Qwen3OmniAudioAttention(upstream.Qwen3OmniMoeAudioAttention):
    def forward(self, hidden_states: Tensor, cu_seqlens: Segments, **kwargs: Any) -> Tensor:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(each, hidden_states).unflatten(1, (self.num_heads, -1)) for each in projections)
        return project(self.out_proj, attention(q, k, v, cu_seqlens, self.scaling))


class Qwen3OmniAudioEncoder(upstream.Qwen3OmniMoeAudioEncoder):
    """Encodes every clip as upstream encodes it alone; there, a clip under a second depends on its batch mates."""

    def forward(self, input_features: Tensor, feature_lens: Any, **kwargs: Any) -> BaseModelOutputWithPooling:
        lengths, chunk = np.array(feature_lens.tolist()), 2 * self.n_window
        device = input_features.device
        counts = -(-lengths // chunk)
        starts = np.concatenate([np.arange(0, length, chunk) for length in lengths])
        filled = np.minimum(np.repeat(lengths, counts) - starts, chunk)
        # Alone, a clip's chunks are as wide as its longest, and the convolutions see zeros beyond that.
        widths = np.repeat(np.minimum(lengths, chunk), counts)
        columns = np.arange(widths.max())

        frames = input_features.T.to(self.conv_out.weight.dtype)
        chunks = frames.new_zeros(len(filled) * len(columns), frames.shape[1])
        chunks = chunks.index_copy(0, to_device(np.flatnonzero(columns < filled[:, None]), device), frames)
        chunks = chunks.view(len(filled), 1, len(columns), -1).transpose(2, 3)
        embedded = torch.cat(
            [
                self._convolve(chunks[start : start + self.conv_chunksize], widths[start : start + self.conv_chunksize])
                for start in range(0, len(chunks), self.conv_chunksize)
            ]
        )
        embedded = embedded + self.positional_embedding(embedded.shape[1]).to(embedded)
        kept = np.flatnonzero(np.arange(embedded.shape[1]) < -(-filled[:, None] // 8))
        rows = embedded.flatten(0, 1).index_select(0, to_device(kept, embedded.device))

        window = audio_tokens(chunk) * (self.n_window_infer // chunk)
        tokens = [audio_tokens(length) for length in lengths]
        windows = np.concatenate([np.minimum(count - np.arange(0, count, window), window) for count in tokens])
        segments = Segments.bidirectional(windows)
        for layer in self.layers:
            (rows,) = layer(rows, segments)
        rows = self.proj2(self.act(self.proj1(self.ln_post(rows))))
        return BaseModelOutputWithPooling(last_hidden_state=rows, pooler_output=rows)

    def _convolve(self, chunks: Tensor, widths: np.ndarray) -> Tensor:
        chunks = chunks.contiguous(memory_format=torch.channels_last)
        for convolution in (self.conv2d1, self.conv2d2, self.conv2d3):
            chunks, widths = F.gelu(convolution(chunks)), -(-widths // 2)
            if widths.min() < chunks.shape[3]:
                chunks = chunks * to_device(np.arange(chunks.shape[3]) < widths[:, None], chunks.device)[:, None, None]
        return self.conv_out(chunks.permute(0, 3, 1, 2).flatten(2))

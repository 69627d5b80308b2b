"""RADIO and Parakeet on all of a pack's media at once, each item as upstream encodes it alone in evaluation mode."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.nemotron_h_omni import modeling_nemotron_h_omni as omni
from transformers.models.parakeet import modeling_parakeet as parakeet
from transformers.models.radio import modeling_radio as radio

from omniweave.modeling.attention import attention
from omniweave.modeling.attention_kernels import Segments, to_device
from omniweave.modeling.elementwise import rms_norm
from omniweave.modeling.kernels import NeverTraining
from omniweave.modeling.linear import project
from omniweave.modeling.mlp import gated_mlp
from omniweave.modeling.nemotron_omni.layers import ungated_mlp
from omniweave.processing.nemotron_omni.mel import audio_tokens
from omniweave.processing.nemotron_omni.parts import check_mel_bins, check_temporal_patch_size

Shapes = Sequence[tuple[int, ...]]


class NemotronOmniProjector(omni.NemotronH_Omni_Reasoning_V3MultiModalProjector):
    def forward(self, image_features: Tensor) -> Tensor:
        rows = rms_norm(self.layer_norm, image_features.flatten(0, -2))
        return ungated_mlp(self.linear_1, self.act, self.linear_2, rows).unflatten(0, image_features.shape[:-1])


class NemotronOmniPatchEmbeddings(radio.RadioPatchEmbeddings):
    def forward(self, pixel_values: Tensor, *args: Any, shapes: Shapes | None = None, **kwargs: Any) -> Tensor:
        """With `shapes`, every image's or group's prefix tokens and then its patches, as rows."""
        if shapes is None:
            return super().forward(pixel_values, *args, **kwargs)
        pixels, pieces = pixel_values.to(self.position_embedding.dtype), []
        embedders = [each for each in (self.patch_projection, self.video_patch_projection) if each is not None]
        for shape, own in zip(shapes, pixels.split([math.prod(shape) for shape in shapes]), strict=True):
            groups, height, width, frames = shape
            check_temporal_patch_size(frames, embedders[-1].in_features // pixels.shape[1])
            patches = project(embedders[frames > 1], own.reshape(groups * height * width, -1))
            patches = patches.unflatten(0, (groups, -1)) + self._interpolate_position_embedding(
                (height, width), pixels.dtype
            )
            pieces.append(torch.cat([self.cls_register_token.expand(groups, -1, -1), patches], 1).flatten(0, 1))
        if torch.is_grad_enabled():
            # DDP waits for a gradient from both embedders, whatever this rank's media.
            pieces += [each(pixels.new_zeros(0, each.in_features)) for each in embedders]
        return torch.cat(pieces)


class NemotronOmniVisionLayer(radio.RadioLayer):
    def forward(self, hidden_states: Tensor, *args: Any, segments: Segments | None = None, **kwargs: Any) -> Tensor:
        if segments is None:
            return super().forward(hidden_states, *args, **kwargs)
        block, mlp, normed = self.attention, self.mlp, self.norm1(hidden_states)
        projections = block.q_proj, block.k_proj, block.v_proj
        q, k, v = (project(each, normed).unflatten(1, (-1, block.head_dim)) for each in projections)
        rows = hidden_states + self.layer_scale1(project(block.o_proj, attention(q, k, v, segments, block.scaling)))
        if isinstance(mlp, radio.RadioSwiGLUFFN):
            return rows + self.layer_scale2(gated_mlp(mlp, self.norm2(rows)))
        return rows + self.layer_scale2(ungated_mlp(mlp.fc1, mlp.activation_fn, mlp.fc2, self.norm2(rows)))


def encode_pictures(model: Any, pixels: Tensor, shapes: Shapes) -> Tensor:
    tower, merge = model.vision_model, round(1 / model.config.downsample_ratio)
    grids = [shape[1:3] for shape in shapes for _ in range(shape[0])]
    prefix = tower.config.num_summary_tokens
    segments = Segments.bidirectional(prefix + np.prod(grids, 1))
    rows = tower.embeddings(pixels, shapes=shapes)
    for layer in tower.encoder.layer:
        rows = layer(rows, segments=segments)
    # One look-up drops the prefix tokens and brings the patches of each square together.
    squares = [
        start + prefix + np.arange(height * width).reshape(height // merge, merge, -1, merge).swapaxes(1, 2).ravel()
        for start, (height, width) in zip(segments.query_bounds, grids, strict=False)
    ]
    rows = rows.index_select(0, to_device(np.concatenate(squares), rows.device))
    rows = rows if model.vision_final_layernorm is None else model.vision_final_layernorm(rows)
    return model.multi_modal_projector(rows.view(-1, merge**2 * rows.shape[1]))


class _Clip(NamedTuple):
    mask: Tensor | None  # None unless its last token is padding
    positions: Tensor


class NemotronOmniBatchNorm(NeverTraining, nn.BatchNorm1d):
    """Batch statistics would mix clips, and would change a frozen encoder."""

    def forward(self, input: Tensor) -> Tensor:
        # Mixed precision casts the weights but not the statistics.
        assert self.running_mean is not None and self.running_var is not None
        statistics = self.running_mean.float(), self.running_var.float()
        return F.batch_norm(input.float(), *statistics, self.weight.float(), self.bias.float(), eps=self.eps).to(input)


class NemotronOmniSoundAttention(NeverTraining, parakeet.ParakeetEncoderAttention):
    """Without dropout."""


class NemotronOmniSubsampling(parakeet.ParakeetEncoderSubsamplingConv2D):
    def forward(self, input_features: Tensor, attention_mask: Any = None, frames: list[int] | None = None) -> Tensor:
        subsample = super().forward
        if frames is None:
            return subsample(input_features, attention_mask)
        clips = input_features.to(self.linear.weight.dtype).split(frames)
        masks = [torch.arange(count, device=input_features.device) < count - 1 for count in frames]
        return torch.cat([subsample(clip[None], mask[None])[0] for clip, mask in zip(clips, masks, strict=True)])


class NemotronOmniSoundLayer(parakeet.ParakeetEncoderBlock):
    def forward(self, hidden_states: Tensor, *args: Any, clips: list[_Clip] | None = None, **kwargs: Any) -> Tensor:
        if clips is None:
            return super().forward(hidden_states, *args, **kwargs)
        rows, mixed = _half_step(self.feed_forward1, self.norm_feed_forward1, hidden_states), []
        lengths = [(clip.positions.shape[1] + 1) // 2 for clip in clips]
        for own, (mask, positions) in zip(rows[None].split(lengths, 1), clips, strict=True):
            own = own + self.self_attn(self.norm_self_att(own), positions, mask)[0]
            mixed.append(own + self.conv(self.norm_conv(own), mask))
        return self.norm_out(_half_step(self.feed_forward2, self.norm_feed_forward2, torch.cat(mixed, 1)[0]))


def _half_step(mlp: Any, norm: nn.Module, rows: Tensor) -> Tensor:
    return rows.add(ungated_mlp(mlp.linear1, mlp.activation, mlp.linear2, norm(rows)), alpha=0.5)


def encode_sounds(model: Any, mels: Tensor, shapes: Shapes) -> Tensor:
    tower, frames, clips = model.audio_tower, [shape[0] for shape in shapes], []
    check_mel_bins(mels.shape[1], tower.config.num_mel_bins)
    rows = tower.subsampling(mels, frames=frames) * tower.input_scale
    for count in frames:
        tokens, heard = (audio_tokens(each, tower.config.subsampling_factor) for each in (count, count - 1))
        is_heard = torch.arange(tokens, device=rows.device) < heard
        mask = None if heard == tokens else (is_heard & is_heard[:, None])[None, None]
        clips.append(_Clip(mask, tower.encode_positions(rows[None, :tokens])))
    for layer in tower.layers:
        rows = layer(rows, clips=clips)
    return model.embed_audio(rows)

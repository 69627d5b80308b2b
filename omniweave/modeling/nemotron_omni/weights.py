"""Between Nemotron Omni's tensors in memory and on disk."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter

from omniweave.modeling.weights import part_name

_PATCHES = "vision_model.radio_model.model.patch_generator."
_PUBLISHED_PREFIXES = {
    "language_model.model.": "language_model.backbone.",
    "vision_model.embeddings.video_patch_projection": f"{_PATCHES}video_embedder",
    "vision_model.embeddings.patch_projection": f"{_PATCHES}embedder",
    "vision_model.embeddings.position_embedding": f"{_PATCHES}pos_embed",
    "vision_model.embeddings.cls_register_token": f"{_PATCHES}cls_token.token",
    "vision_model.encoder.layer.": "vision_model.radio_model.model.blocks.",
    "vision_model.summary_idxs": "vision_model.radio_model.summary_idxs",
    "vision_final_layernorm.": "vision_projector.vision_final_layernorm.",
    "multi_modal_projector.layer_norm.": "mlp1.0.",
    "multi_modal_projector.linear_1.": "mlp1.1.",
    "multi_modal_projector.linear_2.": "mlp1.3.",
    "audio_tower.": "sound_encoder.encoder.",
    "embed_audio.layer_norm.": "sound_projection.norm.",
    "embed_audio.linear_": "sound_projection.linear",
}


def published_views(name: str, tensor: Tensor) -> dict[str, Tensor]:
    for own, published in _PUBLISHED_PREFIXES.items():
        name = published + name.removeprefix(own) if name.startswith(own) else name
    if match := re.fullmatch(r"(.+)\.attention\.([qkvo])_proj\.(\w+)", name):
        block, part, kind = match.groups()
        is_fused = part != "o"
        name = part_name(f"{block}.attn.qkv.{kind}", "qkv".index(part)) if is_fused else f"{block}.attn.proj.{kind}"
    stem, _, last = name.rpartition(".")
    if stem.endswith(".experts"):
        return {f"{stem}.{number}.{last}.weight": expert for number, expert in enumerate(tensor)}
    return {name: tensor}


class _ChunkWhole(Chunk):
    """Under FSDP a rank reads only its rows of the fused tensor, and upstream would cut those into Q, K and V."""

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        like = kwargs["model"].get_parameter(kwargs["full_layer_name"])
        if not isinstance(like, DTensor):
            return super().convert(input_dict, **kwargs)
        ((key, (rows,)),), spread = input_dict.items(), (like.device_mesh, like.placements)
        fused = torch.empty(3 * len(like), *like.shape[1:], device="meta")
        whole = DTensor.from_local(rows, *spread, shape=fused.shape, stride=fused.stride()).full_tensor()
        parts = super().convert({key: whole}, **kwargs)
        return {name: distribute_tensor(each, *spread, src_data_rank=None).to_local() for name, each in parts.items()}


def loading_conversions() -> list[Any]:
    qkv = WeightConverter(r"\.attn\.qkv", [f".attention.{part}_proj" for part in "qkv"], [_ChunkWhole()])
    return [*get_checkpoint_conversion_mapping("NemotronH_Omni_Reasoning_V3"), qkv]

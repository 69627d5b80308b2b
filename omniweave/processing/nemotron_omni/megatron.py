"""A sample's media as Megatron-Bridge's Nemotron Omni step takes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from omniweave.processing.nemotron_omni.mel import audio_inputs, audio_tokens
from omniweave.processing.patches import Patches
from omniweave.processing.sample import Placement, Sample

_NAMES = "pixel_values", "imgs_sizes", "num_frames", "num_image_tiles", "num_patches", "sound_clips", "sound_length"


def for_megatron(sample: Sample, processor: Any) -> Sample:
    """Megatron's encoder leaves out a clip's last frame, which is padding. One clip in eight then loses a token."""
    factor = processor.audio_subsampling_factor
    clips = [placed for placed in sample.media if placed.item.tower == "audio"]
    extra = [each.where[-1] for each in clips if audio_tokens(each.item.shape[0] - 1, factor) < each.item.tokens]
    kept = np.delete(np.arange(len(sample)), extra)
    media = [replace(each, where=np.flatnonzero(np.isin(kept, each.where))) for each in sample.media]
    return Sample(sample.input_ids[kept], sample.labels[kept], sample.positions[:, : len(kept)], media)


def media_fields(media: Sequence[Placement]) -> dict[str, torch.Tensor | None]:
    fields: dict[str, torch.Tensor | None] = dict.fromkeys(_NAMES)
    pictures = [placed.item for placed in media if isinstance(placed.item, Patches)]
    # A video that skips the temporal embedder is a run of images.
    items = [
        part
        for item in pictures
        for part in ([item] if item.shape[3] > 1 else [item.part(frame, frame + 1) for frame in range(item.blocks)])
    ]
    if items:
        by_frame = [item.pixel_values().view(*item.shape, -1).permute(0, 3, 1, 2, 4).flatten(0, 3) for item in pictures]
        sizes = [[side * item.format.patch_size for side in item.shape[1:3]] for item in items for _ in item.frames]
        tokens = [item.tokens // item.blocks for item in items for _ in range(item.blocks)]
        fields["pixel_values"] = torch.cat(by_frame)[None]
        fields["imgs_sizes"] = torch.tensor(sizes)
        fields["num_frames"] = torch.tensor([len(item.frames) for item in items])
        fields["num_image_tiles"] = torch.tensor(tokens, dtype=torch.int32)
        fields["num_patches"] = torch.ones(len(items), dtype=torch.int64)
    if sound := audio_inputs([placed.item.load() for placed in media if placed.item.tower == "audio"]):
        fields["sound_clips"], fields["sound_length"] = sound["input_features"], sound["input_features_mask"].sum(1)
    return fields

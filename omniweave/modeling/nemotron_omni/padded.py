"""The media of an ordinary padded batch. Images and videos share one placeholder, and fill it in their own order."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omniweave.errors import DataError
from omniweave.modeling.padded import flat_patches
from omniweave.processing.nemotron_omni.mel import audio_tokens
from omniweave.processing.nemotron_omni.tiles import patch_rows
from omniweave.processing.sample import DecodedItem

MEDIA_INPUTS = (
    *("pixel_values", "image_grid_hw", "pixel_values_videos", "video_grid_thw", "is_video"),
    *("input_features", "input_features_mask"),
)


def pictures(config: Any, inputs: Mapping[str, Any]) -> list[DecodedItem]:
    images, videos = _images(inputs), _videos(inputs, config.vision_config.patch_size)
    if images and videos:
        order = inputs["is_video"].flatten().tolist() if inputs.get("is_video") is not None else []
        if (order.count(False), order.count(True)) != (len(images), len(videos)):
            raise DataError("images and videos together need their order in is_video, which the processor returns")
        ordered = [(videos if is_video else images).pop(0) for is_video in order]
    else:
        ordered = images + videos
    patches = round(1 / config.downsample_ratio) ** 2
    return [DecodedItem("vision", shape, len(rows) // shape[3] // patches, rows) for shape, rows in ordered]


def _images(inputs: Mapping[str, Any]) -> list[tuple[tuple[int, ...], Tensor]]:
    if inputs.get("pixel_values") is None:
        return []
    if inputs.get("image_grid_hw") is None:
        raise DataError("pixel values need their image_grid_hw, which the processor returns")
    rows, grids = flat_patches(inputs["pixel_values"], F.pad(inputs["image_grid_hw"], (1, 0), value=1))
    return [((*grid, 1), own) for grid, own in zip(grids.tolist(), rows.split(grids.prod(1).tolist()), strict=True)]


def _videos(inputs: Mapping[str, Any], patch: int) -> list[tuple[tuple[int, ...], Tensor]]:
    if (padded := inputs.get("pixel_values_videos")) is None:
        return []
    if padded.ndim < 5:
        raise DataError("pixel_values_videos must be (videos, groups of frames, frames x 3, height, width)")
    padded, given = padded.flatten(0, -5), inputs.get("video_grid_thw")
    whole = padded.shape[1], padded.shape[3] // patch, padded.shape[4] // patch
    grids = [whole] * len(padded) if given is None else given.reshape(-1, 3).tolist()
    videos: list[tuple[tuple[int, ...], Tensor]] = []
    for video, (groups, height, width) in zip(padded, grids, strict=True):
        frames = video[:groups, :, : height * patch, : width * patch].unflatten(1, (-1, 3))
        videos.append(((groups, height, width, frames.shape[1]), patch_rows(frames, patch)))
    return videos


def require_sound_encoder(config: Any) -> None:
    if config.audio_config is None:
        raise DataError("this checkpoint has no sound encoder, and takes no audio")


def sounds(config: Any, inputs: Mapping[str, Any]) -> list[DecodedItem]:
    if (features := inputs.get("input_features")) is None:
        return []
    require_sound_encoder(config)
    if (masks := inputs.get("input_features_mask")) is None:
        raise DataError("input_features need their input_features_mask, which the processor returns")
    clips = [
        F.pad(clip[mask], (0, 0, 0, 1))
        for clip, mask in zip(features.flatten(0, -3), masks.flatten(0, -2).to(torch.bool), strict=True)
    ]
    factor = config.audio_config.subsampling_factor
    return [DecodedItem("audio", (len(clip),), audio_tokens(len(clip), factor), clip) for clip in clips]


def refuse_flattened(inputs: Mapping[str, Any]) -> None:
    """Upstream's Mamba layers would carry their state from one sample of a row into the next."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    is_flattened = any(inputs.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx"))
    if positions is not None and positions.shape[-1] > 1 and not is_flattened:
        restarts = positions.diff() < 0
        if mask is not None and mask.ndim == 2:
            real = mask[:, -positions.shape[-1] :].bool()
            restarts = restarts & real[:, 1:] & real[:, :-1]
        is_flattened = bool(restarts.any())
    if is_flattened:
        raise DataError("position_ids, cu_seq_lens and seq_idx do not separate samples here: use PackingCallback.pack")

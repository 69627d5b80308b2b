"""Take an ordinary padded batch apart into samples, so that it can run as a pack."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omniweave.errors import DataError
from omniweave.processing.sample import IGNORED, DecodedItem, Placement, Sample

UNPLACED = np.zeros(0, np.int64)


def check_placeholders(kind: str, placeholders: int, features: int) -> None:
    if placeholders != features:
        raise DataError(
            f"the text has {placeholders} {kind} placeholder(s), but the {kind} input gives {features} feature(s)"
        )


def unpad(
    inputs: Mapping[str, Any],
    media: Mapping[str, tuple[Sequence[int], Sequence[Placement]]],
    positions: Callable[[int, Sequence[Placement]], np.ndarray],
) -> list[Sample]:
    """One sample per row.

    Args:
        inputs: `input_ids`, and perhaps a 2-D `attention_mask` and `labels`.
        media: for each kind, its placeholder ids and the batch's items in order, not yet placed.
    """
    ids = inputs["input_ids"].cpu().numpy()
    mask, labels = inputs.get("attention_mask"), inputs.get("labels")
    real = np.ones_like(ids, bool) if mask is None else mask.cpu().numpy().astype(bool)
    if mask is not None and mask.max() > 1:
        raise DataError("attention_mask may hold only 0 and 1; to pack samples, use PackingCallback.pack")
    labels = np.full_like(ids, IGNORED) if labels is None else labels.cpu().numpy()
    bounds = np.r_[0, np.cumsum(real.sum(1))]

    placed: list[list[Placement]] = [[] for _ in ids]
    for kind, (placeholder_ids, items) in media.items():
        where = np.flatnonzero(np.isin(ids[real], placeholder_ids))
        check_placeholders(kind, len(where), sum(each.item.tokens for each in items))
        for each in items:
            own, where = np.split(where, [each.item.tokens])
            row = int(np.searchsorted(bounds, own[0], "right")) - 1
            if own[-1] >= bounds[row + 1]:
                raise DataError(f"the {kind} placeholders of row {row + 1} do not match its {kind} features")
            placed[row].append(replace(each, where=own - bounds[row]))
    return [
        Sample(row_ids[keep].astype(np.int64), row_labels[keep], positions(int(keep.sum()), row_media), row_media)
        for row_ids, row_labels, keep, row_media in zip(ids, labels, real, placed, strict=True)
    ]


def vision_items(pixel_values: Tensor | None, grid_thw: Tensor | None, merge_size: int) -> list[DecodedItem]:
    if pixel_values is None:
        return []
    patches, grids = flat_patches(pixel_values, grid_thw)
    shapes = [tuple(grid) for grid in grids.tolist()]
    pieces = patches.split([math.prod(shape) for shape in shapes])
    return [
        DecodedItem("vision", shape, len(each) // merge_size**2, each)
        for shape, each in zip(shapes, pieces, strict=True)
    ]


def flat_patches(pixel_values: Tensor, grid_thw: Tensor | None) -> tuple[Tensor, Tensor]:
    """(patches, values) and (images, 3), also from inputs that a collator stacked, padded or not, on a batch axis."""
    if grid_thw is None:
        raise DataError("pixel values need their grid_thw, which the processor returns")
    if pixel_values.ndim == 3 and len(grid_thw) == len(pixel_values):
        counts = grid_thw.prod(-1).reshape(len(pixel_values), -1).sum(1).tolist()
        pixel_values = torch.cat([row[:count] for row, count in zip(pixel_values, counts, strict=True)])
    pixel_values, grid_thw = pixel_values.flatten(0, -2), grid_thw.reshape(-1, 3)
    if len(pixel_values) != (expected := int(grid_thw.prod(-1).sum())):
        raise DataError(f"there are {len(pixel_values)} rows of pixel values, but their grids hold {expected} patches")
    return pixel_values, grid_thw[grid_thw.prod(-1) > 0]

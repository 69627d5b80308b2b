"""Images and videos as the patch rows that RADIO takes.

An item's shape is (groups of frames, rows, columns, frames in a group), and an image is one group of one frame.
Every frame's patch is a row of its own, so that images and videos concatenate into one input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers.models.nemotron_h_omni import image_processing_nemotron_h_omni as upstream

from omniweave.processing.conversation import Media, Source
from omniweave.processing.media import image_size, video_header
from omniweave.processing.patches import Patches, PatchFormat


@dataclass(frozen=True)
class TileFormat(PatchFormat):
    dtype = torch.float32  # the model's own preprocessing neither rounds nor clips what it resizes

    @classmethod
    def of(cls, image_processor: Any, group: int = 1) -> Self:
        sizes = image_processor.patch_size, round(1 / image_processor.downsample_ratio), group
        return cls(*sizes, tuple(image_processor.image_mean), tuple(image_processor.image_std))

    @property
    def values_per_channel(self) -> int:
        return self.patch_size**2

    def patchify(self, frames: Tensor) -> Tensor:
        return patch_rows(frames.unflatten(0, (-1, self.temporal_patch_size)), self.patch_size)

    def item(self, source: Source | tuple[Source, ...], size: tuple[int, int], frames: tuple[int, ...]) -> Patches:
        item = super().item(source, size, frames)
        return replace(item, shape=(*item.shape, self.temporal_patch_size))


def patch_rows(groups: Tensor, patch_size: int) -> Tensor:
    """From (groups, frames, 3, height, width)."""
    split = groups.unflatten(4, (-1, patch_size)).unflatten(3, (-1, patch_size))
    return split.permute(0, 3, 5, 1, 2, 4, 6).flatten(4).flatten(0, 3)


def tubelets(item: Patches) -> Tensor:
    """A video as upstream holds it: (groups, frames x 3, height, width), normalised."""
    patch = item.format.patch_size
    split = item.pixel_values().view(*item.shape, -1, patch, patch)
    return split.permute(0, 3, 4, 1, 5, 2, 6).flatten(5).flatten(3, 4).flatten(1, 2)


def video_inputs(videos: Sequence[Tensor], patch_size: int, is_video: Sequence[bool]) -> dict[str, Tensor]:
    """Upstream's input, with two more where it has no way to say a thing: the sizes, and the order among images."""
    if not videos:
        return {}
    shapes = np.array([video.shape for video in videos])
    padded = videos[0].new_zeros(len(videos), *shapes.max(0))
    for room, video in zip(padded, videos, strict=True):
        room[tuple(map(slice, video.shape))] = video
    inputs = {"pixel_values_videos": padded}
    if (shapes != shapes[0]).any():
        inputs["video_grid_thw"] = torch.from_numpy(shapes[:, [0, 2, 3]] // [1, patch_size, patch_size])
    return inputs if all(is_video) else inputs | {"is_video": torch.tensor(is_video)}


def plan_image(source: Source, processor: Any) -> Patches:
    """One tile, of the image's own shape."""
    patches, size = TileFormat.of(processor), image_size(source)
    merge, least = patches.merge_size, processor.min_num_patches
    most = upstream.get_num_patches_budget(1, merge, least, processor.max_num_patches, processor.max_model_len)
    try:
        grid = upstream.get_patch_grid_size(*size, patches.patch_size, merge, least, most)
    except ZeroDivisionError:
        grid = 0, 0
    if not min(grid):
        # A strip that shrinks to nothing is widened to one token.
        long = max(merge, most // merge**2 * merge)
        grid = (merge, long) if size[0] < size[1] else (long, merge)
    return patches.item((source,), (grid[0] * patches.patch_size, grid[1] * patches.patch_size), (0,))


def plan_video(media: Media, processor: Any) -> tuple[Patches, list[float], float]:
    """The frames to use, the time of each, and the video's length in seconds."""
    fps, wanted = media.fps or processor.video_fps, processor.video_num_frames
    if isinstance(media.source, tuple):
        size, available = image_size(media.source[0]), len(media.source)
        count, seconds = min(wanted or processor.video_max_frames, available), available / fps
        frames = tuple(np.linspace(0, available - 1, count).round().astype(int).tolist())
    else:
        header = video_header(media.source)
        size, available, seconds = header.size, len(header.timestamps), header.seconds
        at_rate = min(max(1, int(round(seconds * fps, 6))), processor.video_max_frames)
        frames = header.evenly_spaced_frames(min(wanted if wanted and not media.fps else at_rate, available))
    # The model was trained on times that count whole milliseconds a frame.
    milliseconds = int(round(1000 * seconds / available, 6))
    patches = TileFormat.of(processor.image_processor, processor.video_temporal_patch_size)
    columns, rows = processor.video_processor._compute_target_patches(*size)
    item = patches.item(media.source, (rows * patches.patch_size, columns * patches.patch_size), frames)
    return item, [frame * milliseconds / 1000 for frame in frames], seconds


def group_captions(times: Sequence[float], group: int) -> list[str]:
    """The text before each group of frames."""
    frames = [f"frame {number} sampled at {time:.2f} seconds" for number, time in enumerate(times, 1)]
    lines = [" and ".join(frames[start : start + group]).capitalize() for start in range(0, len(frames), group)]
    return ["\n" * bool(number) + f"{line}: " for number, line in enumerate(lines)]

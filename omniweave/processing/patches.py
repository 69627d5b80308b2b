"""Images and videos as the patch rows that Qwen2-VL-style vision towers take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as transforms
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from omniweave.processing.conversation import Source
from omniweave.processing.media import content_digest, decode_frames, decode_image
from omniweave.processing.sample import MediaItem, vision_cost

_MAX_ASPECT = 200


@dataclass(frozen=True)
class PatchFormat:
    patch_size: int
    merge_size: int
    temporal_patch_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: ClassVar[torch.dtype] = torch.uint8

    @classmethod
    def of(cls, image_processor: Any) -> Self:
        sizes = image_processor.patch_size, image_processor.merge_size, image_processor.temporal_patch_size
        return cls(*sizes, tuple(image_processor.image_mean), tuple(image_processor.image_std))

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    def fit(self, size: tuple[int, int], min_pixels: float, max_pixels: float) -> tuple[int, int]:
        """The size to resize to. A strip thinner than the resize rule allows is widened to its limit."""
        thinnest = -(-max(size) // _MAX_ASPECT)
        return smart_resize(max(size[0], thinnest), max(size[1], thinnest), self.token_side, min_pixels, max_pixels)

    @property
    def values_per_channel(self) -> int:
        """In one row."""
        return self.temporal_patch_size * self.patch_size**2

    def resize(self, frame: Image.Image | np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        """(3, height, width), from 0 to 255."""
        pixels = torch.from_numpy(np.require(frame, requirements=["C", "W"])).permute(2, 0, 1).to(self.dtype)
        return transforms.resize(pixels, list(size), transforms.InterpolationMode.BICUBIC, antialias=True)

    def patchify(self, frames: torch.Tensor) -> torch.Tensor:
        """(time, 3, height, width) to one row per patch, in merge-window order."""
        time, channels, height, width = frames.shape
        group, merge, patch = self.temporal_patch_size, self.merge_size, self.patch_size
        side = self.token_side
        split = (time // group, group, channels, height // side, merge, patch, width // side, merge, patch)
        return frames.reshape(split).permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, channels * group * patch**2)

    def item(self, source: Source | tuple[Source, ...], size: tuple[int, int], frames: tuple[int, ...]) -> "Patches":
        """`source` is a video file or a tuple of images, and `frames` the numbers of those to use."""
        frames += frames[-1:] * (-len(frames) % self.temporal_patch_size)
        grid = (len(frames) // self.temporal_patch_size, size[0] // self.patch_size, size[1] // self.patch_size)
        return Patches("vision", grid, grid[0] * grid[1] * grid[2] // self.merge_size**2, source, frames, self)


@dataclass(frozen=True)
class Patches(MediaItem):
    """Pixels stay bytes until they reach the device, which quarters the traffic from the loader."""

    source: Source | tuple[Source, ...]
    frames: tuple[int, ...]
    format: PatchFormat

    def load(self) -> torch.Tensor:
        return self.format.patchify(self.load_frames())

    def load_frames(self) -> torch.Tensor:
        size = self.shape[1] * self.format.patch_size, self.shape[2] * self.format.patch_size
        numbers = sorted(set(self.frames))
        decoded: Iterator[Image.Image | np.ndarray]
        if isinstance(self.source, tuple):
            decoded = (decode_image(self.source[number]) for number in numbers)
        else:
            decoded = decode_frames(self.source, numbers)
        resized = dict(zip(numbers, (self.format.resize(frame, size) for frame in decoded), strict=True))
        return torch.stack([resized[number] for number in self.frames])

    @property
    def rescaling(self) -> tuple[np.ndarray, np.ndarray]:
        per_channel = self.format.values_per_channel
        mean, std = np.repeat(self.format.mean, per_channel), np.repeat(self.format.std, per_channel)
        return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)

    def pixel_values(self) -> torch.Tensor:
        factor, offset = map(torch.from_numpy, self.rescaling)
        return torch.addcmul(offset, self.load(), factor)

    def recipe(self) -> tuple[object, ...]:
        sources = self.source if isinstance(self.source, tuple) else (self.source,)
        return *map(content_digest, sources), isinstance(self.source, tuple), self.shape, self.frames, self.format

    @property
    def cost(self) -> float:
        return vision_cost(self.shape, self.tokens)

    @property
    def blocks(self) -> int:
        return self.shape[0]

    def part(self, start: int, stop: int) -> Self:
        group = self.format.temporal_patch_size
        shape, tokens = (stop - start, *self.shape[1:]), self.tokens // self.blocks * (stop - start)
        return replace(self, shape=shape, tokens=tokens, frames=self.frames[start * group : stop * group])

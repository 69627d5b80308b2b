"""Kanana-V's image preprocessing: Qwen2-VL's, after a first enlargement of very small images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2VLImageProcessorPil

from omniweave.processing.media import to_rgb
from omniweave.processing.patches import PatchFormat


@dataclass(frozen=True)
class KananaVPatchFormat(PatchFormat):
    def _enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = max(1.0, self.token_side / min(size))
        return int(size[0] * scale), int(size[1] * scale)

    def fit(self, size: tuple[int, int], min_pixels: float, max_pixels: float) -> tuple[int, int]:
        return super().fit(self._enlarged(size), min_pixels, max_pixels)

    def resize(self, frame: Image.Image | np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        image = frame if isinstance(frame, Image.Image) else Image.fromarray(frame)
        for height, width in (self._enlarged((image.height, image.width)), size):
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


class KananaVImageProcessor(Qwen2VLImageProcessorPil):
    size = {"shortest_edge": 78_400, "longest_edge": 1_254_400}

    def convert_to_rgb(self, image: Any, **kwargs: Any) -> Any:
        return super().convert_to_rgb(to_rgb(image) if isinstance(image, Image.Image) else image, **kwargs)

    def resize(self, image: np.ndarray, size: Any, resample: Any, factor: int, **kwargs: Any) -> np.ndarray:
        patches = KananaVPatchFormat.of(self)
        target = patches.fit((image.shape[1], image.shape[2]), size.shortest_edge, size.longest_edge)
        if image.dtype != np.uint8:
            return super().resize(image, size, resample, factor, **kwargs)
        return patches.resize(image.transpose(1, 2, 0), target).numpy()

    def get_number_of_image_patches(self, height: int, width: int, images_kwargs: Any = None) -> int:
        limits = self._merge_and_standardize_kwargs(**images_kwargs or {})["size"]
        height, width = KananaVPatchFormat.of(self).fit((height, width), limits.shortest_edge, limits.longest_edge)
        return height * width // self.patch_size**2

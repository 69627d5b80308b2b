"""What the commands share."""

from argparse import Namespace
from typing import Any

import torch

from omniweave.auto import AutoOmniProcessor
from omniweave.cli.main import VIDEO_OPTIONS
from omniweave.errors import SetupError
from omniweave.processing.patches import PatchFormat


def load_processor(options: Namespace, folder: str | None = None) -> Any:
    """The model's processor, or the one saved for it in `folder`, with the media options applied."""
    video = {name: value for name in VIDEO_OPTIONS if (value := getattr(options, name)) is not None}
    processor = AutoOmniProcessor.from_pretrained(options.model, **video)
    processor = processor if folder is None else type(processor).from_pretrained(folder, **video)
    if options.image_max_tokens is not None:
        if options.image_max_tokens < 1:
            raise SetupError("--image_max_tokens must be positive")
        size = processor.image_processor.size
        size.longest_edge = options.image_max_tokens * PatchFormat.of(processor.image_processor).token_side ** 2
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)
    return processor


def has_fast_bfloat16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)

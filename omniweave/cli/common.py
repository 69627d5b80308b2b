"""What the commands share."""

from argparse import Namespace
from typing import Any

import torch

from omniweave.auto import AutoOmniProcessor
from omniweave.cli.main import MEDIA_OPTIONS
from omniweave.errors import SetupError


def load_processor(options: Namespace, folder: str | None = None) -> Any:
    """The model's processor, or the one saved for it in `folder`, with the media options applied."""
    media = {name: value for name in MEDIA_OPTIONS if (value := getattr(options, name)) is not None}
    processor = AutoOmniProcessor.from_pretrained(options.model, **media)
    processor = processor if folder is None else type(processor).from_pretrained(folder, **media)
    for name in media:
        if name.partition("_")[0] in processor.modalities and not hasattr(processor, name):
            raise SetupError(f"--{name} is not an option of this model")
    if options.image_max_tokens is not None:
        if options.image_max_tokens < 1:
            raise SetupError("--image_max_tokens must be positive")
        processor.limit_image_tokens(options.image_max_tokens)
    return processor


def has_fast_bfloat16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)

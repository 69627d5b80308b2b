"""`omniweave generate`."""

import os
import wave
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
from transformers import TextStreamer, set_seed
from transformers.utils import PROCESSOR_NAME

from omniweave.auto import AutoOmniConfig, AutoOmniModel, load_adapter
from omniweave.cli.common import has_fast_bfloat16, load_processor
from omniweave.errors import SetupError
from omniweave.processing.qwen3_omni.codec import SAMPLING_RATE


def run(options: Namespace) -> None:
    if options.max_new_tokens < 1 or options.temperature < 0:
        raise SetupError("--max_new_tokens must be positive, and --temperature not negative")
    if options.speak is not None:
        _check_can_speak(options)
    elif options.speaker is not None:
        raise SetupError("--speaker needs --speak")
    # An adapter's own processor has the media settings that it was tuned with.
    has_own = options.adapter and os.path.isfile(os.path.join(options.adapter, PROCESSOR_NAME))
    processor = load_processor(options, options.adapter if has_own else None)
    parts = [
        {"type": kind, "path": path, "use_audio_in_video": options.use_audio_in_video} for kind, path in options.media
    ]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": options.prompt}]}]
    inputs = processor.encode([{"system": options.system, "messages": messages}])

    dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
    model = AutoOmniModel.from_pretrained(options.model, dtype=dtype, device_map="auto")
    model = load_adapter(model, options.adapter) if options.adapter else model
    set_seed(options.seed)
    arguments = {
        **inputs.to(model.device),
        "max_new_tokens": options.max_new_tokens,
        "do_sample": options.temperature > 0,
        **({"temperature": options.temperature} if options.temperature else {}),
        "streamer": TextStreamer(
            processor.tokenizer, True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        ),
    }
    if options.speak is None:
        model.generate_text(**arguments)
    else:
        # Compiling would take longer than one reply does.
        _write_speech(options.speak, model.stream(**arguments, speaker=options.speaker, disable_compile=True))


def _check_can_speak(options: Namespace) -> None:
    """Before the weights load."""
    if not getattr(AutoOmniConfig.from_pretrained(options.model), "enable_audio_output", False):
        raise SetupError(f"{options.model} has no talker, so it cannot speak")
    if os.path.isdir(options.speak) or not os.path.isdir(os.path.dirname(os.path.abspath(options.speak))):
        raise SetupError(f"--speak takes a file in a folder that exists, not {options.speak}")


def _write_speech(path: str, events: Iterator[Any]) -> None:
    """16-bit PCM, chunk by chunk, so that an interrupted reply leaves a file that plays."""
    with open(path, "wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        for event in events:
            if event.audio is not None:
                file.writeframes((event.audio * 32767).round().short().cpu().numpy().tobytes())

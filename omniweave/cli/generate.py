"""`omniweave generate`."""

import os
from argparse import Namespace

import torch
from transformers import TextStreamer, set_seed
from transformers.utils import PROCESSOR_NAME

from omniweave.auto import AutoOmniModel, load_adapter
from omniweave.cli.common import has_fast_bfloat16, load_processor
from omniweave.errors import SetupError


def run(options: Namespace) -> None:
    if options.max_new_tokens < 1 or options.temperature < 0:
        raise SetupError("--max_new_tokens must be positive, and --temperature not negative")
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
    model.generate_text(
        **inputs.to(model.device),
        max_new_tokens=options.max_new_tokens,
        do_sample=options.temperature > 0,
        **({"temperature": options.temperature} if options.temperature else {}),
        streamer=TextStreamer(processor.tokenizer, True, skip_special_tokens=True, clean_up_tokenization_spaces=False),
    )

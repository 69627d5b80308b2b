"""Fine-tune omni-modal models on packed batches with the stock Trainer and PEFT."""

import os
import sys

__version__ = "0.2.0"

# Importing registers the models, which takes seconds. The command line does it only once it has work to do.
_IS_COMMAND_LINE = os.path.basename(sys.argv[0]) == "omniweave" or (
    sys.argv[0] == "-m" and "omniweave" in sys.orig_argv
)
if not _IS_COMMAND_LINE:
    from omniweave.auto import AutoOmniConfig, AutoOmniModel, AutoOmniProcessor
    from omniweave.conversion.convert import convert
    from omniweave.errors import DataError, OmniweaveError, SetupError
    from omniweave.modeling.kanana_v.configuration import KananaVConfig
    from omniweave.modeling.kanana_v.modeling import KananaVForConditionalGeneration
    from omniweave.modeling.nemotron_omni.configuration import NemotronOmniConfig
    from omniweave.modeling.nemotron_omni.modeling import NemotronOmniForConditionalGeneration
    from omniweave.modeling.qwen3_omni.modeling import Qwen3OmniForConditionalGeneration
    from omniweave.modeling.qwen3_omni.speech.stages import Code2Wav, Talker, Thinker
    from omniweave.modeling.qwen3_omni.speech.stream import StreamEvent
    from omniweave.processing.kanana_v.image_processor import KananaVImageProcessor
    from omniweave.processing.kanana_v.processor import KananaVProcessor
    from omniweave.processing.loading import load_conversations
    from omniweave.processing.nemotron_omni.processor import NemotronOmniProcessor
    from omniweave.processing.qwen3_omni.codec import MimiEncoder
    from omniweave.processing.qwen3_omni.processor import Qwen3OmniProcessor
    from omniweave.training.callback import PackingCallback
    from omniweave.training.lora import lora_config

__all__ = [
    "AutoOmniConfig",
    "AutoOmniModel",
    "AutoOmniProcessor",
    "Code2Wav",
    "DataError",
    "KananaVConfig",
    "KananaVForConditionalGeneration",
    "KananaVImageProcessor",
    "KananaVProcessor",
    "MimiEncoder",
    "NemotronOmniConfig",
    "NemotronOmniForConditionalGeneration",
    "NemotronOmniProcessor",
    "OmniweaveError",
    "PackingCallback",
    "Qwen3OmniForConditionalGeneration",
    "Qwen3OmniProcessor",
    "SetupError",
    "StreamEvent",
    "Talker",
    "Thinker",
    "convert",
    "load_conversations",
    "lora_config",
]

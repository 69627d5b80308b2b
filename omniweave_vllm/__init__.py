"""omniweave's vLLM plugin. Every vLLM process loads it, so it imports omniweave only for a model that needs it."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig


class _KananaVConfigOnDemand(PreTrainedConfig):
    model_type = "kanana-1.5-v"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        from omniweave.modeling.kanana_v.modeling import KananaVConfig  # registers the tokenizer and processor too

        return KananaVConfig.from_dict(config_dict, **kwargs)


def register() -> None:
    from vllm import ModelRegistry

    if _KananaVConfigOnDemand.model_type not in CONFIG_MAPPING:
        AutoConfig.register(_KananaVConfigOnDemand.model_type, _KananaVConfigOnDemand)
    ModelRegistry.register_model("KananaVForConditionalGeneration", f"{__name__}.kanana_v:KananaVWithNewlines")

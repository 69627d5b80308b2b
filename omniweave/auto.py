"""Auto classes that choose among omniweave's models. The stock ones keep returning the stock classes."""

import importlib
import os
import pkgutil
from typing import Any

from peft import PeftConfig, PeftModel
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, PROCESSOR_NAME, cached_file, find_adapter_config_file

from omniweave import modeling
from omniweave.errors import SetupError
from omniweave.modeling.pretrained import OmniModel
from omniweave.modeling.voice import VoiceLoraConfig
from omniweave.processing.rendering import HUB_OPTIONS

# Every folder under `modeling` is a model.
for _folder in pkgutil.iter_modules(modeling.__path__):
    if _folder.ispkg:
        importlib.import_module(f"{modeling.__name__}.{_folder.name}.modeling")
MODELS: dict[str, Any] = {
    name: model
    for model in OmniModel.__subclasses__()
    for name in (model.config_class.model_type, *model.other_model_types)
}

Location = str | os.PathLike[str]


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in HUB_OPTIONS if key in options}


def _has(path: Location, name: str, options: dict[str, Any]) -> bool:
    return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **_hub_options(options)) is not None


def _base_of(path: Location, options: dict[str, Any]) -> str | None:
    """The base model, if `path` holds an adapter."""
    if not os.path.isdir(path) and (os.fspath(path).startswith((".", "/", "~")) or os.fspath(path).count("/") > 1):
        raise SetupError(f"{path}: no such folder")
    if _has(path, CONFIG_NAME, options):
        return None
    if (settings := find_adapter_config_file(os.fspath(path), **_hub_options(options))) is None:
        raise SetupError(f"{path} holds neither a model ({CONFIG_NAME}) nor an adapter")
    return PeftConfig.from_json_file(settings).get("base_model_name_or_path")


def _for_base(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in ("revision", "subfolder")}


def _model_class(model_type: str | None) -> Any:
    if model_type not in MODELS:
        raise SetupError(f"omniweave has no model of type {model_type!r}; it has {', '.join(MODELS)}")
    return MODELS[model_type]


def _class_at(path: Location, options: dict[str, Any]) -> Any:
    return _model_class(PreTrainedConfig.get_config_dict(path, **_hub_options(options))[0].get("model_type"))


class AutoOmniConfig:
    @staticmethod
    def from_pretrained(path: Location, **kwargs: Any) -> PreTrainedConfig:
        if (base := _base_of(path, kwargs)) is not None:
            path, kwargs = base, _for_base(kwargs)
        return _class_at(path, kwargs).config_class.from_pretrained(path, **kwargs)


class AutoOmniModel:
    @staticmethod
    def from_pretrained(path: Location, **kwargs: Any) -> Any:
        """A Hub id or a folder. An adapter's gives its base model with the adapter loaded, as a `PeftModel`."""
        if (base := _base_of(path, kwargs)) is not None:
            return load_adapter(AutoOmniModel.from_pretrained(base, **_for_base(kwargs)), path, **_hub_options(kwargs))
        return _class_at(path, kwargs).from_pretrained(path, **kwargs)

    @staticmethod
    def from_config(config: PreTrainedConfig, **kwargs: Any) -> Any:
        return _model_class(config.model_type)._from_config(config, **kwargs)


class AutoOmniProcessor:
    @staticmethod
    def from_pretrained(path: Location, **kwargs: Any) -> Any:
        if (base := _base_of(path, kwargs)) is None:
            return _class_at(path, kwargs).processor_class.from_pretrained(path, **kwargs)
        if _has(path, PROCESSOR_NAME, kwargs):
            return _class_at(base, _for_base(kwargs)).processor_class.from_pretrained(path, **kwargs)
        return AutoOmniProcessor.from_pretrained(base, **_for_base(kwargs))


def load_adapter(model: Any, path: Location, **kwargs: Any) -> PeftModel:
    """`PeftModel.from_pretrained`, but an adapter that does not fit the model is an error rather than a warning."""
    settings = PeftConfig.from_json_file(cached_file(path, ADAPTER_CONFIG_NAME, **_hub_options(kwargs)))
    if voices := settings.get("speaker_id"):
        model.name_voices(voices)
    config = VoiceLoraConfig(**settings) if voices else PeftConfig.from_pretrained(os.fspath(path), **kwargs)
    config.inference_mode = True
    adapted = PeftModel(model, config)
    result = adapted.load_adapter(os.fspath(path), "default", **kwargs)
    # Tuned without a talker, an adapter's targets may match the talker too. Those layers stay at zero.
    unused = {id(parameter) for module in model.unused_modules() for parameter in module.parameters()}
    idle = {name for name, parameter in adapted.named_parameters() if id(parameter) in unused}
    if unfit := [name for name in result.missing_keys if name not in idle] + list(result.unexpected_keys):
        raise SetupError(
            f"the adapter in {path} does not fit this model: {len(unfit)} weights differ, such as {unfit[0]}"
        )
    return adapted

"""Upstream's configuration, which also reads the published `config.json` as it is."""

from typing import Any

from transformers import NemotronH_Omni_Reasoning_V3_Config

from omniweave.processing.nemotron_omni.parts import temporal_patch_size

PUBLISHED_MODEL_TYPE = "NemotronH_Nano_Omni_Reasoning_V3"
VIT_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads")
VIT_SIZES = {
    "vit_small_patch16_224": (384, 12, 6),
    "vit_base_patch16_224": (768, 12, 12),
    "vit_large_patch16_224": (1024, 24, 16),
    "vit_huge_patch16_224": (1280, 32, 16),
}


class NemotronOmniConfig(NemotronH_Omni_Reasoning_V3_Config):
    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> Any:
        settings, unused = super().get_config_dict(*args, **kwargs)
        return _native(settings), unused

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs = _native(kwargs | {name: getattr(self, name) for name in self.sub_configs_defaults})
        for name in self.sub_configs_defaults:
            setattr(self, name, kwargs.pop(name))
        super().__post_init__(**kwargs)
        self.video_temporal_patch_size = self.vision_config.video_temporal_patch_size or 1

    def validate(self) -> None:
        """Upstream's checks, but for the one that no checkpoint without a video embedder could pass."""
        for check in self.__class_validators__:
            if check.__name__ != "validate_architecture":
                check(self)


def _native(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the names of remote code, and of model types that only it has."""

    def local(section: Any) -> Any:
        return (
            {key: each for key, each in section.items() if key != "auto_map"} if isinstance(section, dict) else section
        )

    settings = {key: local(value) for key, value in local(settings).items()}
    if settings.get("model_type") == PUBLISHED_MODEL_TYPE:
        settings["model_type"] = NemotronOmniConfig.model_type
    for name in ("sound_config", "audio_config"):
        if isinstance(settings.get(name), dict):
            settings[name]["model_type"] = "parakeet_encoder"
    if isinstance(vision := settings.get("vision_config"), dict):
        frames = temporal_patch_size(vision)
        vision.update(model_type="radio", video_temporal_patch_size=frames if frames > 1 else None)
        settings["vision_config"] = _radio_fields(vision.get("args") or {}) | vision
    return settings


def _radio_fields(args: dict[str, Any]) -> dict[str, Any]:
    """A published vision config has only the arguments that its tower was trained with."""
    fields: dict[str, Any] = dict(zip(VIT_FIELDS, VIT_SIZES.get(args.get("model", ""), ()), strict=False))
    if args.get("cpe_max_size"):
        fields["max_img_size"] = args["cpe_max_size"]
    if (teachers := args.get("teachers")) and args.get("cls_token_per_teacher") and args.get("register_multiple"):
        classes, multiple = len({each["name"] for each in teachers}), args["register_multiple"]
        fields |= {"num_cls_tokens": classes, "num_registers": multiple - classes % multiple}
        fields["summary_idxs"] = [number for number, each in enumerate(teachers) if each.get("use_summary", True)]
    return fields

"""The config that vLLM reads for Nemotron Omni: the native one, with the published one's keys beside it."""

import json
from typing import Any

from transformers import NemotronH_Omni_Reasoning_V3ImageProcessor
from transformers.utils import CONFIG_NAME, IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, logging

from omniweave.conversion.files import Files, read_json, to_json
from omniweave.modeling.nemotron_omni.configuration import VIT_FIELDS, VIT_SIZES

logger = logging.get_logger("transformers.omniweave")

# transformers' class drops `sound_config`, without which vLLM builds no sound encoder. It ignores this file.
_MODULE = "configuration_vllm"
_CONFIG_CLASS = b'''"""Nemotron Omni's config, with the attributes that vLLM reads."""

from transformers import NemotronHConfig, PreTrainedConfig


class ServedConfig(PreTrainedConfig):
    model_type = "nemotron_h_omni"
    has_no_defaults_at_init = True

    def __init__(self, text_config=None, vision_config=None, audio_config=None, **kwargs):
        self.text_config = NemotronHConfig(**text_config or {})
        vision = vision_config or {}
        frames = vision.get("video_temporal_patch_size") or 1
        self.vision_config = PreTrainedConfig(**vision | {"video_temporal_patch_size": frames})
        set_by_vllm = ("attention_bias", "max_position_embeddings", "scale_input")
        sound = {key: value for key, value in (audio_config or {}).items() if key not in set_by_vllm}
        self.sound_config = PreTrainedConfig(**sound) if sound else None
        super().__init__(**kwargs)
'''
_PUBLISHED = {"template": "n5h_5p5_nanov2", "ps_version": "v2", "image_tag_type": "internvl", "use_thumbnail": True}


def served_files(config: Any, architecture: str, files: Files) -> Files:
    """Image and video sizes are those of the processor, so that the model is served as it was tuned."""
    saved = read_json(files, PROCESSOR_NAME) if PROCESSOR_NAME in files else {}
    alone = read_json(files, IMAGE_PROCESSOR_NAME) if IMAGE_PROCESSOR_NAME in files else {}
    images = NemotronH_Omni_Reasoning_V3ImageProcessor.from_dict(saved.get("image_processor") or alone)
    settings = _PUBLISHED | json.loads(config.to_json_string(use_diff=False))
    settings |= {
        "architectures": [architecture],
        "auto_map": {"AutoConfig": f"{_MODULE}.ServedConfig"},
        "dtype": settings.get("dtype") or "bfloat16",
        "force_image_size": config.force_image_size or 512,
        "patch_size": config.vision_config.patch_size,
        "norm_mean": list(images.image_mean),
        "norm_std": list(images.image_std),
    }
    settings["text_config"] |= {"architectures": ["NemotronHForCausalLM"], "dtype": settings["dtype"]}
    if settings.get("audio_config"):
        settings["audio_config"].setdefault("sampling_rate", 16_000)

    vision, videos = settings["vision_config"], saved.get("video_processor") or {}
    for key, default in (("video_target_num_patches", 1024), ("video_maintain_aspect_ratio", True)):
        vision[key] = videos.get(key, vision.get(key, default))
    limits = {"min_num_patches": images.min_num_patches, "max_num_patches": images.max_num_patches}
    vision["args"] = (vision.get("args") or _radio_arguments(vision)) | limits
    return files | {CONFIG_NAME: to_json(settings), f"{_MODULE}.py": _CONFIG_CLASS}


def _radio_arguments(vision: dict[str, Any]) -> dict[str, Any]:
    sizes = tuple(vision[field] for field in VIT_FIELDS)
    model = next((name for name, own in VIT_SIZES.items() if own == sizes), None)
    if model is None:
        logger.warning(f"vLLM builds only the standard ViTs, and none has the width, depth and heads {sizes}")
    teachers = [{"name": str(n), "use_summary": n in vision["summary_idxs"]} for n in range(vision["num_cls_tokens"])]
    tokens = {"teachers": teachers, "cls_token_per_teacher": True, "cpe_num_registers": vision["num_registers"]}
    return {"model": model, "cpe_max_size": vision["max_img_size"], **tokens}

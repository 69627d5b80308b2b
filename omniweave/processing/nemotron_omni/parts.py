"""The processor's parts. The published files name remote classes, and leave video and audio to the model's config."""

from typing import Any

import transformers
from transformers import ParakeetFeatureExtractor, PreTrainedConfig, TokenizersBackend

from omniweave.errors import SetupError
from omniweave.processing.rendering import HUB_OPTIONS

_VIDEO_SETTINGS = ("video_target_num_patches", "video_maintain_aspect_ratio")


def temporal_patch_size(vision: dict[str, Any]) -> int:
    """The frames that a vision config's video embedder takes, or 1 if it has none."""
    is_published = "args" in vision
    return vision.get("video_temporal_patch_size", 1 if is_published else 2) or 1


def load_parts(source: Any, saved: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options` with every part, checked against the model's config where the source has one."""
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    config = PreTrainedConfig.get_config_dict(source, **hub)[0]
    vision, sound = config.get("vision_config") or {}, config.get("audio_config") or config.get("sound_config") or {}

    def load(name: str, part: Any, defaults: dict[str, Any] | None = None) -> Any:
        if options.get(name) is not None:
            return options[name]
        settings = saved.get(name) or (
            part.get_image_processor_dict(source, **hub)[0] if defaults is None else defaults
        )
        settings = {key: value for key, value in settings.items() if key != "auto_map" and not key.endswith("_type")}
        return part(**settings | {key: value for key, value in options.items() if key in settings})

    images = load("image_processor", transformers.NemotronH_Omni_Reasoning_V3ImageProcessor)
    video = {"norm_mean": list(images.image_mean), "norm_std": list(images.image_std)}
    video |= {"patch_size": images.patch_size, "downsample_ratio": images.downsample_ratio}
    video |= {key: vision[key] for key in _VIDEO_SETTINGS if key in vision}
    mels = {"feature_size": sound.get("num_mel_bins", 128), "sampling_rate": sound.get("sampling_rate", 16_000)}
    tokenizer = options.get("tokenizer") or TokenizersBackend.from_pretrained(source, **hub)
    tokenizer.init_kwargs.pop("auto_map", None)
    options = options | {
        "tokenizer": tokenizer,
        "image_processor": images,
        "video_processor": load("video_processor", transformers.NemotronH_Omni_Reasoning_V3VideoProcessor, video),
        "feature_extractor": load("feature_extractor", ParakeetFeatureExtractor, mels),
    }

    embedder = temporal_patch_size(vision)
    saved.setdefault("video_temporal_patch_size", embedder if vision else saved.get("video_temporal_patch_dim", 2))
    saved.setdefault("audio_subsampling_factor", sound.get("subsampling_factor", 8))
    chosen = saved | options
    if vision:
        check_temporal_patch_size(chosen["video_temporal_patch_size"], embedder)
    if "num_mel_bins" in sound:
        check_mel_bins(chosen.get("audio_mel_bins") or chosen["feature_extractor"].feature_size, sound["num_mel_bins"])
    return options


def check_temporal_patch_size(frames: int, embedder: int) -> None:
    if frames not in (1, embedder):
        takes = "has no video embedder" if embedder == 1 else f"has a video embedder for {embedder} frames"
        raise SetupError(f"video_temporal_patch_size is {frames}, but the checkpoint {takes}: set it to {embedder}")


def check_mel_bins(bins: int, encoder: int) -> None:
    if bins != encoder:
        raise SetupError(f"audio_mel_bins is {bins}, but the sound encoder takes {encoder}")

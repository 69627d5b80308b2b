"""Nemotron Omni's processor: the stock one, with any mix of media in a batch and lengths known from headers."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature, NemotronH_Omni_Reasoning_V3Processor
from transformers.image_utils import make_flat_list_of_images
from transformers.utils import logging
from transformers.video_utils import make_batched_videos

from omniweave.errors import DataError, SetupError
from omniweave.processing.call_inputs import ReadsMediaFiles, video_files
from omniweave.processing.conversation import Conversation, Media, Source
from omniweave.processing.media import audio_header, to_rgb
from omniweave.processing.nemotron_omni import mel, tiles
from omniweave.processing.nemotron_omni.messages import template_messages
from omniweave.processing.nemotron_omni.parts import load_parts
from omniweave.processing.patches import Patches
from omniweave.processing.rendering import OmniProcessor
from omniweave.processing.sample import MediaItem, Placement

logger = logging.get_logger("transformers.omniweave")


class NemotronOmniProcessor(ReadsMediaFiles, OmniProcessor, NemotronH_Omni_Reasoning_V3Processor):
    """
    Args:
        video_fps: frames sampled per second of video, up to `video_max_frames`.
        video_num_frames: sample this many frames in place of a rate.
        video_temporal_patch_size: frames that are embedded together. At 1 they go through the image embedder.
        audio_max_seconds: cut longer clips. Without it, nothing is cut.
        audio_mel_bins: must be the sound encoder's.
        enable_thinking: whether a prompt from `encode` opens a think block. Without, it ends as a training row with
            no reasoning does.
    """

    modalities = ("image", "audio", "video")
    media_tags = ("<image>", "<video>", "<so_embedding>")

    def __init__(
        self,
        image_processor: Any = None,
        video_processor: Any = None,
        tokenizer: Any = None,
        feature_extractor: Any = None,
        chat_template: str | None = None,
        video_fps: float = 2.0,
        video_num_frames: int | None = None,
        video_max_frames: int = 128,
        video_temporal_patch_size: int = 2,
        audio_max_seconds: float | None = None,
        audio_mel_bins: int | None = None,
        audio_subsampling_factor: int = 8,
        enable_thinking: bool = False,
    ) -> None:
        self.video_fps, self.video_num_frames, self.video_max_frames = video_fps, video_num_frames, video_max_frames
        self.video_temporal_patch_size, self.enable_thinking = video_temporal_patch_size, enable_thinking
        self.audio_max_seconds = audio_max_seconds
        self.audio_mel_bins = feature_extractor.feature_size if audio_mel_bins is None else audio_mel_bins
        for name, value in vars(self).items():
            if name != "enable_thinking" and value is not None and not 0 < value < np.inf:
                raise SetupError(f"{name} must be positive, not {value}")
        if self.audio_mel_bins != feature_extractor.feature_size:
            raise SetupError(
                f"audio_mel_bins is {audio_mel_bins}, but the feature extractor makes {feature_extractor.feature_size}"
            )
        sound = feature_extractor.sampling_rate, audio_subsampling_factor, feature_extractor.hop_length
        parts = image_processor, video_processor, tokenizer, feature_extractor
        super().__init__(*parts, chat_template or tokenizer.chat_template, *sound, video_temporal_patch_size)
        self._runs = {
            "vision": (self.image_start_token, self.image_token, self.image_end_token),
            "audio": (self.audio_start_token, self.audio_token, self.audio_end_token),
        }
        vocabulary = tokenizer.get_vocab()
        if missing := [token for run in self._runs.values() for token in run if token not in vocabulary]:
            raise SetupError(f"the tokenizer is not Nemotron Omni's: it lacks {', '.join(missing)}")
        self._run_ids = {tower: [vocabulary[token] for token in run] for tower, run in self._runs.items()}

    @classmethod
    def _resolve_subprocessors(cls, source: Any, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super()._resolve_subprocessors(source, processor_dict, **load_parts(source, processor_dict, kwargs))

    def to_dict(self) -> dict[str, Any]:
        """Saved under the stock class's name and with its settings, so that a folder loads without omniweave too."""
        names = "audio_sampling_rate", "audio_hop_length", "video_temporal_patch_dim"
        stock = {name: getattr(self, name) for name in names}
        return super().to_dict() | stock | {"processor_class": NemotronH_Omni_Reasoning_V3Processor.__name__}

    @property
    def end_token(self) -> str:
        return "<|im_end|>"

    @property
    def template_variables(self) -> dict[str, Any]:
        return super().template_variables | {"enable_thinking": self.enable_thinking}

    def limit_image_tokens(self, tokens: int) -> None:
        images = self.image_processor
        images.max_num_patches = tokens * tiles.TileFormat.of(images).merge_size ** 2
        images.min_num_patches = min(images.min_num_patches, images.max_num_patches)

    def template_messages(self, conversation: Conversation, escape: Callable[[str], str]) -> list[dict[str, Any]]:
        return template_messages(conversation, escape, self.text_encoder.escape_json)

    def expand_media(self, media: Media) -> tuple[np.ndarray, list[Placement]]:
        if media.kind != "video":
            assert not isinstance(media.source, tuple)
            is_image = media.kind == "image"
            item = tiles.plan_image(media.source, self.image_processor) if is_image else self._clip(media.source)
            return self._run(item.tower, item.tokens), [Placement(item, 1 + np.arange(item.tokens))]

        video, times, seconds = tiles.plan_video(media, self)
        run, encode = self._run("vision", video.tokens // video.blocks), self.text_encoder.encode
        captions = tiles.group_captions(times, self.video_temporal_patch_size)
        ids = np.concatenate([each for caption in captions for each in (encode(caption), run)])
        placed = [Placement(video, np.flatnonzero(ids == self.image_token_id), seconds / video.blocks)]
        if media.soundtrack is not None and (media.soundtrack != media.source or audio_header(media.soundtrack)):
            clip = self._clip(media.soundtrack)
            ids = np.r_[ids, encode("\n"), self._run("audio", clip.tokens)]
            placed.append(Placement(clip, np.flatnonzero(ids == self.audio_token_id)))
        return ids, placed

    def _clip(self, source: Source) -> MediaItem:
        return mel.SoundClip.of(source, self.feature_extractor, self.audio_subsampling_factor, self.audio_max_seconds)

    def _run(self, tower: str, tokens: int) -> np.ndarray:
        return np.repeat(self._run_ids[tower], [1, tokens, 1])

    def _run_text(self, tower: str, tokens: int) -> str:
        start, placeholder, end = self._runs[tower]
        return start + placeholder * tokens + end

    def media_inputs(self, media: Sequence[Placement]) -> dict[str, torch.Tensor]:
        pictures = [(each.item, bool(each.seconds_per_grid)) for each in media if isinstance(each.item, Patches)]
        videos = [tiles.tubelets(item) for item, is_video in pictures if is_video]
        inputs = tiles.video_inputs(videos, self.image_processor.patch_size, [is_video for _, is_video in pictures])
        if images := [item for item, is_video in pictures if not is_video]:
            inputs["pixel_values"] = torch.cat([item.pixel_values() for item in images])
            inputs["image_grid_hw"] = torch.tensor([item.shape[1:3] for item in images])
        _log_cuts([each.item.cut_seconds for each in media])
        return inputs | mel.audio_inputs([each.item.load() for each in media if each.item.tower == "audio"])

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> Any:
        """As the stock processor. Audio and video may also be paths or bytes, which are read as in training."""
        options = self._merge_kwargs(tokenizer_init_kwargs=self.tokenizer.init_kwargs, **kwargs)
        inputs: dict[str, Any] = {}
        if images := [] if images is None else make_flat_list_of_images(self.image_processor.fetch_images(images)):
            images = [to_rgb(image) if hasattr(image, "getexif") else image for image in images]
            inputs |= self.image_processor(images, **options["images_kwargs"] | {"return_tensors": "pt"})
        films = self._videos(videos, options["videos_kwargs"]) if videos is not None else []
        clips = self._mels(audio, options["audio_kwargs"]) if audio is not None else []
        runs = (
            [self.replace_image_token(inputs, index) for index in range(len(images))],
            [run for _, run in films],
            [self._run_text("audio", mel.audio_tokens(len(clip), self.audio_subsampling_factor)) for clip in clips],
        )
        tensor_type, tags = options["text_kwargs"].pop("return_tensors", None), []
        if text is not None:
            prompts = [text] if isinstance(text, str) else list(text)
            tags = re.findall("|".join(self.media_tags), "\n".join(prompts))
            for tag, given in zip(self.media_tags, runs, strict=True):
                if tags.count(tag) != len(given):
                    raise DataError(f"the text has {tags.count(tag)} {tag} tag(s), but {len(given)} were given media")
            inputs |= self.tokenizer(self.get_text_with_replacements(prompts, *runs)[0], **options["text_kwargs"])
        is_video = [tag == self.video_token for tag in tags if tag != self.audio_token]
        inputs |= tiles.video_inputs([pixels for pixels, _ in films], self.image_processor.patch_size, is_video)
        return BatchFeature(inputs | mel.audio_inputs(clips), tensor_type=tensor_type)

    def _videos(self, videos: Any, options: dict[str, Any]) -> list[tuple[torch.Tensor, str]]:
        """Each video's pixels and text."""
        group, results = self.video_temporal_patch_size, []
        if files := video_files(videos):
            if options.get("num_frames"):
                raise SetupError("set video_num_frames on the processor in place of num_frames")
            for file in files:
                item, times, _ = tiles.plan_video(Media("video", file, options.get("fps")), self)
                run = self._run_text("vision", item.tokens // item.blocks)
                results.append(
                    (tiles.tubelets(item), "".join(each + run for each in tiles.group_captions(times, group)))
                )
            return results
        videos, metadata = make_batched_videos(videos), options.get("video_metadata")
        metadata = metadata if isinstance(metadata, list | tuple) else [metadata] * len(videos)
        for video, own in zip(videos, metadata, strict=True):
            settings = {"temporal_patch_size": group, "video_metadata": own and [own], "return_tensors": "pt"}
            inputs = self.video_processor([video], **options | settings)
            results.append((inputs["pixel_values_videos"][0], self.replace_video_token(inputs, 0)))
        return results

    def _mels(self, audio: Any, options: dict[str, Any]) -> list[torch.Tensor]:
        extractor, rate = self.feature_extractor, self.feature_extractor.sampling_rate
        self._check_sampling_rate(options)
        clips = [np.asarray(clip, np.float32).squeeze() for clip in self._decoded_clips(audio)]
        if any(clip.ndim != 1 for clip in clips):
            raise DataError("an audio array must have one channel")
        lengths = [mel.kept_samples(len(clip), extractor, self.audio_max_seconds) for clip in clips]
        _log_cuts([max(0, len(clip) - length) / rate for clip, length in zip(clips, lengths, strict=True)])
        return [mel.mel_frames(clip, length, extractor) for clip, length in zip(clips, lengths, strict=True)]


def _log_cuts(seconds: Sequence[float]) -> None:
    if any(seconds):
        logger.warning(f"audio_max_seconds cut {np.count_nonzero(seconds)} clip(s), by {sum(seconds):.1f} s in all")

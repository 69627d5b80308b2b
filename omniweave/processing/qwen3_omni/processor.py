"""Qwen3-Omni's processor: the stock one, with Qwen's own video defaults and no dependence on batch mates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import Qwen3OmniMoeProcessor
from transformers.image_utils import make_flat_list_of_images
from transformers.video_utils import make_batched_videos

from omniweave.errors import SetupError
from omniweave.processing.call_inputs import ReadsMediaFiles, video_files
from omniweave.processing.conversation import Conversation, Media, Source, Speech
from omniweave.processing.media import audio_header, image_size, to_rgb, video_header
from omniweave.processing.patches import Patches, PatchFormat
from omniweave.processing.qwen3_omni.codec import count_frames
from omniweave.processing.qwen3_omni.mel import MelFrames, audio_tokens, mel_frames
from omniweave.processing.qwen3_omni.positions import frame_times, mrope_positions
from omniweave.processing.rendering import ANSWER, BREAK, JOIN, MEDIA, OmniProcessor
from omniweave.processing.sample import Placement


class Qwen3OmniProcessor(ReadsMediaFiles, OmniProcessor, Qwen3OmniMoeProcessor):
    """
    Args:
        video_fps: frames sampled per second of video.
        video_min_frames, video_max_frames: limits on the frames sampled, which are an even number.
        video_min_tokens, video_max_tokens: limits on the tokens of one pair of frames.
        video_total_tokens: frames shrink, down to `video_min_tokens`, to keep a whole video under this.
    """

    modalities = ("image", "audio", "video")

    def __init__(
        self,
        image_processor: Any = None,
        video_processor: Any = None,
        feature_extractor: Any = None,
        tokenizer: Any = None,
        chat_template: str | None = None,
        video_fps: float = 2.0,
        video_min_frames: int = 4,
        video_max_frames: int = 768,
        video_min_tokens: int = 128,
        video_max_tokens: int = 768,
        video_total_tokens: int = 115_200,
    ) -> None:
        super().__init__(image_processor, video_processor, feature_extractor, tokenizer, chat_template=chat_template)
        if min(video_fps, video_min_frames, video_max_frames, video_min_tokens, video_max_tokens) <= 0:
            raise SetupError("the video rate, frame limits and token limits must be positive")
        self.video_fps = video_fps
        self.video_min_frames, self.video_max_frames = video_min_frames, video_max_frames
        self.video_min_tokens, self.video_max_tokens = video_min_tokens, video_max_tokens
        self.video_total_tokens = video_total_tokens
        self._marker_ids = self.tokenizer.convert_tokens_to_ids(
            [self.vision_bos_token, self.vision_eos_token, self.audio_bos_token, self.audio_eos_token]
        )

    @property
    def end_token(self) -> str:
        return "<|im_end|>"

    def to_dict(self) -> dict[str, Any]:
        """Saved under the stock class's name, so that a folder loads without omniweave too."""
        return super().to_dict() | {"processor_class": Qwen3OmniMoeProcessor.__name__}

    def template_messages(self, conversation: Conversation, escape: Callable[[str], str]) -> list[dict[str, Any]]:
        turns = conversation.turns
        last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
        messages: list[dict[str, Any]] = []
        for index, turn in enumerate(turns):
            text = "".join(escape(part) if isinstance(part, str) else MEDIA for part in turn.parts)
            if turn.role == "user":
                # Given a list, the template never adds a think block of its own.
                messages.append({"role": "user", "content": [{"type": "text", "text": text}]})
                continue
            calls = self.text_encoder.escape_json(turn.tool_calls) if turn.tool_calls else []
            if turn.role == "assistant":
                thinks = turn.reasoning and index > last_question
                thought = f"<think>\n{escape(turn.reasoning)}\n<{BREAK}/think>\n\n" if thinks else ""
                # The template puts a newline between content and tool calls; an answer with no text must not get it.
                silent = JOIN if calls and not text else ""
                text = ANSWER + thought + (text.lstrip("\n") if thinks else text) + silent
            messages.append({"role": turn.role, "content": text, "tool_calls": calls})
        return messages

    def expand_media(self, media: Media) -> tuple[np.ndarray, list[Placement]]:
        vision_start, vision_end, audio_start, audio_end = self._marker_ids
        if media.kind == "audio":
            assert not isinstance(media.source, tuple)
            clip = MelFrames.of(media.source, self.feature_extractor)
            ids = np.repeat([audio_start, self.audio_token_id, audio_end], [1, clip.tokens, 1])
            return ids, [Placement(clip, 1 + np.arange(clip.tokens))]

        pictures, seconds = (self._plan_image(media), 0.0) if media.kind == "image" else self._plan_video(media)
        pad = self.image_token_id if media.kind == "image" else self.video_token_id
        sound = self._soundtrack(media)
        if sound is None:
            ids = np.repeat([vision_start, pad, vision_end], [1, pictures.tokens, 1])
            return ids, [Placement(pictures, 1 + np.arange(pictures.tokens), seconds)]

        clip = MelFrames.of(sound, self.feature_extractor)
        times = frame_times(pictures.blocks, seconds, self.position_id_per_seconds)
        times = np.r_[times.repeat(pictures.tokens // pictures.blocks), np.arange(clip.tokens)]
        is_picture = np.argsort(times, kind="stable") < pictures.tokens
        ids = np.r_[vision_start, audio_start, np.where(is_picture, pad, self.audio_token_id), audio_end, vision_end]
        where_pictures, where_sound = 2 + np.flatnonzero(is_picture), 2 + np.flatnonzero(~is_picture)
        return ids, [Placement(pictures, where_pictures, seconds), Placement(clip, where_sound)]

    def speech_frames(self, speech: Speech) -> int:
        return count_frames(speech)

    def positions(self, length: int, media: Sequence[Placement]) -> np.ndarray:
        return mrope_positions(length, media, self.image_processor.merge_size, self.position_id_per_seconds)

    def media_inputs(self, media: Sequence[Placement]) -> dict[str, torch.Tensor]:
        inputs = {}
        pictures = [(placed.item, placed.seconds_per_grid) for placed in media if isinstance(placed.item, Patches)]
        if images := [item for item, seconds in pictures if not seconds]:
            inputs["pixel_values"] = torch.cat([item.pixel_values() for item in images])
            inputs["image_grid_thw"] = torch.tensor([item.shape for item in images])
        if videos := [item for item, seconds in pictures if seconds]:
            inputs["pixel_values_videos"] = torch.cat([item.pixel_values() for item in videos])
            inputs["video_grid_thw"] = torch.tensor([item.shape for item in videos])
            inputs["video_second_per_grid"] = torch.tensor([seconds for _, seconds in pictures if seconds])
        if clips := [placed.item.load() for placed in media if placed.item.tower == "audio"]:
            inputs |= _padded_mels(clips)
        return inputs

    def _soundtrack(self, media: Media) -> Source | None:
        is_silent = media.soundtrack == media.source and media.soundtrack and audio_header(media.soundtrack) is None
        return None if is_silent else media.soundtrack

    def _plan_image(self, media: Media) -> Patches:
        assert not isinstance(media.source, tuple)
        patches, limits = PatchFormat.of(self.image_processor), self.image_processor.size
        size = patches.fit(image_size(media.source), limits["shortest_edge"], limits["longest_edge"])
        return patches.item((media.source,), size, (0,))

    def _plan_video(self, media: Media) -> tuple[Patches, float]:
        """The frames to use, and the seconds between their groups."""
        patches = PatchFormat.of(self.video_processor)
        group, fps = patches.temporal_patch_size, media.fps or self.video_fps
        most = max(group, self.video_max_frames // group * group)
        if isinstance(media.source, tuple):
            size, count = image_size(media.source[0]), min(len(media.source), most)
            frames = tuple(np.linspace(0, len(media.source) - 1, count).round().astype(int).tolist())
            fps *= count / len(media.source)
        else:
            header = video_header(media.source)
            wanted = max(round(header.seconds * fps, 6), -(-self.video_min_frames // group) * group)
            count = max(group, int(min(wanted, most, len(header.timestamps))) // group * group)
            size, frames, fps = header.size, header.evenly_spaced_frames(count), count / header.seconds

        token_pixels = patches.token_side**2
        least = min(self.video_min_tokens, self.video_max_tokens) * token_pixels
        budget = min(self.video_max_tokens, self.video_total_tokens / -(-count // group)) * token_pixels
        size = patches.fit(size, least, min(max(budget, int(least * 1.05)), self.video_max_tokens * token_pixels))
        return patches.item(media.source, size, frames), group / fps

    def __call__(
        self, text: Any = None, images: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> Any:
        """As the stock processor. Audio and video may also be paths or bytes, which are read as in training."""
        if images is not None:
            loaded = make_flat_list_of_images(self.image_processor.fetch_images(images))
            images = [to_rgb(image) if hasattr(image, "getexif") else image for image in loaded]
        if audio is not None:
            audio = self._decoded_clips(audio)
        if files := video_files(videos):
            videos, audio, kwargs = self._decoded_videos(files, audio, kwargs)
        return super().__call__(text=text, images=images, videos=videos, audio=audio, **kwargs)

    def _decoded_videos(self, files: list[Source], audio: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Sample and resize video files, and put the soundtracks that were asked for among the audio."""
        options = dict(kwargs.pop("videos_kwargs", {}))
        for key in ("fps", "do_sample_frames", "use_audio_in_video", "load_audio_from_video"):
            options[key] = kwargs.pop(key, options.get(key))
        if "num_frames" in options | kwargs:
            raise SetupError("set video_min_frames and video_max_frames on the processor in place of num_frames")
        fps = options.pop("fps")
        plans = [self._plan_video(Media("video", file, fps)) for file in files]
        wants_sound = [options.pop("use_audio_in_video"), options.pop("load_audio_from_video")]
        if any(wants_sound):
            kwargs["load_audio_from_video"] = True
            owners = kwargs.get("audio_from_video_indices") or ([] if audio else list(range(len(files))))
            if len(owners) > len(audio or []):
                given = iter(audio or [])
                owners = [owner for owner in owners if owner is None or audio_header(files[owner])]
                audio = [
                    next(given) if owner is None else self._decoded_audio(files[owner]) for owner in owners
                ] or None
                kwargs["audio_from_video_indices"] = owners
        group = self.video_processor.temporal_patch_size
        rates = [{"fps": group / seconds, "total_num_frames": len(item.frames)} for item, seconds in plans]
        options |= {"do_sample_frames": False, "do_resize": "size" in options | kwargs, "video_metadata": rates}
        return [item.load_frames() for item, _ in plans], audio, kwargs | {"videos_kwargs": options}

    def _process_audio(self, audio: Any, **kwargs: Any) -> tuple[dict[str, Any], list[str]]:
        """Clip by clip: in a padded batch the stock processor's mels and token counts depend on the other clips."""
        self._check_sampling_rate(kwargs)
        clips = [mel_frames(np.asarray(clip, np.float32), self.feature_extractor) for clip in audio]
        counts = [audio_tokens(len(clip)) for clip in clips]
        return _padded_mels(clips) | {"num_audio_tokens": counts}, [self.audio_token * count for count in counts]

    def _process_videos(self, videos: Any, audio: Any = None, **kwargs: Any) -> tuple[dict[str, Any], list[str]]:
        """Times come from the frames that were sampled; the stock processor takes them from the `fps` argument."""
        options = kwargs["videos_kwargs"]
        inputs = self.video_processor(make_batched_videos(videos), **options | {"return_metadata": True})
        rates = [video.sampled_fps if video.fps else options.get("fps") or 1.0 for video in inputs["video_metadata"]]
        inputs["video_second_per_grid"] = [self.video_processor.temporal_patch_size / rate for rate in rates]
        return inputs, [self.replace_video_token(inputs, index, **kwargs) for index in range(len(rates))]


def _padded_mels(clips: Sequence[torch.Tensor]) -> dict[str, Any]:
    features = torch.nn.utils.rnn.pad_sequence(list(clips), batch_first=True).transpose(1, 2)
    lengths = torch.tensor([len(clip) for clip in clips])
    mask = torch.arange(features.shape[2]) < lengths[:, None]
    return {"input_features": features, "feature_attention_mask": mask.int()}

"""Kanana-V's processor."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature, TokenizersBackend
from transformers.image_utils import make_flat_list_of_images

from omniweave.errors import DataError
from omniweave.processing.conversation import Conversation, Media
from omniweave.processing.kanana_v.image_processor import KananaVImageProcessor, KananaVPatchFormat
from omniweave.processing.media import image_size
from omniweave.processing.patches import Patches
from omniweave.processing.rendering import ANSWER, HUB_OPTIONS, MEDIA, OmniProcessor
from omniweave.processing.sample import Placement


class KananaVProcessor(OmniProcessor):
    """Images become rows of the id after the end token, with a newline before each row."""

    modalities = ("image",)
    text_cuts = ("\nHuman: ", "\nAI: ")
    image_token = "<image>"
    text_kwargs = {"padding_side": "left"}

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: str | None = None) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template or tokenizer.chat_template)
        tokenizer.init_kwargs.pop("auto_map", None)  # it names remote code, which a saved folder does not have
        self.image_token_id = tokenizer.eos_token_id + 1
        (self._newline_id,) = tokenizer.encode("\n", add_special_tokens=False)

    @classmethod
    def _resolve_subprocessors(cls, source: Any, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        """The published files name no native class for either part."""
        hub = {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}
        if "tokenizer" not in kwargs:
            kwargs["tokenizer"] = TokenizersBackend.from_pretrained(source, **hub)
        if "image_processor" not in kwargs:
            kwargs["image_processor"] = KananaVImageProcessor.from_pretrained(source, **kwargs)
        return super()._resolve_subprocessors(source, processor_dict, **kwargs)

    def template_messages(self, conversation: Conversation, escape: Callable[[str], str]) -> list[dict[str, Any]]:
        if conversation.tools or any(turn.tool_calls or turn.role == "tool" for turn in conversation.turns):
            raise DataError("Kanana-V has no format for tools, tool calls or tool results")
        messages = []
        for turn in conversation.turns:
            text = "".join(escape(part) for part in turn.parts if isinstance(part, str))
            images = [MEDIA for part in turn.parts if isinstance(part, Media)]
            if images:
                messages.append({"role": "user", "content": " ".join(images)})
                text = text.strip()
            if text or not images:
                messages.append({"role": turn.role, "content": ANSWER + text if turn.role == "assistant" else text})
        return messages

    def expand_media(self, media: Media) -> tuple[np.ndarray, list[Placement]]:
        assert not isinstance(media.source, tuple)
        patches, limits = KananaVPatchFormat.of(self.image_processor), self.image_processor.size
        size = patches.fit(image_size(media.source), limits["shortest_edge"], limits["longest_edge"])
        item = patches.item((media.source,), size, (0,))
        ids = self.image_ids(item.shape)
        return ids, [Placement(item, np.flatnonzero(ids == self.image_token_id))]

    def media_inputs(self, media: Sequence[Placement]) -> dict[str, torch.Tensor]:
        items = [placed.item for placed in media if isinstance(placed.item, Patches)]
        if not items:
            return {}
        pixel_values = torch.cat([item.pixel_values() for item in items])
        return {"pixel_values": pixel_values, "image_grid_thw": torch.tensor([item.shape for item in items])}

    def image_ids(self, grid: Sequence[int]) -> np.ndarray:
        merge = self.image_processor.merge_size
        return np.tile(np.r_[self._newline_id, np.full(grid[2] // merge, self.image_token_id)], grid[1] // merge)

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> Any:
        """`text` is one prompt or several, with `<image>` for each image in order. A prompt is never truncated."""
        if videos is not None or audio is not None:
            raise DataError("Kanana-V takes images and text only")
        options = self._merge_kwargs(**kwargs)
        text_options = options["text_kwargs"]
        images = make_flat_list_of_images(self.image_processor.fetch_images(images)) if _has_any(images) else []
        inputs = dict(self.image_processor(images, **options["images_kwargs"])) if images else {}
        if text is not None:
            prompts = [text] if isinstance(text, str) else list(text)
            tags = sum(prompt.count(self.image_token) for prompt in prompts)
            if tags != len(images):
                raise DataError(f"the text has {tags} {self.image_token} tag(s), but {len(images)} image(s) were given")
            grids = iter(np.asarray(inputs.get("image_grid_thw", [])))
            rows = [self._prompt_ids(prompt, grids) for prompt in prompts]
            longest, limit = max(map(len, rows)), text_options.get("max_length")
            if limit is not None and longest > limit:
                raise DataError(f"a prompt has {longest} tokens, more than max_length={limit}")
            keys = ("max_length", "pad_to_multiple_of", "padding_side")
            padding = {key: text_options.get(key) for key in keys} | {"padding": text_options.get("padding", True)}
            inputs |= self.tokenizer.pad({"input_ids": rows}, return_attention_mask=True, **padding)
        return BatchFeature(inputs, tensor_type=text_options.get("return_tensors"))

    def _prompt_ids(self, prompt: str, grids: Any) -> list[int]:
        ids: list[int] = []
        for piece in re.split(f"({'|'.join([self.image_token, *self.text_cuts])})", prompt):
            is_image = piece == self.image_token
            ids += self.image_ids(next(grids)).tolist() if is_image else self.tokenizer.encode(piece, None, False)
        return ids


def _has_any(images: Any) -> bool:
    return any(map(_has_any, images)) if isinstance(images, list | tuple) else images is not None

"""vLLM's Kanana-V, given the prompt that the model is tuned on: a newline before each row of an image's tokens."""

from collections.abc import Mapping
from typing import Any

from transformers import BatchFeature
from vllm.model_executor.models import kanana_v as upstream
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.parse import ImageSize
from vllm.multimodal.processing import PromptReplacement, PromptUpdateDetails

from omniweave.processing.kanana_v.processor import KananaVProcessor
from omniweave.processing.patches import PatchFormat


class _Info(upstream.KananaVProcessingInfo):
    def get_hf_processor(self, **kwargs: object) -> KananaVProcessor:
        return self.ctx.get_hf_processor(KananaVProcessor, **kwargs)

    def _get_vision_info(self, *, image_width: int, image_height: int, **kwargs: Any) -> tuple[ImageSize, int]:
        """The largest image is asked for as a square, which may leave part of the budget unused."""
        images = self.get_hf_processor().image_processor
        side = PatchFormat.of(images).token_side
        return ImageSize(image_width, image_height), images.size.longest_edge // side**2


class _Processor(upstream.KananaVMultiModalProcessor):
    def _apply_hf_processor_main(self, mm_items: Any, hf_kwargs: Mapping[str, object]) -> BatchFeature:
        data, hf_kwargs, passed_through = self._get_hf_mm_inputs(mm_items, hf_kwargs)
        features = None
        if data.get("images"):
            options = {key: value for key, value in hf_kwargs.items() if key != "truncation"}
            inputs = self.info.get_hf_processor(**options)(images=data["images"], return_tensors="pt")
            grids = inputs["image_grid_thw"]
            features = BatchFeature(
                {"pixel_values": inputs["pixel_values"], "vision_grid_thw": grids, "pixel_sizes": grids.prod(1)}
            )
        return self._finalize_hf_mm_data(data, hf_kwargs, passed_through, features)

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> list[Any]:
        processor = self.info.get_hf_processor()

        def rows(number: int) -> Any:
            ids = processor.image_ids(out_mm_kwargs["image"][number]["vision_grid_thw"].data.tolist())
            return PromptUpdateDetails.select_token_id(ids.tolist(), processor.image_token_id)

        tag = self.info.get_tokenizer().encode(processor.image_token, add_special_tokens=False)
        return [PromptReplacement(modality="image", target=tag, replacement=rows)]


@MULTIMODAL_REGISTRY.register_processor(_Processor, info=_Info, dummy_inputs=upstream.KananaVDummyInputsBuilder)
class KananaVWithNewlines(upstream.KananaVForConditionalGeneration):
    pass

"""Kanana-V's configuration, read from the published `config.json` as it is."""

from typing import Any

from transformers import LlamaConfig, PreTrainedConfig
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig


class KananaVVisionConfig(Qwen2VLVisionConfig):
    model_type = "kanana-1.5-v-visual-encoder"


class KananaVTextConfig(LlamaConfig):
    model_type = "kanana-1.5-3b-instruct"
    base_config_key = "text_config"


class KananaVProjectorConfig(PreTrainedConfig):
    """
    Args:
        depth: blocks in each of the two convolutional stages. At 0 there is only the merge and the readout.
        feature_layer_index: which of the tower's hidden states to use; 0 is the patch embedding, -1 the last block's.
        pos_emb_size: entries in the square position table.
    """

    model_type = "kanana-1.5-v-visual_projector"
    base_config_key = "projector_config"

    depth: int = 2
    mlp_depth: int = 2
    encoder_hidden_size: int = 1280
    hidden_size: int = 1024
    output_hidden_size: int = 2048
    merge_size: int = 2
    feature_layer_index: int = -1
    pos_emb: bool = True
    pos_emb_size: int = 576
    prenorm: bool = False
    initializer_range: float = 0.02


class KananaVConfig(PreTrainedConfig):
    model_type = "kanana-1.5-v"
    sub_configs_defaults = {
        "vision_config": KananaVVisionConfig,
        "projector_config": KananaVProjectorConfig,
        "text_config": KananaVTextConfig,
    }

    vision_config: Any = None
    projector_config: Any = None
    text_config: Any = None
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("auto_map", None)  # it names remote code, which a saved folder does not have
        super().__post_init__(**kwargs)

    @property
    def image_token_id(self) -> int:
        """A reserved token, the one that vLLM uses too. The original code writes -1, which the model also takes."""
        ends = self.text_config.eos_token_id
        return (ends[0] if isinstance(ends, list) else ends) + 1

"""Kanana-V. Megatron has no layout for it: ours is a dense GPTModel, beside towers under their published names."""

import re
from typing import Any

from torch import Tensor
from transformers.utils import CHAT_TEMPLATE_FILE, CONFIG_NAME

from omniweave.conversion.decoder import Decoder
from omniweave.conversion.files import Files, read_bytes, read_json, to_json
from omniweave.conversion.table import Row, Table
from omniweave.errors import SetupError
from omniweave.processing.kanana_v.processor import KananaVProcessor

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"

# vLLM hands a template lists of parts, which the published one renders unlike the strings that the model is tuned on.
# This goes before it, and is `KananaVProcessor.template_messages` in Jinja.
_AS_TUNED = """\
{%- set tuned = namespace(turns=[]) %}
{%- for message in messages %}
    {%- set turn = namespace(text='', images=[]) %}
    {%- if message['content'] is string %}
        {%- set turn.text = message['content'] %}
    {%- else %}
        {%- for part in message['content'] %}
            {%- if part['type'] == 'text' %}
                {%- set turn.text = turn.text ~ part['text'] %}
            {%- else %}
                {%- set turn.images = turn.images + ['<image>'] %}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
    {%- if turn.images %}
        {%- set tuned.turns = tuned.turns + [{'role': 'user', 'content': turn.images | join(' ')}] %}
        {%- set turn.text = turn.text | trim %}
    {%- endif %}
    {%- if turn.text or not turn.images %}
        {%- set tuned.turns = tuned.turns + [{'role': message['role'], 'content': turn.text}] %}
    {%- endif %}
{%- endfor %}
{%- set messages = tuned.turns %}{{ '' }}"""


def _unchanged(name: str, **how: Any) -> Row:
    return Row(name, name, name, **how)


class KananaVTable(Table):
    model_type = "kanana-1.5-v"
    separable = ("vision_model.", "abstractor.")
    megatron_decoder = "language_model."
    vllm_has_lora = False

    @property
    def _decoder(self) -> Decoder:
        return Decoder(self.config.text_config, "language_model.", self.megatron_decoder, "language_model.")

    def rows(self) -> list[Row]:
        return [
            *self._decoder.dense_rows(),
            # vLLM cuts this tower's qkv as one matrix, and gathers the result before it takes the heads apart.
            _unchanged("vision_model.blocks.{n}.attn.qkv.{kind}", split=0, may_replicate=True),
            _unchanged("vision_model.blocks.{n}.attn.proj.{kind}", split=1, may_replicate=True),
            _unchanged("vision_model.blocks.{n}.mlp.fc1.{kind}", split=0, may_replicate=True),
            _unchanged("vision_model.blocks.{n}.mlp.fc2.{kind}", split=1, may_replicate=True),
            _unchanged("vision_model.{rest}"),
            _unchanged("abstractor.{rest}"),
        ]

    def vllm_constants(self) -> dict[str, Tensor]:
        return self._decoder.vllm_constants()

    def vllm_files(self, files: Files) -> Files:
        """No remote code, and a template and a tokenizer that give the tuned prompt by themselves."""
        if missing := [name for name in (_TOKENIZER, _TOKENIZER_CONFIG) if name not in files]:
            raise SetupError(f"vLLM needs {missing[0]}, which the source lacks: name a checkpoint with it as --base")
        settings = read_json(files, CONFIG_NAME)
        settings["architectures"] = [self.model_class.published_architecture]
        settings["tie_word_embeddings"] = bool(self.tied)  # vLLM lets this override the language model's own
        tokenizer_settings = read_json(files, _TOKENIZER_CONFIG) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        template = tokenizer_settings.pop("chat_template", None)
        if CHAT_TEMPLATE_FILE in files:
            template = read_bytes(files, CHAT_TEMPLATE_FILE).decode()
        for each in (settings, tokenizer_settings):
            each.pop("auto_map", None)
        changed = {
            CONFIG_NAME: to_json(settings),
            _TOKENIZER_CONFIG: to_json(tokenizer_settings),
            _TOKENIZER: to_json(_cutting(read_json(files, _TOKENIZER))),
        }
        if template is not None:
            changed[CHAT_TEMPLATE_FILE] = (_AS_TUNED + template.removeprefix(_AS_TUNED)).encode()
        return files | changed


def _cutting(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """The tokenizer, cutting text where the processor does and leaving the first token to the template."""
    cuts = "|".join(re.sub("\n", r"\\n", cut) for cut in (KananaVProcessor.image_token, *KananaVProcessor.text_cuts))
    cut = {"type": "Split", "pattern": {"Regex": cuts}, "behavior": "Isolated", "invert": False}
    old = tokenizer["pre_tokenizer"]
    steps = [step for step in old.get("pretokenizers", [old]) if step != cut]
    return tokenizer | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [cut, *steps]}, "post_processor": None}

"""`convert`: read a source into one form, and write that in the layout asked for."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import logging

from omniweave.auto import Location
from omniweave.conversion import hf, megatron, megatron_adapter, peft_adapter, sharded_state
from omniweave.conversion.adapter import Adapter
from omniweave.conversion.checkpoint import Checkpoint
from omniweave.conversion.files import staged
from omniweave.conversion.source import Source, layout_of
from omniweave.errors import SetupError

logger = logging.get_logger("transformers.omniweave")

Target = Literal["hf", "vllm", "megatron"]


def convert(
    source: Location,
    destination: Location,
    to: Target,
    *,
    base: Location | None = None,
    merge: bool = False,
    tp_size: int | None = None,
    lora_alpha: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Convert a model or a LoRA adapter, in whatever layout it is. Returns the new folder.

    Args:
        source: a folder or a Hub id.
        base: a checkpoint of the same model, for the config, the processor and whole parts that the source lacks.
            For an adapter it is the adapted model, by default the one that the adapter names.
        merge: write the model with the adapter added to its weights, not an adapter.
        tp_size: write vLLM's per-rank `sharded_state` files for this many ranks.
        lora_alpha: for a Megatron adapter, in place of the one in its `run_config.yaml`.
        overwrite: replace a checkpoint at `destination`, once the new one is complete.
    """
    if to not in get_args(Target):
        raise SetupError(f"the layout to write must be one of {', '.join(get_args(Target))}, not {to!r}")
    if tp_size is not None and (to != "vllm" or tp_size < 1):
        raise SetupError("--tp_size must be positive, and is for --to vllm: the other layouts load at any size")
    folder = Path(destination).resolve()
    _check_replaceable(folder, overwrite)
    origin = Source.at(source)
    if lora_alpha is not None and not (origin.layout == "megatron" and origin.has_adapter and lora_alpha > 0):
        raise SetupError("--lora_alpha must be positive, and is for a Megatron adapter")
    if merge and not origin.has_adapter:
        raise SetupError(f"--merge is for an adapter, and {source} holds none")
    if origin.has_adapter and not merge and (origin.has_weights or tp_size):
        reason = "sharded_state holds no adapter" if tp_size else f"{source} holds both weights and an adapter"
        raise SetupError(f"{reason}: pass --merge")
    reference = _base_of(origin, base, with_weights=merge or not origin.has_adapter)
    for each in (origin, reference):
        if each and each.folder.is_relative_to(folder):
            raise SetupError(f"writing {destination} would replace {each.folder}, which the conversion reads")

    result: Checkpoint | Adapter
    if origin.has_adapter:
        adapter = origin.adapter(reference, base, lora_alpha)
        result = origin.merged(adapter, reference) if merge else adapter
    else:
        result = origin.checkpoint(reference)
    with staged(folder) as new:
        _write(new, result, to, tp_size)
        _check_replaceable(folder, overwrite)  # it may have appeared meanwhile
    return folder


def _base_of(origin: Source, base: Location | None, with_weights: bool) -> Source | None:
    if base is not None:
        return Source.at(base, with_weights)
    if origin.has_weights:
        return None
    settings = origin.adapter_settings
    if not settings.get("base_model_name_or_path"):
        raise SetupError(f"the adapter in {origin.folder} names no base model: pass --base")
    try:
        return Source.at(settings["base_model_name_or_path"], with_weights, settings.get("revision"))
    except SetupError as error:
        raise SetupError(f"the adapter's base model cannot be read, so pass --base: {error}") from error


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not overwrite:
        raise SetupError(f"{folder} exists: choose another name, or pass --overwrite")
    if not folder.is_dir() or layout_of(folder) is None:
        raise SetupError(f"{folder} is not a checkpoint, and --overwrite replaces nothing else")


def _write(folder: Path, result: Checkpoint | Adapter, to: Target, tp_size: int | None) -> None:
    if isinstance(result, Adapter):
        if to == "megatron":
            return megatron_adapter.write(folder, result)
        return peft_adapter.write(folder, result, for_vllm=to == "vllm")
    if to == "megatron":
        return megatron.write(folder, result)
    if to == "vllm":
        if TOKENIZER_CONFIG_FILE not in result.files:
            logger.warning("The source has no tokenizer, which vLLM needs: --base can supply the processor's files")
        result = replace(result, files=result.table.vllm_files(result.files))
    return hf.write(folder, result) if tp_size is None else sharded_state.write(folder, result, tp_size)

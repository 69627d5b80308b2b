"""`omniweave train`."""

import dataclasses
import functools
import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel, get_peft_model
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed
from transformers.distributed import DistributedConfig
from transformers.trainer_utils import get_last_checkpoint

from omniweave.auto import AutoOmniModel
from omniweave.cli.common import has_fast_bfloat16, load_processor
from omniweave.cli.main import TUNABLE
from omniweave.errors import DataError, SetupError
from omniweave.processing.loading import load_conversations
from omniweave.training import checks
from omniweave.training.callback import PackingCallback
from omniweave.training.checkpoints import set_aside_unfinished
from omniweave.training.lora import freeze_towers, lora_config
from omniweave.training.packs import PackedDataset
from omniweave.training.schedule import world_size

_RUN_FILES = ("checkpoint-*", "config.json", "adapter_*", "model*.safetensors*", "processor_config.json", "README.md")


def run(options: Namespace) -> Trainer:
    args = _training_arguments(options)
    args._n_gpu = min(args.n_gpu, 1)  # a process started without torchrun takes the first GPU
    checks.check_arguments(args)
    _check_output_dir(options, args)
    _check_speech_options(options)
    processor = load_processor(options)
    packing = PackingCallback(
        processor,
        options.max_length,
        options.cp_size,
        seed=args.seed if args.data_seed is None else args.data_seed,
        skip_bad_rows=options.skip_bad_rows,
        tower_cache=options.tower_cache
        if options.tower_cache is False
        else options.tower_cache_dir or options.tower_cache,
        tower_cache_gb=options.tower_cache_gb,
        speech_weight=0 if options.tune == "thinker" else options.speech_weight or (1 if options.tune else None),
        speech_encoder=options.speech_encoder,
        speaker=options.speaker or next(iter(options.new_voice), None),
    )
    # The data comes first, so that a bad row is found before the weights load.
    load = functools.partial(load_conversations, keep_bad_rows=True, allow_urls=options.allow_urls)
    train_packs = packing.pack(load(options.data, split=options.split, streaming=options.streaming))
    eval_packs = packing.pack(load(options.eval_data, split=options.eval_split)) if options.eval_data else None
    if options.streaming:
        if args.max_steps <= 0:
            raise SetupError("--streaming needs --max_steps, since a stream has no length")
        if next(iter(train_packs), None) is None:
            raise DataError("no row of the dataset can be used")
    if options.tune in ("talker", "both") and not options.streaming and not _has_speech(train_packs):
        raise DataError(checks.NO_SPEECH)
    if options.tune == "talker" and eval_packs is not None and not _has_speech(eval_packs):
        raise DataError(f"{checks.NO_SPEECH} in --eval_data")
    if options.tune is None:
        options.tune = "both" if _has_speech(train_packs) else "thinker"
        if options.tune == "both" and options.streaming and world_size() > 1:
            raise SetupError("the stream has speech: choose what learns from it with --tune")
    set_seed(args.seed)
    model = _load_model(options, args)
    if options.overwrite_output_dir and not args.resume_from_checkpoint and args.should_save:
        for path in _earlier_run(Path(args.output_dir)):
            (shutil.rmtree if path.is_dir() else os.remove)(path)
    trainer = Trainer(model, args, packing.collate, train_packs, eval_packs, processor, callbacks=[packing])
    trainer.train(args.resume_from_checkpoint)
    trainer.save_state()
    trainer.save_model()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    return trainer


def _check_speech_options(options: Namespace) -> None:
    options.new_voice = [options.new_voice] if isinstance(options.new_voice, str) else options.new_voice or []
    if options.tune not in (None, *TUNABLE):
        raise SetupError(f"--tune must be one of {', '.join(TUNABLE)}")
    if options.speech_weight is not None and not options.speech_weight > 0:
        raise SetupError("--speech_weight must be positive; to leave the speech out, pass --tune thinker")
    if options.new_voice or options.speech_weight:
        if options.tune == "thinker":
            raise SetupError("--new_voice and --speech_weight need --tune talker or --tune both")
        options.tune = options.tune or "both"
    if options.tune == "talker" and (options.train_towers or options.train_projectors):
        raise SetupError("the towers and projectors are part of the thinker: pass --tune both")


def _has_speech(packs: Any) -> bool:
    """Of a stream, only the first pack is looked at."""
    if isinstance(packs, PackedDataset):
        return packs.speech_labels(slice(None)) > 0
    return any(row.conversation.speech for row in next(iter(packs)).content)


def _training_arguments(options: Namespace) -> TrainingArguments:
    has_gpu = torch.cuda.is_available()
    defaults = {
        "output_dir": options.output_dir,
        "per_device_train_batch_size": 1,
        "remove_unused_columns": False,
        "learning_rate": 2e-4 if options.lora_rank else 1e-5,
        "logging_steps": 10,
        "logging_first_step": True,
        "eval_strategy": ("steps" if options.streaming else "epoch") if options.eval_data else "no",
        "eval_steps": 500 if options.streaming else None,
        "use_cpu": not has_gpu,
        "bf16": has_fast_bfloat16() and not {"--fp16", "fp16"} & {*options.trainer_flags, *options.trainer_settings},
        "dataloader_pin_memory": has_gpu,
        "dataloader_num_workers": min(4, (os.cpu_count() or 1) // max(1, torch.cuda.device_count())) if has_gpu else 0,
        # Trainer demands this of a sharded model, whose optimizer state the callback saves.
        "save_only_model": options.fsdp_size > 1,
    }
    if unknown := options.trainer_settings.keys() - {field.name for field in dataclasses.fields(TrainingArguments)}:
        raise SetupError(f"{options.config} has unknown settings: {', '.join(sorted(map(str, unknown)))}")
    parser = HfArgumentParser(TrainingArguments, prog="omniweave train", usage="see omniweave train --help")
    # YAML reads the bare word `no` as false.
    never = {
        key: "no" for key, value in options.trainer_settings.items() if key.endswith("_strategy") and value is False
    }
    parser.set_defaults(**defaults | options.trainer_settings | never)
    try:
        return TrainingArguments(**vars(parser.parse_args(options.trainer_flags)))
    except (ValueError, ImportError) as error:
        raise SetupError(str(error)) from error


def _earlier_run(folder: Path) -> list[Path]:
    paths = [path for pattern in _RUN_FILES for path in folder.glob(pattern)]
    return paths if any(path.name != "README.md" for path in paths) else []


def _check_output_dir(options: Namespace, args: TrainingArguments) -> None:
    folder, resume = Path(args.output_dir), options.resume_from_checkpoint
    if folder.exists() and os.path.exists(options.model) and folder.samefile(options.model):
        raise SetupError("--output_dir is the folder of the model being tuned: choose another")
    if str(resume).lower() == "true":
        with args.main_process_first(local=False):
            if args.should_save:
                set_aside_unfinished(folder)
            resume = get_last_checkpoint(folder) if folder.is_dir() else None
        if resume is None:
            raise SetupError(f"there is no checkpoint to resume from in {folder}")
    elif str(resume).lower() in ("none", "false"):
        resume = None
        if _earlier_run(folder) and not options.overwrite_output_dir:
            raise SetupError(f"{folder} holds an earlier run: pass --resume_from_checkpoint or --overwrite_output_dir")
    elif not os.path.isdir(resume):
        raise SetupError(f"{resume}: no such checkpoint")
    args.resume_from_checkpoint = resume


def _load_model(options: Namespace, args: TrainingArguments) -> Any:
    if options.lora_rank < 0:
        raise SetupError("--lora_rank must be 0 for full tuning, or positive")
    # Small updates to bfloat16 weights round away, so full tuning keeps float32 ones under autocast.
    dtype = options.dtype or ("bfloat16" if options.lora_rank and args.bf16 else "float32")
    loading = {"dtype": dtype, "output_router_logits": options.output_router_logits}
    if options.fsdp_size > 1 or options.ep_size > 1:
        if world_size() % options.fsdp_size or options.fsdp_size % options.ep_size:
            raise SetupError(f"--ep_size must divide --fsdp_size, and that the {world_size()} process(es) launched")
        sizes = {"fsdp_size": options.fsdp_size, "dp_replicate_size": world_size() // options.fsdp_size}
        mixed = args.bf16 and dtype == "float32"
        loading["distributed_config"] = DistributedConfig(**sizes, ep_size=options.ep_size, fsdp_mixed_precision=mixed)
    elif args.device.type == "cuda":
        loading["device_map"] = {"": args.device}
    model = AutoOmniModel.from_pretrained(
        os.path.abspath(options.model) if os.path.isdir(options.model) else options.model, **loading
    )
    if isinstance(model, PeftModel):
        raise SetupError(
            f"{options.model} is an adapter: give its base as --model, and resume from a checkpoint of its run"
        )
    if options.tune != "thinker" and model.voice() is None:
        raise SetupError(f"{options.model} has no talker to tune: pass --tune thinker")
    for name in options.new_voice:
        model.add_voice(name, options.voice_like)
    if not options.lora_rank:
        if options.tune == "talker":
            model.thinker.requires_grad_(False)
        if not options.train_towers:
            freeze_towers(model, keep_projectors=options.train_projectors)
        return model
    alpha = {} if options.lora_alpha is None else {"lora_alpha": options.lora_alpha}
    parts = options.lora_experts, options.train_towers, options.train_projectors
    stages: dict[str, Any] = {"thinker": options.tune != "talker", "talker": options.tune != "thinker"}
    return get_peft_model(model, lora_config(model, options.lora_rank, *parts, **stages | alpha))

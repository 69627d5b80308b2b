"""Settings that would give a wrong result, refused with their fix."""

import os
from typing import Any

import torch.distributed as dist
from accelerate.state import AcceleratorState
from transformers import TrainingArguments

from omniweave.errors import DataError, SetupError
from omniweave.modeling.lockstep import host_group
from omniweave.training.schedule import world_size

NO_SPEECH = "the talker is to be tuned, but no assistant turn has speech"


def check_ranks(cp_size: int) -> None:
    if cp_size < 1 or world_size() % cp_size:
        raise SetupError(
            f"cp_size={cp_size} must divide the number of processes, which is {world_size()}: "
            f"launch a multiple of it, for example with `torchrun --nproc_per_node {max(cp_size, 1)}`"
        )


def check_same_on_all_ranks(*plan: Any) -> None:
    """Every rank plans all packs for itself, so all must have read the same data."""
    if dist.is_initialized():
        plans: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(plans, plan, host_group())
        if len(set(plans)) > 1:
            raise DataError("the ranks have read different data: give all of them the same rows and media files")


def check_engines(model: Any) -> None:
    state = AcceleratorState._shared_state
    sharding = getattr(model.config, "distributed_config", None)
    _refuse_first(
        (
            state.get("deepspeed_plugins") or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true",
            "DeepSpeed ZeRO is not supported: shard with distributed_config=DistributedConfig(fsdp_size=N) instead",
        ),
        (
            state.get("fsdp_plugin") or os.environ.get("ACCELERATE_USE_FSDP") == "true",
            "Accelerate's FSDP plugin gathers the whole model to save it, and on CPU does not shard: turn it off and "
            "load with distributed_config=DistributedConfig(fsdp_size=N), or pass --fsdp_size N",
        ),
        (
            getattr(sharding, "tp_size", 1) > 1 or getattr(sharding, "pp_size", 1) > 1,
            "tensor and pipeline parallelism are not supported: use fsdp_size, ep_size and cp_size",
        ),
    )


def check_arguments(args: TrainingArguments) -> None:
    parallelism = args.parallelism_config or AcceleratorState._shared_state.get("parallelism_config")
    loader = args.accelerator_config
    _refuse_first(
        (
            any(getattr(parallelism, name, 1) > 1 for name in ("cp_size", "sp_size", "tp_size")),
            "Trainer's own cp_size, sp_size and tp_size cannot split packs: leave them at 1, and pass "
            "cp_size to PackingCallback",
        ),
        (
            args.deepspeed or args.fsdp,
            "DeepSpeed ZeRO and TrainingArguments(fsdp=...) are not supported: shard with "
            "distributed_config=DistributedConfig(fsdp_size=N), or pass --fsdp_size N",
        ),
        (
            args.world_size != world_size(),
            f"{world_size()} processes were launched but Trainer runs each alone: without GPUs, set use_cpu=True",
        ),
        (
            args.n_gpu > 1,
            "DataParallel cannot split packs: launch one process per GPU with torchrun, or set CUDA_VISIBLE_DEVICES=0",
        ),
        (
            args.world_size > 1 and not args.average_tokens_across_devices,
            "the loss would not be a mean over tokens: set average_tokens_across_devices=True",
        ),
        (
            args.label_smoothing_factor,
            "Trainer's label smoothing trains on unshifted labels: set label_smoothing_factor=0",
        ),
        (args.neftune_noise_alpha, "NEFTune would scale its noise by the pack's length: leave out neftune_noise_alpha"),
        (args.auto_find_batch_size, "auto_find_batch_size cannot shrink a pack: turn it off and lower max_length"),
        (
            args.train_sampling_strategy not in ("random", "sequential"),
            "packs are already of even length: set train_sampling_strategy to 'random' or 'sequential'",
        ),
        (
            loader.split_batches or loader.dispatch_batches,
            "Accelerate cannot cut a packed batch: set split_batches and dispatch_batches to False",
        ),
        (not args.dataloader_in_order, "ranks and resumed runs need batches in order: set dataloader_in_order=True"),
    )


def _refuse_first(*faults: tuple[Any, str]) -> None:
    for is_wrong, message in faults:
        if is_wrong:
            raise SetupError(message)

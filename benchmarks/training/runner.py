"""Run one set-up on every cell. This is the body of that set-up's own process."""

import copy
import functools
import gc
import multiprocessing
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import torch
import transformers
from peft import get_peft_model

import omniweave as ow
from benchmarks.measuring import PeakMemory, now
from benchmarks.standins import build_model, config_and_processor, randomise
from benchmarks.training.setups import SETUPS, TooSlow
from benchmarks.training.swift import run_swift
from omniweave.modeling import kernels
from omniweave.training.lora import freeze_towers

_HOPELESS = 1.25  # a rival this many times behind the best one, at the same step, is stopped


@dataclass(frozen=True)
class Job:
    data: str
    steps: list  # the rows of each optimizer step
    lengths: list
    labels: list
    max_length: int
    epochs: int
    device: str
    workers: int
    learning_rate: float = 1e-4


@dataclass(frozen=True)
class Cell:
    model: str
    tuning: str
    workload: str
    layers: int
    checkpoint: str | None
    job: Job
    warm_up: Job

    @property
    def name(self):
        return f"{self.model} {self.tuning} {self.workload}"


def quieten():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()


def config_of(name, device, layers, checkpoint):
    if checkpoint:
        config = ow.AutoOmniConfig.from_pretrained(checkpoint, enable_audio_output=False)
        return config, ow.AutoOmniProcessor.from_pretrained(checkpoint)
    config, processor = config_and_processor(name, device == "cuda")
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers = layers or text.num_hidden_layers
    if hasattr(text, "layers_block_type"):
        text.layers_block_type = text.layers_block_type[:layers]
    return config, processor


def skeleton(config):
    with torch.device("meta"):
        return ow.AutoOmniModel.from_config(copy.deepcopy(config))


def _weights_dtype(device, tuning):
    """As `omniweave train` chooses."""
    return torch.bfloat16 if device == "cuda" and tuning != "full" else torch.float32


@functools.lru_cache(1)
def _tunable(name, tuning, layers, checkpoint, stock, device):
    config, processor = config_of(name, device, layers, checkpoint)
    ours = skeleton(config)
    model = build_model(config, stock, device, _weights_dtype(device, tuning))
    if tuning != "full":
        with torch.device(device):
            return get_peft_model(model, ow.lora_config(ours, experts=tuning == "experts")), processor
    freeze_towers(ours)
    for name, weight in model.named_parameters():
        weight.requires_grad_(ours.get_parameter(name).requires_grad)
    return model, processor


def _time(setup, model, processor, cell, checkpointing, pace):
    def run(job, pace=()):
        model.zero_grad()
        start, losses, times = now(job.device), [], []

        def on_step(loss):
            losses.append(loss)
            times.append(now(job.device) - start)
            if len(times) < len(pace) and times[-1] > _HOPELESS * pace[len(times) - 1]:
                raise TooSlow

        try:
            SETUPS[setup](model, processor, job, on_step)
        except TooSlow:
            return {"losses": losses, "times": times, "stopped": True}
        return {"losses": losses, "times": times, "seconds": times[-1]}

    model.activation_checkpointing_disable()
    if checkpointing:
        model.activation_checkpointing_enable()
    # With non-reentrant checkpoints this hook only makes frozen towers keep their activations.
    if hasattr(model, "_require_grads_hooks"):
        model.disable_input_require_grads()
    datasets.config.HF_DATASETS_CACHE = Path(tempfile.mkdtemp(dir=Path(cell.job.data).parent))  # an empty cache
    warm = _warmed.setdefault((cell.model, cell.tuning, checkpointing), {})
    if not warm:
        warm["seconds"] = run(replace(cell.warm_up, learning_rate=0.0))["seconds"]
    randomise(model, only="" if cell.tuning == "full" else "lora_")
    memory = PeakMemory(cell.job.device)
    return run(cell.job, pace) | {"memory": memory.read(), "warm_up_seconds": warm["seconds"]}


_warmed = {}


def run_cells(setup, cells, paces, mkl, always_checkpoint, report):
    """Checkpointing is also used wherever a set-up does not fit without it."""
    quieten()
    # Loader workers would otherwise inherit this process's way of starting, which is far slower than the default.
    multiprocessing.set_start_method("fork", force=True)
    if mkl:
        kernels._onednn_wins = lambda: False
    loaded, too_large = None, set()
    for cell in cells:
        key = cell.model, cell.tuning, cell.layers, cell.checkpoint, setup != "omniweave", cell.job.device
        if key != loaded:
            model, loaded = None, key
            _tunable.cache_clear()
        for checkpointing in (True,) if always_checkpoint else (False, True):
            gc.collect()
            torch.cuda.empty_cache()
            model, processor = _tunable(*key)
            try:
                if (key, cell.job.max_length, checkpointing) in too_large:
                    raise torch.OutOfMemoryError
                result = _time(setup, model, processor, cell, checkpointing, paces.get(cell.name, ()))
            except torch.OutOfMemoryError:
                result = {"out_of_memory": True}
                if setup in ("omniweave", "packed"):  # their batches are alike in every workload
                    too_large.add((key, cell.job.max_length, checkpointing))
            report.put((cell.name, setup + "+checkpointing" * checkpointing, result))
            if "out_of_memory" not in result:
                break


def run_swift_cells(python, cells, report):
    quieten()
    for cell in cells:
        config, processor = config_of(cell.model, cell.job.device, cell.layers, cell.checkpoint)
        model = build_model(config, False, cell.job.device, _weights_dtype(cell.job.device, cell.tuning))
        lora = None if cell.tuning == "full" else ow.lora_config(model, experts=cell.tuning == "experts")
        report.put((cell.name, "ms-swift", run_swift(python, model, processor, lora, cell)))

import itertools
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import omniweave as ow
from omniweave.modeling.weights import whole

ROOT = Path(__file__).resolve().parents[1]


def one_batch(processor, rows, **options):
    """All rows as one pack, and the rows in the order that it holds them."""
    packing = ow.PackingCallback(processor, max_length=100_000, **options)
    packs = packing.pack(rows)
    assert len(packs) == 1
    return packing.collate([packs[0]]), [rows[index] for index in packs.plan[0]]


def logits_by_sample(model, batch):
    with torch.no_grad():
        logits = model(**{key: value for key, value in batch.items() if key != "labels"}).logits[0]
    return [logits[start:end] for start, end in itertools.pairwise(batch["layout"].cu_seqlens)]


def arguments(folder, **settings):
    plain = {"per_device_train_batch_size": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    plain |= {"lr_scheduler_type": "constant", "num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1}
    return TrainingArguments(str(folder), **plain | {"use_cpu": True, "disable_tqdm": True} | settings)


def make_trainer(model, packing, dataset, folder, callbacks=(), eval_dataset=None, **settings):
    parts = packing.collate, dataset, eval_dataset, packing.processor
    return Trainer(model, arguments(folder, **settings), *parts, callbacks=[packing, *callbacks])


class RecordGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        named = model.named_parameters()
        self.gradients = {name: whole(each.grad).clone() for name, each in named if each.grad is not None}


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


def torchrun(ranks, *command, **variables):
    """Real processes over gloo, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    return subprocess.run(
        [*launcher, *map(str, command)], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=500
    )


def run_example(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(ROOT / f"examples/{name}.py"))

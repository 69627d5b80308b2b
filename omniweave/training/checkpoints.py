"""What Trainer's checkpoints lack: safety against a kill, and the resume state of a sharded model."""

import json
import random
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import logging

from omniweave.errors import SetupError

logger = logging.get_logger("transformers.omniweave")

_OPTIMIZER, _SETTINGS = "sharded_state", "sharded_settings.pt"


def set_aside_unfinished(output_dir: Path) -> None:
    """Trainer resumes from the highest number, even if the run was killed while writing it."""
    for folder in output_dir.glob("checkpoint-*"):
        if re.fullmatch(r"checkpoint-\d+", folder.name) and folder.is_dir() and not _is_finished(folder):
            # Trainer neither resumes from nor uploads a name like this.
            aside = folder.with_name(f"_unfinished-{folder.name.removeprefix('checkpoint-')}")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
            logger.warning(f"{folder} was not written to its end, and is now {aside.name}")


def _is_finished(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())  # the last file that the first rank writes
    except (OSError, ValueError):
        return False
    return all(map(zipfile.is_zipfile, folder.glob("rng_state*.pth")))


def save_sharded_state(folder: Path, model: Any, optimizer: Any, scheduler: Any) -> None:
    """Each rank writes its own shards of the optimizer's state, and any number of ranks can read them."""
    saved, names = optimizer.state_dict(), [name for name, _ in _optimized(model, optimizer)]
    tensors = {f"{names[index]}/{key}": each for index, state in saved["state"].items() for key, each in state.items()}
    dcp.save(tensors, checkpoint_id=folder / _OPTIMIZER)
    if dist.get_rank() == 0:
        torch.save({"groups": saved["param_groups"], "scheduler": scheduler.state_dict()}, folder / _SETTINGS)
    # Trainer restores these itself, at the right moment of the resumed epoch.
    generators = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.random.get_rng_state()}
    if torch.cuda.is_available():
        generators["cuda"] = torch.cuda.random.get_rng_state_all()
    torch.save(generators, folder / f"rng_state_{dist.get_rank()}.pth")
    dist.barrier()


def load_sharded_state(folder: Path, model: Any, optimizer: Any, scheduler: Any) -> None:
    if not (folder / _SETTINGS).exists():
        raise SetupError(
            f"the optimizer state of a sharded run is not in {folder}: "
            "set TrainingArguments(resume_from_checkpoint=...) to the checkpoint's folder too"
        )
    parameters = {name: (index, each) for index, (name, each) in enumerate(_optimized(model, optimizer))}
    tensors: dict[str, Any] = {}
    for key, entry in dcp.FileSystemReader(folder / _OPTIMIZER).read_metadata().state_dict_metadata.items():
        parameter = parameters[key.partition("/")[0]][1]
        if not isinstance(entry, dcp.TensorStorageMetadata):
            tensors[key] = None
        elif entry.size == parameter.shape:
            tensors[key] = torch.empty_like(parameter, dtype=entry.properties.dtype)
        else:
            tensors[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
    dcp.load(tensors, checkpoint_id=folder / _OPTIMIZER)
    state: dict[int, dict[str, Any]] = {}
    for key, value in tensors.items():
        name, _, entry_name = key.partition("/")
        state.setdefault(parameters[name][0], {})[entry_name] = value
    settings = torch.load(folder / _SETTINGS, weights_only=True)
    optimizer.load_state_dict({"state": state, "param_groups": settings["groups"]})
    scheduler.load_state_dict(settings["scheduler"])


def _optimized(model: Any, optimizer: Any) -> list[tuple[str, torch.Tensor]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [(names[id(each)], each) for group in optimizer.param_groups for each in group["params"]]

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
from transformers.distributed.checkpoint import load_optimizer_distributed, save_optimizer_distributed
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import logging

from omniweave.errors import SetupError

logger = logging.get_logger("transformers.omniweave")

_OPTIMIZER, _SCHEDULER = "sharded_state", "sharded_scheduler.pt"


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
    save_optimizer_distributed(model, optimizer.optimizer, str(folder / _OPTIMIZER))
    if dist.get_rank() == 0:
        torch.save(scheduler.state_dict(), folder / _SCHEDULER)
    # Trainer restores these itself, at the right moment of the resumed epoch.
    generators = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.random.get_rng_state()}
    if torch.cuda.is_available():
        generators["cuda"] = torch.cuda.random.get_rng_state_all()
    torch.save(generators, folder / f"rng_state_{dist.get_rank()}.pth")
    dist.barrier()


def load_sharded_state(folder: Path, model: Any, optimizer: Any, scheduler: Any) -> None:
    if not (folder / _SCHEDULER).exists():
        raise SetupError(
            f"the optimizer state of a sharded run is not in {folder}: "
            "set TrainingArguments(resume_from_checkpoint=...) to the checkpoint's folder too"
        )
    load_optimizer_distributed(model, optimizer.optimizer, str(folder / _OPTIMIZER))
    scheduler.load_state_dict(torch.load(folder / _SCHEDULER, weights_only=True))

"""The files that accompany weights, and the folder that a conversion reads or leaves."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import HFValidationError
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE, CONFIG_NAME, logging

from omniweave.auto import Location
from omniweave.errors import SetupError

Files = dict[str, Path | bytes]
"""Config, processor and licence files by relative name: where each is, or what it holds."""

ADAPTER_CONFIG = "adapter_config.json"
BESIDE = "huggingface"
"""The subfolder for what a layout has no place for."""

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.distcp")
_NOT_CARRIED = (*_WEIGHTS, "*.index.json", ".*", "trainer_state.json", ADAPTER_CONFIG)


def locate(source: Location, with_weights: bool = True, revision: str | None = None) -> Path:
    """A folder, or the cached copy of a Hub repository."""
    if os.path.isdir(source):
        return Path(source).resolve()
    if os.path.exists(source):
        raise SetupError(f"{source} is a file: name the checkpoint's folder")
    try:
        ignored = None if with_weights else list(_WEIGHTS)
        return Path(snapshot_download(os.fspath(source), revision=revision, ignore_patterns=ignored))
    except (HFValidationError, OSError) as error:
        raise SetupError(f"{source} is no folder, nor a Hub repository that can be reached") from error


def files_in(folder: Path) -> Files:
    paths = [*folder.glob("*"), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*")]
    carried = [path for path in paths if path.is_file() and not any(map(path.match, _NOT_CARRIED))]
    return {path.relative_to(folder).as_posix(): path for path in carried}


def overlaid(base: Files, own: Files) -> Files:
    """A template in the older file would win over a newer one."""
    hidden = "chat_template.json" if CHAT_TEMPLATE_FILE in own else None
    return {name: file for name, file in base.items() if name != hidden} | own


def read_bytes(files: Files, name: str) -> bytes:
    file = files[name]
    return file if isinstance(file, bytes) else file.read_bytes()


def read_json(files: Files, name: str) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(files, name))
    except ValueError as error:
        raise SetupError(f"{files[name]!s} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"{files[name]!s} must hold a JSON object")
    return value


def json_at(path: Path) -> dict[str, Any]:
    return read_json({path.name: path}, path.name)


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def write_files(folder: Path, files: Files) -> None:
    """A config marks a folder as a checkpoint, and so comes last."""
    for name in sorted(files, key=lambda name: name in (CONFIG_NAME, ADAPTER_CONFIG)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file := files[name], bytes):
            (folder / name).write_bytes(file)
        else:
            shutil.copyfile(file, folder / name)


def progress(folder: Path, nbytes: int) -> Any:
    """A bar for bytes that are about to be written, if they fit."""
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise SetupError(f"the result needs {nbytes / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
    return logging.tqdm(total=nbytes, desc="Writing", unit="B", unit_scale=True)


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `destination` only if the block ends well."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{destination.name}.unfinished-", dir=destination.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and new.exists():
                old.rename(destination)

"""Features of frozen towers on disk, so that later epochs neither decode nor encode."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils import logging

from omniweave.modeling.towers import Tower
from omniweave.modeling.weights import whole
from omniweave.processing.sample import MediaItem

logger = logging.get_logger("transformers.omniweave")

# Raise when the same weights and media would give other features.
_FEATURES_VERSION = 1
_SUFFIXES = (".features", ".partial")


def tower_fingerprint(tower: Tower, settings: str) -> str:
    """Every rank must call this on a sharded tower."""
    digest = xxhash.xxh3_128(f"{_FEATURES_VERSION} {settings}".encode())
    for config in tower.configs:
        digest.update(config.to_json_string().encode())
    for module in tower.modules:
        for name, tensor in module.state_dict().items():
            digest.update(f"{name} {tensor.dtype}".encode())
            digest.update(whole(tensor).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class TowerCache:
    """One file per item, named by the tower's weights, the preprocessing and the content.

    Files appear by renaming, so a reader never sees half of one. When the folder is full, only files that this run
    has not used make way: an epoch visits everything once, so evicting its own would leave it no hits at all.
    """

    def __init__(self, folder: Path, max_bytes: int, fingerprints: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.folder, self.fingerprints = folder, fingerprints
        with self._lock():
            self._usage.touch()
            self.started = self._usage.stat().st_mtime_ns
            used = sum(size for _, size, _ in self._files())
            self.max_bytes = min(max_bytes, (shutil.disk_usage(folder).free + used) // 2)
            self._evictable: list[tuple[int, int, str]] | None = None
            self._usage.write_text(str(self._make_room(used, 0)))
        self._writer: ThreadPoolExecutor | None = None
        self._pending: list[Future[None]] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_writer": None, "_pending": [], "_evictable": None}

    def key(self, item: MediaItem) -> str | None:
        if item.tower not in self.fingerprints or (recipe := item.recipe()) is None:
            return None
        return xxhash.xxh3_128_hexdigest(repr((self.fingerprints[item.tower], recipe)).encode())

    def read(self, key: str) -> Tensor | None:
        path = self.folder / f"{key}.features"
        try:
            os.utime(path)
            return load_file(path)["features"]
        except (OSError, SafetensorError):
            return None

    def write(self, keys: Sequence[str | None], features: Sequence[Tensor]) -> None:
        """Returns at once. The copy to the host and the files are made behind the step."""
        entries = {key: each.to("cpu", non_blocking=True) for key, each in zip(keys, features, strict=True) if key}
        if not entries:
            return
        copied = torch.cuda.current_stream(features[0].device).record_event() if features[0].is_cuda else None
        self._writer = self._writer or ThreadPoolExecutor(1)
        self._pending.append(self._writer.submit(self._write_files, entries, copied))
        self.flush(leave=4)

    def flush(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            self._pending.pop(0).result()

    def _write_files(self, entries: dict[str, Tensor], copied: Any) -> None:
        if copied is not None:
            copied.synchronize()
        try:
            for key, features in entries.items():
                if self._reserve(features.nbytes + 256):
                    handle, partial = tempfile.mkstemp(".partial", dir=self.folder)
                    os.close(handle)
                    save_file({"features": features.contiguous()}, partial)
                    os.replace(partial, self.folder / f"{key}.features")
        except (OSError, SafetensorError) as error:
            logger.warning_once(f"The tower cache in {self.folder} cannot be written: {error}")

    @property
    def _usage(self) -> Path:
        """Bytes in use, shared by all ranks and runs. Each run starts by counting again."""
        return self.folder / "usage"

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock")

    def _reserve(self, size: int) -> bool:
        with self._lock():
            used = self._make_room(int(self._usage.read_text() or self.max_bytes), size)
            fits = used + size <= self.max_bytes
            self._usage.write_text(str(used + size * fits))
        return fits

    def _make_room(self, used: int, size: int) -> int:
        if used + size > self.max_bytes and self._evictable is None:
            self._evictable = sorted(self._files(), reverse=True)
        while used + size > self.max_bytes and self._evictable:
            _, length, path = self._evictable.pop()
            with contextlib.suppress(FileNotFoundError):
                if os.stat(path).st_mtime_ns < self.started:
                    os.remove(path)
                    used -= length
        return used

    def _files(self) -> list[tuple[int, int, str]]:
        files = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith(_SUFFIXES):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        return files

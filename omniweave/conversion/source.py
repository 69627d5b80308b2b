"""Recognise what a folder holds, and read it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from transformers.utils import CONFIG_NAME

from omniweave.auto import Location
from omniweave.conversion import hf, megatron, megatron_adapter, peft_adapter, sharded_state
from omniweave.conversion.adapter import Adapter, merged
from omniweave.conversion.checkpoint import Checkpoint, account, describe
from omniweave.conversion.dcp import METADATA
from omniweave.conversion.files import ADAPTER_CONFIG, Files, files_in, json_at, locate, overlaid
from omniweave.conversion.lazy import Lazy
from omniweave.errors import SetupError

Layout = Literal["hf", "peft", "megatron", "sharded_state"]


def layout_of(folder: Path) -> Layout | None:
    if (folder / megatron.TRACKER).exists() or (folder / METADATA).exists():
        return "megatron"
    if sharded_state.is_in(folder):
        return "sharded_state"
    if (folder / ADAPTER_CONFIG).exists():
        return "peft"
    return "hf" if (folder / CONFIG_NAME).exists() else None


@dataclass(frozen=True)
class Source:
    folder: Path
    layout: Layout

    @classmethod
    def at(cls, location: Location, with_weights: bool = True, revision: str | None = None) -> "Source":
        folder = locate(location, with_weights, revision)
        if (layout := layout_of(folder)) is None:
            marks = f"{CONFIG_NAME}, {ADAPTER_CONFIG}, {megatron.TRACKER}, {METADATA} or model-rank-* files"
            raise SetupError(f"{location} holds no checkpoint: it has no {marks}")
        if layout == "peft" and hf.shards_in(folder):
            raise SetupError(f"{location} holds both a model and an adapter: move one to a folder of its own")
        return cls(folder, layout)

    @property
    def _files_folder(self) -> Path:
        return megatron.beside(self.folder) if self.layout == "megatron" else self.folder

    @property
    def files(self) -> Files:
        return files_in(self._files_folder)

    @property
    def adapter_settings(self) -> dict[str, Any]:
        path = self._files_folder / ADAPTER_CONFIG
        return json_at(path) if path.exists() else {}

    @functools.cached_property
    def _megatron(self) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
        """The weights and the adapter of a Megatron checkpoint, as they are stored."""
        saved = megatron.read_stored(self.folder) if self.layout == "megatron" else {}
        adapter = {key: tensor for key, tensor in saved.items() if megatron_adapter.MARK in key}
        return {key: tensor for key, tensor in saved.items() if key not in adapter}, adapter

    @property
    def has_adapter(self) -> bool:
        return self.layout == "peft" or bool(self._megatron[1])

    @property
    def has_weights(self) -> bool:
        return not self.has_adapter or bool(self._megatron[0])

    def checkpoint(self, base: "Source | None" = None) -> Checkpoint:
        """Its weights, less any adapter."""
        table, files = describe(self.files, base.files if base else None)
        if self.layout == "megatron":
            packed = megatron.unstacked(self._megatron[0], table)
            tensors = hf.read_beside(self._files_folder, table) | megatron.published_tensors(packed, table)
        else:
            tensors = (hf if self.layout == "hf" else sharded_state).read_tensors(self.folder, table)
        return account(table, files, tensors, base.model if base else None)

    def model(self) -> Checkpoint:
        if self.has_adapter:
            raise SetupError(f"{self.folder} holds an adapter, where a model is needed")
        return self.checkpoint()

    def adapter(self, base: "Source | None", name: Location | None, alpha: float | None) -> Adapter:
        table, _ = describe(self.files, base.files if base else None)
        files = {name: file for name, file in self.files.items() if name != CONFIG_NAME}
        if self.layout == "peft":
            adapter = peft_adapter.read(self.folder, table, files)
        else:
            packed = megatron.unstacked(self._megatron[1], table)
            adapter = megatron_adapter.read(self.folder, packed, table, files, alpha, self.adapter_settings)
        if name is not None:
            adapter.settings.update(base_model_name_or_path=str(name), revision=None)
        return adapter

    def merged(self, adapter: Adapter, base: "Source | None") -> Checkpoint:
        """The adapter's processor replaces the base's: it has the media settings of the tuning."""
        if self.has_weights or base is None:
            return merged(self.checkpoint(base), adapter)
        model = base.model()
        own = {name: file for name, file in adapter.files.items() if name != "README.md"}
        files = model.table.adapted_files(overlaid(model.files, own), self.adapter_settings)
        return merged(Checkpoint(model.table, files, model.tensors), adapter)

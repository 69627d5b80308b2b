"""Safetensors files, read and written a slab at a time. The library's own writer needs a whole file in memory."""

import json
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omniweave.conversion.lazy import Lazy, stored
from omniweave.errors import SetupError
from omniweave.modeling.weights import in_files

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I64": torch.int64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH = struct.Struct("<Q")
_FILE_BYTES = 5 * 10**9

Views = Callable[[str, Tensor], dict[str, Tensor]]


def read_safetensors(paths: Iterable[Path], views: Views = lambda name, like: {name: like}) -> dict[str, Lazy]:
    """`views` may rename each tensor, or take it apart."""
    tensors: dict[str, Lazy] = {}
    for path in paths:
        start, header = _header(path)
        for key, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise SetupError(f"{key} in {path} is quantised ({entry['dtype']}): convert the unquantised weights")
            like = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
            for name, view in views(key, like).items():
                if name in tensors:
                    raise SetupError(f"{name} is stored twice, the second time in {path}")
                tensors[name] = stored(path, start + entry["data_offsets"][0], view)
    return tensors


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    if not path.is_file():
        raise SetupError(f"the shard {path} is missing")
    try:
        # The library checks that the offsets fill the file, but does not tell them.
        with safe_open(path, "numpy"), open(path, "rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            header = json.loads(file.read(length))
    except SafetensorError as error:
        raise SetupError(f"{path} is cut short or damaged: {error}") from error
    header.pop("__metadata__", None)
    return _LENGTH.size + length, header


def as_files(tensors: Mapping[str, Lazy]) -> list[dict[str, Lazy]]:
    return in_files(tensors, _FILE_BYTES)


def write_safetensors(path: Path, tensors: Mapping[str, Lazy], bar: Any) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for _, tensor in ordered:
            for box in tensor.slabs():
                values = tensor.fetch(box).contiguous()
                bar.update(file.write(values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data))


def total_bytes(*groups: Mapping[str, Lazy]) -> int:
    return sum(tensor.nbytes for tensors in groups for tensor in tensors.values())

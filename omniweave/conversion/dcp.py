"""The files of `torch.distributed.checkpoint`, streamed, and read without running their pickles."""

import functools
import io
import math
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.utils.serialization import config as serialization

from omniweave.conversion.lazy import Box, Lazy, Shape, corner_of, mosaic, shape_of, stored
from omniweave.errors import SetupError

METADATA = ".metadata"
_FILE_BYTES = 256 * 2**20  # torch's writer may hold a file's tensors until it closes it

Stack = tuple[Shape, dict[Shape, Lazy]]
"""The sizes of the leading axes, and the tensor at each index of them."""


class _Record:
    """Stands for every class and function that a pickle names. It keeps what it is given and does nothing."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return tuple if (module, name) == ("torch", "Size") else type(name, (_Record,), {})


class _Window(io.RawIOBase):
    """A run of a file's bytes, as a file."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self.file, self.start, self.length = file, start, length
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(self.start + offset + (0, self.tell(), self.length)[whence]) - self.start

    def tell(self) -> int:
        return self.file.tell() - self.start

    def readinto(self, buffer: Any) -> int:
        return self.file.readinto(memoryview(buffer)[: max(0, self.length - self.tell())])  # type: ignore[attr-defined]


def read_dcp(folder: Path, is_wanted: Callable[[str], bool]) -> dict[str, Lazy]:
    """The wanted global tensors, whatever chunks they were saved in."""
    try:
        with open(folder / METADATA, "rb") as file:
            metadata = _InertUnpickler(file).load().state
        places = {
            (index.state["fqn"], index.state.get("offset")): place.state
            for index, place in metadata["storage_data"].items()
        }
        entries = {key: entry.state for key, entry in metadata["state_dict_metadata"].items() if is_wanted(key)}
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        return {key: _tensor(folder, key, entry, places, sizes) for key, entry in entries.items() if entry}
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, UnicodeError) as error:
        raise SetupError(f"{folder / METADATA} is not the metadata of a distributed checkpoint: {error!r}") from error


def _tensor(folder: Path, key: str, entry: dict[str, Any], places: dict[Any, Any], sizes: dict[str, int]) -> Lazy:
    dtype, tiles = entry["properties"].state[0], []
    if dtype.itemsize == 1 or not (dtype.is_floating_point or dtype == torch.int64):
        raise SetupError(f"{key} in {folder} is quantised ({dtype}): convert the unquantised weights")
    for chunk in entry["chunks"]:
        corner, shape = chunk.state["offsets"], chunk.state["sizes"]
        place = places[key, corner]
        name, start, length = place["relative_path"], place["offset"], place["length"]
        if name not in sizes:
            raise SetupError(f"the shard {folder / name} is missing; it holds part of {key}")
        if sizes[name] < start + length:
            raise SetupError(f"{folder / name} is cut short; it holds part of {key}")
        tiles.append((corner, _chunk(folder / name, start, length, key, shape, dtype)))
    if sum(math.prod(tile.shape) for _, tile in tiles) != math.prod(entry["size"]):
        raise SetupError(f"the chunks of {key} in {folder} do not add up to its shape {entry['size']}")
    return mosaic(entry["size"], tiles)


def _chunk(path: Path, start: int, length: int, key: str, shape: Shape, dtype: torch.dtype) -> Lazy:
    """A chunk is a `torch.save` archive, and may be a whole stack of layers: only its description is loaded."""

    @functools.cache
    def located() -> Lazy:
        try:
            with open(path, "rb") as file:
                window: Any = _Window(file, start, length)
                like = torch.load(window, map_location="meta", weights_only=True)
            storage = like.untyped_storage()
            if like.dtype != dtype or storage._checkpoint_offset + storage.nbytes() > length:
                raise ValueError("it is not what the metadata describes")
            return stored(path, start + storage._checkpoint_offset, like.view(shape))
        except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, AttributeError, LookupError) as error:
            raise SetupError(f"{path} is damaged where it holds {key}") from error

    return Lazy(shape, dtype, lambda box: located().fetch(box))


class _Planner(DefaultSavePlanner):
    """Fetches each item when the writer comes to it."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[MetadataIndex, Callable[[], Tensor | io.BytesIO]] = {}

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        return self.sources[write_item.index]()


def write_dcp(folder: Path, stacks: Mapping[str, Stack], objects: Mapping[str, bytes], bar: Any) -> None:
    """Writes as a series of ranks would, each with one file of small chunks. `objects` are saved as they are."""
    planner, size = _Planner(), 0
    files = [[WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in objects]]
    planner.sources |= {MetadataIndex(key): functools.partial(io.BytesIO, data) for key, data in objects.items()}

    def fetch(tensor: Lazy, box: Box, axes: int) -> Tensor:
        values = tensor.fetch(box).contiguous()
        bar.update(values.nbytes)
        return values[(None,) * axes]

    for key, (leading, tensors) in stacks.items():
        for index, tensor in tensors.items():
            for box in tensor.slabs():
                corner, shape = torch.Size(index + corner_of(box)), torch.Size((1,) * len(index) + shape_of(box))
                whole = torch.Size(leading + tensor.shape)
                data = TensorWriteData(ChunkStorageMetadata(corner, shape), TensorProperties(tensor.dtype), whole)
                if size > _FILE_BYTES:
                    files.append([])
                    size = 0
                files[-1].append(item := WriteItem(MetadataIndex(key, corner), WriteItemType.SHARD, tensor_data=data))
                planner.sources[item.index] = functools.partial(fetch, tensor, box, len(index))
                size += shape.numel() * tensor.dtype.itemsize

    writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    plans, metadata = create_default_global_save_plan([writer.prepare_local_plan(SavePlan(each)) for each in files])
    try:
        with serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]  # no loader checks it
            results = [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)]
    except RuntimeError as error:
        # `torch.save` meets a full disk again as it closes its archive, and reports only that.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    writer.finish(metadata, results)

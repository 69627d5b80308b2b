"""Rows from ChatML WebDataset shards, bare or prepared by Energon. Media is left in the tar file."""

import contextlib
import functools
import io
import json
import os
import pickle
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from braceexpand import braceexpand

from omniweave.errors import DataError
from omniweave.processing.conversation import MAX_ROW_BYTES, Source
from omniweave.processing.dialects import AUDIO_NEEDS_NO_TAG, from_json
from omniweave.processing.media import byte_range

_META = ".nv-meta"
_TEXTS, _PICKLED = ("json", "txt"), ("jpgs", "mp4s", "videos")
# The endings of each field's members, where no field map names them.
FIELDS = {
    "conversation": ("json",),
    "tools": ("tools.json",),
    "imgs": ("jpgs", "jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff"),
    "videos": ("mp4s", "videos", "mp4", "mkv", "webm", "mov", "avi"),
    "audio": ("audio", "wav", "flac", "mp3", "ogg", "opus", "m4a"),
}
_MEMBER_NAME = re.compile(r"((?:.*/)?[^./][^./]*)\.([^/]+)")


def shards_in(folder: str, split: str) -> list[str]:
    """The split's shards if Energon has prepared the folder, and otherwise all of them."""
    if not Path(folder, _META).is_dir():
        return sorted(str(path) for path in Path(folder).rglob("*.tar") if not path.name.startswith("."))
    splits = _split_file(Path(folder)).get("split_parts") or {}
    if not splits.get(split):
        filled = ", ".join(name for name, shards in splits.items() if shards)
        raise DataError(f"{folder} has no shards in the split {split!r}; it has {filled or 'none in any'}")
    names, excluded = _expanded(splits[split]), _excluded(Path(folder))
    return [os.path.join(folder, name) for name in names if name not in excluded]


def shard_settings(path: str) -> tuple[dict[str, str] | None, list[str]]:
    """The shard's field map, if it has one, and the keys of its excluded samples."""
    shard = Path(os.path.abspath(path))
    root = next((folder for folder in shard.parents if (folder / _META).is_dir()), None)
    if root is None:
        return None, []
    description = _read_yaml(root / _META / "dataset.yaml") if (root / _META / "dataset.yaml").exists() else {}
    field_map = description.get("field_map")
    if description.get("sample_loader") or (field_map is not None and "conversation" not in field_map):
        raise DataError(
            f"{root / _META / 'dataset.yaml'} needs a `field_map` with `conversation`; a `sample_loader` is never run"
        )
    prefix = f"{shard.relative_to(root).as_posix()}/"
    return field_map, sorted(name.removeprefix(prefix) for name in _excluded(root) if name.startswith(prefix))


def _split_file(root: Path) -> dict[str, Any]:
    return _read_yaml(next(iter(sorted((root / _META).glob("split.[jy]*"), reverse=True)), root / _META / "split.yaml"))


def _excluded(root: Path) -> set[str]:
    return set(_expanded(_split_file(root).get("exclude") or []))


def _expanded(patterns: list[str]) -> list[str]:
    return [name for pattern in patterns for name in braceexpand(str(pattern))]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = _parsed_yaml(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise DataError(f"{path}: cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise DataError(f"{path}: expected `key: value` lines")
    return content


_parsed_yaml = functools.lru_cache(8)(yaml.safe_load)  # every shard asks, and a split lists every shard


def read_shard(path: str) -> Iterator[tuple[str, Any]]:
    """Each sample as a row with its origin, or as a `DataError`."""
    field_map, excluded = shard_settings(path)
    with open(path, "rb") as file:
        samples = _index(path, file)
        for number, (key, members) in enumerate(samples.items(), 1):
            if key not in excluded:
                read = functools.partial(_read_member, os.path.abspath(path), file, members)
                try:
                    row: Any = chatml_row(**_fields(list(members), field_map, read))
                except DataError as error:
                    row = error
                yield f"{path}, sample {number} ({key})", row


def _index(path: str, file: BinaryIO) -> dict[str, dict[str, tuple[int, int]]]:
    """The offset and size of every member, by key and suffix. `tar` does not keep a sample's members together."""
    samples: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if (member.isfile() or member.islnk()) and (name := _MEMBER_NAME.fullmatch(member.name)):
                    if name[2] in samples[name[1]]:
                        raise DataError(f"{path}: it holds {member.name} twice")
                    stored = archive.getmember(member.linkname) if member.islnk() else member
                    samples[name[1]][name[2]] = stored.offset_data, stored.size
            file.seek(archive.offset)
    except (tarfile.TarError, KeyError) as error:
        raise DataError(f"{path}: not a whole, uncompressed tar file: {error}") from error
    # tarfile stops quietly at a damaged header.
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise DataError(f"{path}: the tar file is cut off or damaged after {len(samples)} samples")
    return samples


def row_of_members(members: Mapping[str, bytes]) -> dict[str, Any]:
    """A sample that another loader has read, from the content of its members by suffix."""
    return chatml_row(**_fields(list(members), None, lambda suffix: _decode(suffix, members[suffix])))


def _ending(suffix: str) -> str:
    return suffix.lower().rpartition(".")[2]


def _decode(suffix: str, content: bytes, convert: Callable[[bytes], Source] = bytes) -> Any:
    if _ending(suffix) in _PICKLED:
        return _unpickle_media(content, convert)
    return from_json(content, f"its .{suffix}") if _ending(suffix) in _TEXTS else content


def _read_member(path: str, file: BinaryIO, members: dict[str, tuple[int, int]], suffix: str) -> Any:
    offset, size = members[suffix]
    if _ending(suffix) not in _TEXTS + _PICKLED:
        return byte_range(path, offset, size)
    if size > MAX_ROW_BYTES:
        raise DataError(f"its .{suffix} is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
    content = os.pread(file.fileno(), size, offset)
    searched = 0

    def by_place(medium: bytes) -> Source:
        nonlocal searched
        if (start := content.find(medium, searched)) < 0:
            return medium
        searched = start + len(medium)
        return byte_range(path, offset + start, len(medium))

    return _decode(suffix, content, functools.cache(by_place))


def _fields(suffixes: list[str], field_map: Mapping[str, str] | None, read: Callable[[str], Any]) -> dict[str, Any]:
    if field_map is not None:
        return {name: _mapped(str(field_map[name]), suffixes, read) for name in FIELDS if name in field_map}
    fields: dict[str, Any] = {}
    for suffix in sorted(suffixes, key=lambda each: re.sub(r"\d+", lambda number: number[0].zfill(9), each)):
        for name, endings in FIELDS.items():
            if name in ("conversation", "tools") and suffix.lower() in endings:
                fields[name] = read(suffix)
            elif name not in ("conversation", "tools") and _ending(suffix) in endings:
                fields.setdefault(name, []).extend(_listed(read(suffix)))
    return fields


def _mapped(description: str, suffixes: list[str], read: Callable[[str], Any]) -> Any:
    """Energon's `a,b` is the first of two members that exists, and `json[a][0]` a value inside one."""
    for option in description.split(","):
        suffix, *keys = re.findall(r"[^\[\]]+", option.strip()) or [""]
        if suffix in suffixes:
            value = read(suffix)
            with contextlib.suppress(LookupError, TypeError, ValueError):
                return functools.reduce(lambda at, key: at[int(key) if isinstance(at, list) else key], keys, value)
    return None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def chatml_row(
    conversation: Any = None, imgs: Any = None, videos: Any = None, audio: Any = None, tools: Any = None
) -> dict[str, Any]:
    """The fields of a ChatML sample, as a row that `parse_conversation` reads."""
    if conversation is None:
        raise DataError("it has no conversation; a sample is the files of one name, with a .json among them")
    conversation = from_json(conversation, "its conversation")
    if audio is not None:
        # Megatron's own data marks a clip in these ways.
        conversation = json.loads(re.sub(r"<\|audio_1\|>|<so_embedding>", "<audio>", json.dumps(conversation)))
    row = dict(conversation) if isinstance(conversation, Mapping) else {"messages": conversation}
    given = {"images": imgs, "videos": videos, "audios": audio, "tools": tools}
    return row | {name: value for name, value in given.items() if value is not None} | {AUDIO_NEEDS_NO_TAG: True}


class _ListUnpickler(pickle._Unpickler):
    """The Python implementation, since the C one allocates as large a memo as a pickle asks for."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how the oldest protocols write bytes
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it names {module}.{name}, and nothing that a pickle names is ever loaded")


def _unpickle_media(content: bytes, convert: Callable[[bytes], Source]) -> list[Any]:
    """A pickled list of encoded images, or of lists of them."""
    try:
        entries = _ListUnpickler(io.BytesIO(content)).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(f"a pickled list of media cannot be read: {error or type(error).__name__}") from error
    groups = [each if isinstance(each, list | tuple) else [each] for each in _listed(entries)]
    # A pickle can repeat a list by reference, far beyond its own size.
    if sum(map(len, groups)) > len(content) or not all(isinstance(each, bytes) for group in groups for each in group):
        raise DataError("a pickled list of media must hold encoded images as bytes, or lists of them")
    return [convert(each) if isinstance(each, bytes) else list(map(convert, each)) for each in _listed(entries)]

"""Rows from JSON, JSONL, Parquet and tar files, each with the place where it stands."""

import codecs
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
from braceexpand import braceexpand

from omniweave.errors import DataError
from omniweave.processing.conversation import MAX_ROW_BYTES
from omniweave.processing.media import file_stamp
from omniweave.processing.shards import read_shard, shard_settings, shards_in

_SUFFIXES = (
    ".parquet",
    ".tar",
    *(f".{form}{zipped}" for form in ("json", "jsonl", "ndjson") for zipped in ("", ".gz")),
)
_SPACE = re.compile(r"\s*")


def find_files(patterns: Sequence[str | os.PathLike[str]], split: str) -> list[str]:
    files = [file for pattern in patterns for file in _matches(os.path.expanduser(pattern), split)]
    for file in files:
        if not os.path.isfile(file):
            raise DataError(f"{file}: no such file")
        if not file.lower().endswith(_SUFFIXES):
            raise DataError(f"{file}: expected a .json, .jsonl, .parquet or .tar file (only JSON may be gzipped)")
    return files


def _matches(pattern: str, split: str) -> list[str]:
    if os.path.isdir(pattern):
        if shards := shards_in(pattern, split):
            return shards
        raise DataError(f"{pattern} is a folder with no tar shards: name its files, for example '{pattern}/*.jsonl'")
    if os.path.isfile(pattern):
        return [pattern]
    try:
        names = list(braceexpand(pattern, escape=False))
    except ValueError:  # a lone brace
        names = [pattern]
    return [file for name in names for file in sorted(glob.glob(name, recursive=True)) or [name]]


def file_identity(path: str) -> tuple[Any, ...]:
    """Changes whenever the file's rows may."""
    return path, os.path.abspath(path), *file_stamp(path), shard_settings(path) if _is_shard(path) else None


def _is_shard(path: str) -> bool:
    return path.lower().endswith(".tar")


def read_rows(path: str) -> Iterator[tuple[str, Any]]:
    """Each row with its origin. A line that cannot be parsed yields a `DataError` in place of its row."""
    try:
        if _is_shard(path):
            yield from read_shard(path)
        elif path.lower().endswith(".parquet"):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(_read_parquet(path), 1))
        else:
            with (gzip.open if path.lower().endswith(".gz") else open)(path, "rb") as file:
                yield from _read_json(path, file)
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise DataError(f"{path}: cannot be read: {error}") from error


def _read_parquet(path: str) -> Iterator[Any]:
    """`datasets` stores a column of mixed types as JSON text, which only its features tell from real text."""
    with pyarrow.parquet.ParquetFile(path) as file:
        try:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
        except (ValueError, NotImplementedError):  # a column of a type that it never writes
            features = datasets.Features()
        stop_decoding_media(features)
        for batch in file.iter_batches(batch_size=64):
            yield from (drop_nulls(features.decode_example(row) if features else row) for row in batch.to_pylist())


def stop_decoding_media(feature: Any) -> None:
    if isinstance(feature, dict):
        for child in feature.values():
            stop_decoding_media(child)
    elif hasattr(feature, "feature"):
        stop_decoding_media(feature.feature)
    elif hasattr(feature, "decode") and not isinstance(feature, datasets.Json):
        feature.decode = False


def drop_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: drop_nulls(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [drop_nulls(entry) for entry in value]
    return value


def _read_json(path: str, file: io.BufferedIOBase) -> Iterator[tuple[str, Any]]:
    start = file.read(65536)
    file.seek(0)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{path}: the file is UTF-16; save it as UTF-8")
    # People give both forms either suffix, so the content decides: JSONL has a whole value on its first line.
    first_line, _, rest = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    is_array = first_line.startswith(b"[") and not (rest.strip() and isinstance(_parse(first_line), list))
    if is_array or first_line.strip() == b"{":
        with io.TextIOWrapper(file, "utf-8-sig") as text:  # type: ignore[type-var]
            for number, row in enumerate(_Document(path, text).rows(), 1):
                yield f"{path}, row {number}", row
        return
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise DataError(f"{path}, line {number}: longer than the limit of {MAX_ROW_BYTES >> 20} MiB")
        if line.removeprefix(codecs.BOM_UTF8).strip():
            yield f"{path}, line {number}", _parse(line)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"))
    except (RecursionError, ValueError) as error:
        return DataError(_fault(error, f"column {getattr(error, 'pos', 0) + 1}"))


def _fault(error: Exception, place: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"broken JSON at {place}: {error.msg}"
    if isinstance(error, UnicodeDecodeError):
        near = error.object[max(0, error.start - 20) : error.end].decode(errors="replace")
        return f"the text is not UTF-8 at {near!r}; save the file as UTF-8"
    return "the JSON is nested too deeply, or holds an absurdly long number"


class _Document:
    """A JSON array, or objects spread over lines, read a row at a time so that memory does not follow the file."""

    def __init__(self, path: str, file: io.TextIOBase) -> None:
        self.path, self.file, self.decoder = path, file, json.JSONDecoder()
        self.text, self.at, self.lines_before = "", 0, 0

    def rows(self) -> Iterator[Any]:
        try:
            if self._take("["):
                while not self._take("]"):
                    yield self._value()
                    if self._peek() != "]" and (not self._take(",") or self._peek() == "]"):
                        raise json.JSONDecodeError("Expecting a comma and a row, or ]", self.text, self.at)
                if self._peek():
                    raise json.JSONDecodeError("Extra data", self.text, self.at)
            while self._peek():
                yield self._value()
        except DataError:
            raise
        except (RecursionError, ValueError) as error:
            place = f"line {self.lines_before + getattr(error, 'lineno', 0)}"
            raise DataError(f"{self.path}: {_fault(error, place)}") from error

    def _read_more(self) -> bool:
        self.lines_before += self.text.count("\n", 0, self.at)
        kept, self.at = self.text[self.at :], 0
        self.text = kept + self.file.read(min(max(2**20, len(kept)), MAX_ROW_BYTES + 1 - len(kept)))
        return len(self.text) > len(kept)

    def _peek(self) -> str:
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self.at += found
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self.at = self.decoder.raw_decode(self.text, self.at)
                return value
            except json.JSONDecodeError as error:
                # Only a fault in an open string, or at the very end, can be the buffer's and not the file's.
                if not (error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16):
                    raise
            if len(self.text) - self.at > MAX_ROW_BYTES:
                line = self.lines_before + self.text.count("\n", 0, self.at) + 1
                raise DataError(
                    f"{self.path}, line {line}: a row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB"
                )
            if not self._read_more():
                return self.decoder.raw_decode(self.text)[0]

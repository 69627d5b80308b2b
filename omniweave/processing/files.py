"""Rows from JSON, JSONL and Parquet files, each with the place where it stands."""

import codecs
import glob
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow
import pyarrow.parquet

from omniweave.errors import DataError

MAX_ROW_BYTES = 256 * 2**20
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[str]:
    files = []
    for pattern in (os.path.expanduser(pattern) for pattern in patterns):
        if os.path.isdir(pattern):
            raise DataError(f"{pattern} is a folder: name its data files, for example '{pattern}/*.jsonl'")
        found = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not found:
            raise DataError(f"{pattern}: no such file")
        files += found
    for file in files:
        if not file.lower().removesuffix(".gz").endswith(_SUFFIXES):
            raise DataError(f"{file}: expected a .json, .jsonl or .parquet file (JSON may be gzipped)")
    return files


def read_rows(path: str) -> Iterator[tuple[str, Any]]:
    """Each row with its origin. A line that cannot be parsed yields a `DataError` in place of its row."""
    try:
        if path.lower().endswith(".parquet"):
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=64)
            rows = (drop_nulls(row) for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        else:
            with (gzip.open if path.lower().endswith(".gz") else open)(path, "rb") as file:
                yield from _read_json(path, file)
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise DataError(f"{path}: cannot be read: {error}") from error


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
        document = _parse(file.read(), name_line=True)
        if isinstance(document, DataError):
            raise DataError(f"{path}: {document}")
        for number, row in enumerate(document if isinstance(document, list) else [document], 1):
            yield f"{path}, row {number}", row
        return
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise DataError(f"{path}, line {number}: longer than the limit of {MAX_ROW_BYTES >> 20} MiB")
        if line.removeprefix(codecs.BOM_UTF8).strip():
            yield f"{path}, line {number}", _parse(line)


def _parse(text: bytes, name_line: bool = False) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if name_line else f"column {error.pos + 1}"
        return DataError(f"broken JSON at {place}: {error.msg}")
    except UnicodeDecodeError as error:
        return DataError(f"the text is not UTF-8 at byte {error.start + 1}; save the file as UTF-8")
    except (RecursionError, ValueError):
        return DataError("the JSON is nested too deeply, or holds an absurdly long number")

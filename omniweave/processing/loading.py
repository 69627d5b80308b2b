"""`load_conversations`, and uniform access to the rows of any dataset of conversations."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import torch
from filelock import FileLock

from omniweave.errors import DataError
from omniweave.processing.conversation import Conversation
from omniweave.processing.dialects import PROBLEM, parse_row
from omniweave.processing.files import drop_nulls, file_identity, find_files, read_rows, stop_decoding_media
from omniweave.processing.sources import Fetch, SourceResolver
from omniweave.processing.streams import ConversationStream
from omniweave.processing.urls import download, download_once

# Raise when a row would be stored differently, so that cached datasets are made again.
_ROW_VERSION = 3
_TEXT = datasets.Value("string")
_SOURCE = {"path": _TEXT, "bytes": datasets.Value("large_binary")}
_PART = {
    "type": _TEXT,
    "text": _TEXT,
    **_SOURCE,
    "frames": datasets.List(_SOURCE),
    "fps": datasets.Value("float64"),
    "use_audio_in_video": datasets.Value("bool"),
    "codes": datasets.List(datasets.List(datasets.Value("int16"))),
    "speaker": _TEXT,
}
_MESSAGE = {"role": _TEXT, "content": datasets.List(_PART), "reasoning_content": _TEXT, "tool_calls": _TEXT}
_ORIGIN = "omniweave_origin"
_FEATURES = datasets.Features({"messages": datasets.List(_MESSAGE), "tools": _TEXT, _ORIGIN: _TEXT, PROBLEM: _TEXT})
_LISTED_PROBLEMS = 1000
_DOWNLOADS_AT_ONCE = 16
_BATCH_ROWS = 200  # few, since a row may hold its media


def load_conversations(
    source: Any, *, split: str = "train", streaming: bool = False, keep_bad_rows: bool = False, allow_urls: bool = False
) -> Any:
    """Read conversations in any supported dialect into one normal form, as a `datasets.Dataset`.

    Args:
        source: a JSON, JSONL, Parquet or tar file, a glob, a folder of tar shards, a list of those, a dataset or a
            list of rows. Media paths are relative to their data file, or to the working directory when there is none.
        split: the shards to take from a folder that Energon has prepared.
        streaming: read nothing now, and return a stream for `pack`. A source with no length always gives one.
        keep_bad_rows: keep rows that cannot be read, for `pack` to report or skip, rather than raise here.
        allow_urls: fetch media that is given by an http or https URL.
    """
    if isinstance(source, str | os.PathLike):
        source = [source]
    is_files = isinstance(source, list | tuple) and source and all(isinstance(x, str | os.PathLike) for x in source)
    files = find_files(source, split) if is_files else []
    if streaming or is_stream(source):
        return ConversationStream(files, () if files else _one_split(source), download if allow_urls else None)
    fetch = download_once if allow_urls else None
    if files:
        dataset = _load_files(files, fetch)
    else:
        # A download that failed may work the next time.
        options = {"desc": "Reading conversations", "load_from_cache_file": False if fetch else None}
        dataset = Rows(source, fetch).map(_stored_rows, _FEATURES, f"rows-{_ROW_VERSION}-{allow_urls}", **options)
    if not keep_bad_rows:
        raise_for_bad_rows(_problems(dataset), "pass keep_bad_rows=True")
    return dataset


def is_stream(source: Any) -> bool:
    return isinstance(source, torch.utils.data.IterableDataset) or not hasattr(source, "__len__")


def _one_split(dataset: Any) -> Any:
    if isinstance(dataset, dict):
        raise DataError(f"choose one split of the dataset: it has {', '.join(map(str, dataset))}")
    if not hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__"):
        raise DataError(f"expected files or a dataset of conversations, not {type(dataset).__name__}")
    return dataset


def _problems(dataset: datasets.Dataset) -> list[str]:
    table = dataset.select_columns([_ORIGIN, PROBLEM]).with_format("arrow")[:].drop_null()
    return [f"{row[_ORIGIN]}: {row[PROBLEM]}" for row in table.to_pylist()]


def raise_for_bad_rows(problems: Sequence[str], to_skip: str) -> None:
    if problems:
        raise DataError(
            f"{len(problems)} bad row(s):{listing(problems)}\nFix them, or {to_skip} to go on without them."
        )


def listing(problems: Sequence[str]) -> str:
    more = [f"and {len(problems) - _LISTED_PROBLEMS} more"] if len(problems) > _LISTED_PROBLEMS else []
    return "\n  ".join(["", *problems[:_LISTED_PROBLEMS], *more])


@contextlib.contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Else every few thousand rows the collector walks all that torch has imported, and a forked worker copies it."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


@_old_objects_frozen()
def _load_files(files: list[str], fetch: Fetch | None) -> datasets.Dataset:
    """Written straight to Arrow in the `datasets` cache; `from_generator` would take three times as long."""
    identity = (_ROW_VERSION, fetch is None, *map(file_identity, files))
    folder = Path(datasets.config.HF_DATASETS_CACHE, "omniweave", datasets.fingerprint.Hasher.hash(identity))
    folder.mkdir(parents=True, exist_ok=True)
    path, partial, schema = folder / "rows.arrow", folder / "rows.partial", _FEATURES.arrow_schema
    with FileLock(folder / "lock"):
        # A download that failed may work this time.
        if not path.exists() or (fetch and _problems(datasets.Dataset.from_file(str(path)))):
            rows = iter(datasets.utils.tqdm(_stored_file_rows(files, fetch), "Reading conversations", unit=" rows"))
            with pyarrow.ipc.new_stream(str(partial), schema) as writer:
                while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                    writer.write_table(pyarrow.Table.from_pylist(batch, schema))
            partial.replace(path)
        dataset = datasets.Dataset.from_file(str(path))
    if not len(dataset):
        raise DataError(f"{', '.join(files)}: there are no rows")
    return dataset


def _stored_file_rows(files: Sequence[str], fetch: Fetch | None) -> Iterator[dict[str, Any]]:
    for file in files:
        resolver, rows = SourceResolver(os.path.dirname(os.path.abspath(file)), fetch), read_rows(file)
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            origins, contents = zip(*batch, strict=True)
            yield from _stored_rows(zip(origins, _parse_all(contents, resolver), strict=True))


def _parse_all(rows: Iterable[Any], resolver: SourceResolver) -> Iterable[Conversation | DataError]:
    if resolver.fetch is None:
        return (parse_row(row, resolver) for row in rows)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        return pool.map(parse_row, rows, itertools.repeat(resolver))


def _stored_rows(rows: Iterable[tuple[str, Conversation | DataError]]) -> Iterator[dict[str, Any]]:
    for origin, row in rows:
        if isinstance(row, DataError):
            yield {"messages": [], "tools": None, _ORIGIN: origin, PROBLEM: str(row)}
        else:
            yield {**row.to_row(), _ORIGIN: origin, PROBLEM: None}


class Rows:
    """A sized dataset, read as (origin, conversation or what is wrong with it)."""

    def __init__(self, dataset: Any, fetch: Fetch | None = None) -> None:
        if isinstance(_one_split(dataset), str | os.PathLike):
            raise DataError("expected a dataset: read the file with load_conversations first")
        if len(dataset) == 0:
            raise DataError("the dataset has no rows")
        self.is_arrow = isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"
        if self.is_arrow:
            dataset = dataset.with_format(None)  # a copy, whose media columns are left undecoded
            stop_decoding_media(dataset.info.features)
        self.dataset = dataset
        self.resolver = SourceResolver(os.getcwd(), fetch)

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: Sequence[int]) -> Iterator[tuple[str, Conversation | DataError]]:
        if self.is_arrow:
            rows = list(map(drop_nulls, self.dataset.__getitems__(list(indices)) if len(indices) else []))
        else:
            rows = list(map(self.dataset.__getitem__, indices))
        for index, row, parsed in zip(indices, rows, _parse_all(rows, self.resolver), strict=True):
            origin = row.get(_ORIGIN) if isinstance(row, dict) else None
            yield origin or f"row {index + 1}", parsed

    @_old_objects_frozen()
    def map(self, convert: Any, features: datasets.Features, key: str, **options: Any) -> datasets.Dataset:
        """Run `convert` over batches of `read`. The result is cached under `key` if the dataset is on disk."""
        if not self.is_arrow:
            batches = (range(len(self))[start : start + _BATCH_ROWS] for start in range(0, len(self), _BATCH_ROWS))
            return datasets.Dataset.from_list([row for batch in batches for row in convert(self.read(batch))], features)

        def convert_batch(_: Any, indices: list[int]) -> dict[str, list[Any]]:
            results = list(convert(self.read(indices)))
            return {name: [result[name] for result in results] for name in features}

        fingerprint = datasets.fingerprint.Hasher.hash((self.dataset._fingerprint, self.resolver.folder, key))
        # Arrow format keeps `map` from converting the rows that `read` converts anyway.
        mapped = self.dataset.with_format("arrow").map(
            convert_batch,
            with_indices=True,
            batched=True,
            batch_size=_BATCH_ROWS,
            writer_batch_size=_BATCH_ROWS,
            remove_columns=self.dataset.column_names,
            features=features,
            new_fingerprint=fingerprint,
            **options,
        )
        return mapped.with_format(None)

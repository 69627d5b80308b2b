"""`load_conversations`, and uniform access to the rows of any dataset of conversations."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from filelock import FileLock

from omniweave.errors import DataError
from omniweave.processing.conversation import Conversation
from omniweave.processing.dialects import parse_conversation
from omniweave.processing.files import drop_nulls, find_files, read_rows
from omniweave.processing.media import file_stamp
from omniweave.processing.sources import SourceResolver

# Raise when a row would be stored differently, so that cached datasets are made again.
_ROW_VERSION = 1
_TEXT = datasets.Value("string")
_SOURCE = {"path": _TEXT, "bytes": datasets.Value("large_binary")}
_PART = {
    "type": _TEXT,
    "text": _TEXT,
    **_SOURCE,
    "frames": datasets.List(_SOURCE),
    "fps": datasets.Value("float64"),
    "use_audio_in_video": datasets.Value("bool"),
}
_MESSAGE = {"role": _TEXT, "content": datasets.List(_PART), "reasoning_content": _TEXT, "tool_calls": _TEXT}
_ORIGIN, _PROBLEM = "omniweave_origin", "omniweave_problem"
_FEATURES = datasets.Features({"messages": datasets.List(_MESSAGE), "tools": _TEXT, _ORIGIN: _TEXT, _PROBLEM: _TEXT})
_LISTED_PROBLEMS = 1000
_BATCH_ROWS = 200  # few, since a row may hold its media


def load_conversations(source: Any, *, keep_bad_rows: bool = False) -> datasets.Dataset:
    """Read conversations in any supported dialect into one normal form.

    Args:
        source: a JSON, JSONL or Parquet file, a glob, a list of them, a `datasets.Dataset` or a list of rows.
            Media paths are relative to their data file, or to the working directory when there is no file.
        keep_bad_rows: keep rows that cannot be read, for `pack` to report or skip, rather than raise here.
    """
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, list | tuple) and source and all(isinstance(each, str | os.PathLike) for each in source):
        dataset = _load_files(find_files(source))
    else:
        rows = Rows(source)
        dataset = rows.map(_stored_rows, _FEATURES, f"rows-{_ROW_VERSION}", desc="Reading conversations")
    if not keep_bad_rows:
        table = dataset.select_columns([_ORIGIN, _PROBLEM]).with_format("arrow")[:].drop_null()
        raise_for_bad_rows([f"{row[_ORIGIN]}: {row[_PROBLEM]}" for row in table.to_pylist()], "pass keep_bad_rows=True")
    return dataset


def raise_for_bad_rows(problems: Sequence[str], to_skip: str) -> None:
    if problems:
        more = [f"and {len(problems) - _LISTED_PROBLEMS} more"] if len(problems) > _LISTED_PROBLEMS else []
        lines = "\n  ".join([*problems[:_LISTED_PROBLEMS], *more])
        raise DataError(f"{len(problems)} bad row(s):\n  {lines}\nFix them, or {to_skip} to go on without them.")


def _load_files(files: list[str]) -> datasets.Dataset:
    """Written straight to Arrow in the `datasets` cache; `from_generator` would take three times as long."""
    identity = (_ROW_VERSION, *((file, os.path.abspath(file), *file_stamp(file)) for file in files))
    folder = Path(datasets.config.HF_DATASETS_CACHE, "omniweave", datasets.fingerprint.Hasher.hash(identity))
    folder.mkdir(parents=True, exist_ok=True)
    path, partial, schema = folder / "rows.arrow", folder / "rows.partial", _FEATURES.arrow_schema
    with FileLock(folder / "lock"):
        if not path.exists():
            rows = iter(datasets.utils.tqdm(_stored_file_rows(files), "Reading conversations", unit=" rows"))
            with pyarrow.ipc.new_stream(str(partial), schema) as writer:
                while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                    writer.write_table(pyarrow.Table.from_pylist(batch, schema))
            partial.replace(path)
    dataset = datasets.Dataset.from_file(str(path))
    if not len(dataset):
        raise DataError(f"{', '.join(files)}: there are no rows")
    return dataset


def _stored_file_rows(files: Sequence[str]) -> Iterator[dict[str, Any]]:
    for file in files:
        resolver = SourceResolver(os.path.dirname(os.path.abspath(file)))
        yield from _stored_rows((origin, _parsed(row, resolver)) for origin, row in read_rows(file))


def _stored_rows(rows: Iterable[tuple[str, Conversation | DataError]]) -> Iterator[dict[str, Any]]:
    for origin, row in rows:
        if isinstance(row, DataError):
            yield {"messages": [], "tools": None, _ORIGIN: origin, _PROBLEM: str(row)}
        else:
            yield {**row.to_row(), _ORIGIN: origin, _PROBLEM: None}


def _parsed(row: Any, resolver: SourceResolver) -> Conversation | DataError:
    if isinstance(row, DataError):
        return row
    if isinstance(row, dict) and row.get(_PROBLEM):
        return DataError(row[_PROBLEM])
    try:
        return parse_conversation(row, resolver)
    except DataError as error:
        return error
    except RecursionError:
        return DataError("the row is nested too deeply")


class Rows:
    """A sized dataset, read as (origin, conversation or what is wrong with it)."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, dict):
            raise DataError(f"choose one split of the dataset: it has {', '.join(map(str, dataset))}")
        if isinstance(dataset, str | os.PathLike):
            raise DataError("expected a dataset: read the file with load_conversations first")
        if not hasattr(dataset, "__len__"):
            raise DataError("the dataset has no length; streaming datasets are not supported")
        if len(dataset) == 0:
            raise DataError("the dataset has no rows")
        self.is_arrow = isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"
        if self.is_arrow:
            dataset = dataset.with_format(None)  # a copy, whose media columns are left undecoded
            _stop_decoding(dataset.info.features)
        self.dataset = dataset
        self.resolver = SourceResolver(os.getcwd())

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: Sequence[int]) -> Iterator[tuple[str, Conversation | DataError]]:
        if self.is_arrow:
            rows = map(drop_nulls, self.dataset.__getitems__(list(indices)) if len(indices) else [])
        else:
            rows = map(self.dataset.__getitem__, indices)
        for index, row in zip(indices, rows, strict=True):
            origin = row.get(_ORIGIN) if isinstance(row, dict) else None
            yield origin or f"row {index + 1}", _parsed(row, self.resolver)

    def map(self, convert: Any, features: datasets.Features, key: str, **options: Any) -> datasets.Dataset:
        """Run `convert` over batches of `read`. The result is cached under `key` if the dataset is on disk."""
        if not self.is_arrow:
            return datasets.Dataset.from_list(list(convert(self.read(range(len(self))))), features)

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


def _stop_decoding(feature: Any) -> None:
    if isinstance(feature, dict):
        for child in feature.values():
            _stop_decoding(child)
    elif isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
        feature.decode = False
    elif hasattr(feature, "feature"):
        _stop_decoding(feature.feature)

"""The exact length of every row, from its text and its media headers."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import xxhash
from filelock import FileLock
from transformers.utils import logging

from omniweave.errors import DataError
from omniweave.processing.conversation import Conversation
from omniweave.processing.loading import Rows
from omniweave.processing.media import file_stamp
from omniweave.processing.rendering import OmniProcessor
from omniweave.processing.sample import Sample

logger = logging.get_logger("transformers.omniweave")

# Raise when a row would be rendered differently, so that cached lengths are measured again.
_RENDERING_VERSION = 3
_ROWS_PER_PROCESS = 2000
_KINDS = ("image", "audio", "video")
_NUMBERS = ("tokens", "label_tokens", "opening", "cut_clips", "speech_labels", *_KINDS)
_FEATURES = datasets.Features(
    {
        **dict.fromkeys((*_NUMBERS, "stamp"), datasets.Value("int64")),
        "files": datasets.List(datasets.Value("string")),
        "speakers": datasets.List(datasets.Value("string")),
        "origin": datasets.Value("string"),
        "problem": datasets.Value("string"),
    }
)


@dataclass(frozen=True)
class Lengths:
    """One entry per row of the dataset; all zero for a bad row."""

    tokens: np.ndarray
    label_tokens: np.ndarray
    media_tokens: dict[str, np.ndarray]
    openings: np.ndarray  # equal for rows that agree up to the end of their first medium, and 0 without media
    problems: dict[int, str]
    table: datasets.Dataset
    speech_labels: np.ndarray  # the frames of the assistant's speech, and one for each end
    speakers: set[str]  # that it names, and "" where it names none

    def origin(self, index: int) -> str:
        return self.table[index]["origin"]


def measure(rows: Rows, processor: OmniProcessor, num_proc: int | None = None) -> Lengths:
    """Cached beside the dataset, until the data, the processor or one of the media files changes."""
    if num_proc is None:
        num_proc = min(os.cpu_count() or 1, 16, len(rows) // _ROWS_PER_PROCESS)
    run = functools.partial(
        rows.map,
        functools.partial(_measure_rows, processor),
        _FEATURES,
        _processor_key(processor),
        num_proc=num_proc if num_proc > 1 else None,
        desc="Measuring lengths",
    )
    # Ranks on one file system take turns, so that the first measures and the others read its result.
    cache_files = rows.dataset.cache_files if rows.is_arrow else []
    lock = os.path.join(datasets.config.HF_DATASETS_CACHE, "omniweave", f"{_digest(repr(cache_files)):x}.lock")
    with FileLock(lock) if cache_files else contextlib.nullcontext():
        table = run()
        if cache_files and _media_changed(table):
            table = run(load_from_cache_file=False)

    columns = table.data
    numbers = {name: columns[name].to_numpy() for name in _NUMBERS}
    bad = np.flatnonzero(columns["problem"].is_valid().to_numpy()).tolist()
    problems = {index: f"{columns['origin'][index]}: {columns['problem'][index]}" for index in bad}
    if cut := int(numbers["cut_clips"].sum()):
        report_cut_clips(cut)
    media_tokens = {kind: numbers[kind] for kind in _KINDS}
    speech = numbers["speech_labels"], set(columns["speakers"].combine_chunks().flatten().unique().to_pylist())
    return Lengths(
        numbers["tokens"], numbers["label_tokens"], media_tokens, numbers["opening"], problems, table, *speech
    )


def report_cut_clips(count: int) -> None:
    logger.warning(f"Cut {count} audio clip(s) at audio_max_seconds")


def _measure_rows(
    processor: OmniProcessor, rows: Iterable[tuple[str, Conversation | DataError]]
) -> Iterator[dict[str, Any]]:
    render = processor.renderer(with_positions=False)
    for origin, conversation in rows:
        whole = Conversation(()) if isinstance(conversation, DataError) else conversation
        files = [source for source in whole.sources() if isinstance(source, str)]
        numbers, problem = dict.fromkeys(_NUMBERS, 0), None
        try:
            numbers = measure_row(render, conversation)
        except DataError as error:
            problem = str(error)
        notes = {"speakers": [each.speaker or "" for each in whole.speech if not problem], "origin": origin}
        yield {**numbers, "stamp": _stamp(files), "files": files, **notes, "problem": problem}


def render_for_training(render: Callable[[Conversation], Sample], conversation: Conversation | DataError) -> Sample:
    if isinstance(conversation, DataError):
        raise conversation
    if not any(turn.role == "assistant" for turn in conversation.turns):
        raise DataError("there is no assistant turn to learn from")
    return render(conversation)


def measure_row(render: Callable[[Conversation], Sample], conversation: Any) -> dict[str, int]:
    sample = render_for_training(render, conversation)
    counts = dict.fromkeys(_NUMBERS, 0) | {"tokens": len(sample), "label_tokens": sample.label_count}
    counts["speech_labels"] = sum(each.frames + 1 for each in sample.utterances)
    for placed in sample.media:
        kind = "audio" if placed.item.tower == "audio" else "video" if placed.seconds_per_grid else "image"
        counts[kind] += placed.item.tokens
        counts["cut_clips"] += placed.item.cut_seconds > 0
    if sample.media:
        opening = xxhash.xxh3_64(sample.input_ids[: sample.media[0].where[-1]].tobytes())
        for source in conversation.media[0].sources():
            opening.update(os.fsencode(source))
        counts["opening"] = opening.intdigest() >> 1
    return counts


def _digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(text)) >> 1


def _stamp(files: list[str]) -> int:
    return _digest(repr([file_stamp(file) for file in files]))


def _media_changed(table: datasets.Dataset) -> bool:
    batches = table.select_columns(["files", "stamp"]).iter(1000)
    return any(list(map(_stamp, batch["files"])) != batch["stamp"] for batch in batches)


def _processor_key(processor: OmniProcessor) -> str:
    settings = json.dumps(processor.to_dict(), sort_keys=True, default=str)
    parts = (_RENDERING_VERSION, settings, processor.chat_template, processor.text_encoder.backend.to_str())
    return f"lengths-{_digest(repr(parts)):x}"

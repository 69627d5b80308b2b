"""`omniweave inspect`."""

import itertools
import json
import sys
from argparse import Namespace
from typing import Any

import numpy as np

from omniweave.cli.common import load_processor
from omniweave.errors import DataError, SetupError
from omniweave.processing.lengths import measure
from omniweave.processing.loading import Rows, load_conversations, raise_for_bad_rows
from omniweave.processing.sample import IGNORED
from omniweave.training.packs import PackedDataset
from omniweave.training.schedule import Deal


def run(options: Namespace) -> None:
    if min(options.max_length, options.cp_size) < 1:
        raise SetupError("--max_length and --cp_size must be positive")
    processor = load_processor(options)
    rows = Rows(
        load_conversations(options.data, split=options.split, keep_bad_rows=True, allow_urls=options.allow_urls)
    )
    # 42 is the seed of `train`, so the same flags give the same plan.
    packs = PackedDataset(rows, measure(rows, processor), options.max_length, 42, True, Deal(options.cp_size))
    report = _report(packs)
    if options.plot:
        _plot(packs, options.plot)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
        if options.show is not None or packs.count:
            _print_sample(rows, int(packs.plan.rows.min()) if options.show is None else options.show - 1, processor)
    if not options.skip_bad_rows:
        raise_for_bad_rows(packs.problems, "pass --skip_bad_rows")
    elif not options.json:
        print(*(f"skipped {problem}" for problem in packs.problems), sep="\n")


def _report(packs: PackedDataset) -> dict[str, Any]:
    used, lengths = packs.plan.rows, packs.lengths
    columns = {
        "all": lengths.tokens,
        "text": lengths.tokens - sum(lengths.media_tokens.values()),
        **lengths.media_tokens,
    }
    present = {kind: column[used][column[used] > 0] for kind, column in columns.items()}
    return {
        "samples": len(used),
        "tokens": packs.tokens,
        "label_tokens": int(lengths.label_tokens[used].sum()),
        **({"speech_labels": frames} if (frames := packs.speech_labels(slice(None))) else {}),
        "packs": packs.count,
        "max_length": packs.max_length,
        "fill": round(packs.fill, 4),
        "lengths": {
            kind: {
                "samples": len(each),
                "tokens": int(each.sum()),
                "median": int(np.median(each)),
                "longest": int(each.max()),
            }
            for kind, each in present.items()
            if len(each)
        },
        "bad_rows": packs.problems,
    }


def _print_report(report: dict[str, Any]) -> None:
    print("{samples:,} samples, {tokens:,} tokens, {label_tokens:,} of them labelled".format(**report))
    if "speech_labels" in report:
        print("{speech_labels:,} frames and ends of speech, each taking a token's room".format(**report))
    print("{packs:,} packs of up to {max_length:,} tokens, {fill:.1%} full\n".format(**report))
    print(" " * 6 + "".join(f"{name:>12}" for name in ("samples", "tokens", "median", "longest")))
    for kind, figures in report["lengths"].items():
        print(f"{kind:6}" + "".join(f"{value:>12,}" for value in figures.values()))


def _print_sample(rows: Rows, index: int, processor: Any) -> None:
    if not 0 <= index < len(rows):
        raise SetupError(f"--show takes a row from 1 to {len(rows)}")
    ((origin, conversation),) = rows.read([index])
    if isinstance(conversation, DataError):
        raise DataError(f"{origin}: {conversation}")
    sample = processor.render(conversation)
    kinds = (sample.labels != IGNORED).astype(int)
    for placed in sample.media:
        kinds[placed.where[0] : placed.where[-1] + 1] = 2
    highlight = "\033[7m{}\033[0m" if sys.stdout.isatty() else "[[{}]]"
    print(f"\n{origin}, with {highlight.format('labelled')} tokens:")
    for kind, run in itertools.groupby(range(len(sample)), kinds.__getitem__):
        ids = sample.input_ids[list(run)]
        text = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        text = "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
        print((text, highlight.format(text), f"<{len(ids)} media tokens>")[kind], end="")
    print()


def _plot(packs: PackedDataset, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise SetupError("--plot needs matplotlib: pip install matplotlib") from error
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.hist(packs.lengths.tokens[packs.lengths.tokens > 0], bins=50)
    axes.set(xlabel="tokens in a sample", ylabel="samples")
    try:
        figure.savefig(path)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from error

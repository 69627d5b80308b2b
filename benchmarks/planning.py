"""python -m benchmarks.planning: time and memory from a JSONL file to a pack plan, with every media file distinct."""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import datasets

import omniweave as ow
from benchmarks.standins import config_and_processor
from benchmarks.training.runner import quieten
from benchmarks.workloads import RowMaker

# Of every hundred rows.
_KINDS = ["text"] * 30 + ["image"] * 45 + ["speech"] * 23 + ["video"] * 2


def write_rows(folder, count, processor):
    """Hard links give each row a file of its own, so that no header comes from a cache of ours."""
    maker = RowMaker(folder, 2, 0, processor)
    patterns = [json.dumps({"messages": maker.rows(kind, 0)[0]}) for kind in _KINDS]
    with open(path := Path(folder, "data.jsonl"), "w") as file:
        for number in range(count):
            row = json.loads(patterns[number % len(patterns)])
            for part in row["messages"][0]["content"]:
                if (kind := part["type"]) == "text":
                    part["text"] += f" {number}"
                else:
                    (subfolder := Path(folder, str(number // 1000))).mkdir(exist_ok=True)
                    os.link(part[kind], link := subfolder / f"{number}{Path(part[kind]).suffix}")
                    part[kind] = str(link)
            for message in row["messages"][1::2]:
                message["content"] += f" {number}"
            print(json.dumps(row), file=file)
    return path


def _private_megabytes():
    """Without the pages of Arrow's memory-mapped files, which the system can drop at any time."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    quieten()
    processor = config_and_processor("qwen3_omni", False)[1]
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder, "cache")
        path, before = write_rows(folder, options.rows, processor), _private_megabytes()
        for label in ("first", "cached"):
            start = time.perf_counter()
            dataset = ow.load_conversations(path)
            loaded = time.perf_counter()
            packs = ow.PackingCallback(processor).pack(dataset)
            times = f"{loaded - start:.1f} s to read, {time.perf_counter() - loaded:.1f} s to measure and plan"
            print(f"{options.rows:,} rows, {label}: {times}; {len(packs):,} packs, {packs.fill:.2%} full", flush=True)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"private memory grew by {_private_megabytes() - before:,.0f} MB; peak resident set {peak:,.0f} MB")


if __name__ == "__main__":
    main()

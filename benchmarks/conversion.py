"""Time and peak memory of each direction of `convert`, against copying the checkpoint.

    python benchmarks/conversion.py --gb 8

Builds a Qwen3-Omni with layers of the published shapes, and needs three times its size on disk. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import omniweave as ow
from omniweave.conversion import hf
from omniweave.conversion.checkpoint import Checkpoint
from omniweave.conversion.lazy import Box, Lazy, shape_of
from omniweave.conversion.tables.qwen3_omni import Qwen3OmniTable
from omniweave.demo.model import small_config, small_processor

_PUBLISHED = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_PUBLISHED |= {"moe_intermediate_size": 768, "num_experts": 128, "vocab_size": 152_064}
_GB_PER_LAYER = 1.246  # the embedding and the head together weigh as much
_WAYS = {
    "megatron": {"to": "megatron"},
    "vllm": {"to": "vllm"},
    "sharded_state": {"to": "vllm", "tp_size": 2},
}


def build(folder: Path, gb: float) -> None:
    """A size under that of two layers and the vocabulary takes fewer experts and tokens."""
    layers = max(2, int(gb / _GB_PER_LAYER))
    share = min(1, gb / _GB_PER_LAYER / 3)
    text = _PUBLISHED | {key: max(8, int(_PUBLISHED[key] * share)) for key in ("num_experts", "vocab_size")}
    processor = small_processor(["a few words"])
    config = small_config(processor.tokenizer, text=text | {"num_hidden_layers": layers})
    table, noise = Qwen3OmniTable(config.to_dict()), torch.randn(2**24, dtype=torch.bfloat16)

    def fetch(box: Box) -> torch.Tensor:
        shape = torch.Size(shape_of(box))
        return noise[: shape.numel()].view(shape)

    folder.mkdir()
    hf.write(folder, Checkpoint(table, {}, {name: Lazy(x, noise.dtype, fetch) for name, x in table.shapes.items()}))
    config.save_pretrained(folder)
    processor.save_pretrained(folder)


def _resident_gb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def _convert(source: Path, destination: Path, options: dict) -> dict[str, float]:
    before, start = _resident_gb("VmRSS"), time.perf_counter()
    ow.convert(source, destination, **options)
    return {"seconds": time.perf_counter() - start, "peak_gb": _resident_gb("VmHWM") - before}


def _prepare(source: Path, cold: bool) -> None:
    """Nothing is left to write back, and the source is wholly in the page cache or wholly out of it."""
    os.sync()
    for path in filter(Path.is_file, source.rglob("*")):
        with open(path, "rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(2**22):
                pass


def measure(source: Path, destination: Path, options: dict, cold: bool, repeats: int) -> dict:
    """Copies of the source and conversions of it in turn, each conversion in a new process that has done its imports.

    The fastest of each counts. A virtual machine can take seconds a gigabyte to back pages that it has not used lately.
    """
    copies, runs = [], []
    _prepare(source, cold)
    for _ in range(repeats):
        shutil.rmtree(destination, ignore_errors=True)
        start = time.perf_counter()
        subprocess.run(["cp", "--recursive", "--reflink=never", source, destination], check=True)
        copies.append(time.perf_counter() - start)
        shutil.rmtree(destination)
        if cold:
            _prepare(source, cold)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            runs.append(pool.submit(_convert, source, destination, options).result())
        if cold:
            _prepare(source, cold)
    seconds, peak = min(run["seconds"] for run in runs), max(run["peak_gb"] for run in runs)
    return {"seconds": seconds, "peak_gb": peak, "copy_seconds": min(copies), "runs": runs, "copies": copies}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=8, help="the checkpoint's size (%(default)s)")
    parser.add_argument("--folder", help="where to work; the temporary folder unless given")
    parser.add_argument("--cold", action="store_true", help="read from the disk, not from the page cache")
    parser.add_argument("--repeats", type=int, default=3, help="of each copy and conversion (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    options = parser.parse_args()
    directions = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        source, there, back = (Path(scratch, name) for name in ("source", "there", "back"))
        # Not in this process: a fork must not inherit torch's threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(build, source, options.gb).result()
        gb = sum(path.stat().st_size for path in source.iterdir()) / 1e9
        for name, way in _WAYS.items():
            directions[f"hf -> {name}"] = measure(source, there, way, options.cold, options.repeats)
            directions[f"{name} -> hf"] = measure(there, back, {"to": "hf"}, options.cold, options.repeats)
            for folder in (there, back):
                shutil.rmtree(folder)
    if options.json:
        print(json.dumps({"gb": gb, "directions": directions}))
        return
    print(f"{gb:.2f} GB, {os.cpu_count()} cores, {'cold' if options.cold else 'warm'} page cache\n")
    print("| Direction | Convert (s) | Copy (s) | Ratio | Peak memory (GB) |\n|---|---|---|---|---|")
    for name, each in directions.items():
        seconds, copy = each["seconds"], each["copy_seconds"]
        print(f"| {name} | {seconds:.1f} | {copy:.1f} | {seconds / copy:.2f} | {each['peak_gb']:.2f} |")


if __name__ == "__main__":
    main()

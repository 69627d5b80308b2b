"""python -m benchmarks.training: omniweave beside each stock set-up, from data files to the optimizer step."""

import argparse
import itertools
import json
import multiprocessing
import os
import platform
import queue
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import omniweave as ow
from benchmarks import measuring
from benchmarks.standins import MODELS
from benchmarks.training import report
from benchmarks.training.runner import Cell, Job, config_of, quieten, run_cells, run_swift_cells, skeleton
from benchmarks.training.setups import SETUPS
from benchmarks.workloads import NEEDS, WORKLOADS, write_workload
from omniweave.modeling.batch import build_batch

TUNINGS = ("attention", "experts", "full")
# Every cell would take a GPU longer than eight minutes.
_GPU_CELLS = r"(attention|full) mix|experts (mix|long|epochs|questions)"
# And two cores longer than half an hour.
_CPU_CELLS = r"mix|qwen3_omni (attention (epochs|questions)|experts (image|speech|video|long))"
_CPU_CELLS += r"|kanana_v (experts (image|epochs|questions)|full long)"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, epilog="; ".join(f"{k}: {v}" for k, v in WORKLOADS.items()))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cells", help="a regular expression over 'MODEL TUNING WORKLOAD'; '.' is all")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--packs", type=int, default=3, help="optimizer steps in an epoch")
    parser.add_argument("--seed", type=int, default=0, help="for the data")
    parser.add_argument("--checkpoint", help="take the config and processor from this folder; select its model's cells")
    parser.add_argument(
        "--mkl", action="store_true", help="keep our products off oneDNN, as on a CPU that is not AMD's"
    )
    parser.add_argument("--swift", metavar="PYTHON", help="race ms-swift too, from the environment of this Python")
    parser.add_argument("--json", type=Path, help="save every measurement here")
    parser.add_argument("--plot", help="save a picture here")
    return parser.parse_args()


def layers_that_fit(config, tuning, device):
    model, layers = skeleton(config), config.get_text_config().num_hidden_layers
    if device == "cpu":
        return layers
    per_layer = sum(each.numel() for each in model.decoder.layers.parameters()) / layers
    # Weights, gradients and Adam's moments take at most 60% of the device; the rest is for activations.
    room = 0.6 * torch.cuda.get_device_properties(0).total_memory / (16 if tuning == "full" else 2.3)
    return min(layers, int((room - model.num_parameters() + layers * per_layer) // per_layer))


def prepare(folder, name, workload, options, seed):
    """The job, and the layouts of its packs and of its samples alone."""
    quieten()
    torch.set_num_threads(1)
    processor = config_of(name, options.device, None, options.checkpoint)[1]
    scale = 4 if options.device == "cuda" else 1
    max_length = 2048 * scale * (2 if workload == "long" else 1)
    # Repeated images make a pack of questions about a third of the work.
    # Only from the second step on does a long sample's memory stand on top of the optimizer's.
    packs = 1 if seed < 0 else {"long": 2, "questions": 3 * options.packs}.get(workload, options.packs)
    (folder := Path(folder, f"{name}-{workload}-{seed}")).mkdir()
    data = write_workload(folder, workload, processor, max_length, packs, scale, abs(seed) + 1000 * (seed < 0))
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    planned = ow.PackingCallback(processor, max_length).pack(rows)
    steps = [planned.plan[number].tolist() for number in range(len(planned))]
    samples = [[processor.render(row.conversation) for row in slot.content] for slot in planned]
    layouts = {
        "ours": [build_batch(pack)["layout"] for pack in samples],
        "stock": [build_batch([sample])["layout"] for pack in samples for sample in pack],
    }
    counts = planned.lengths.tokens.tolist(), planned.lengths.label_tokens.tolist()
    workers = min(4, os.cpu_count()) if options.device == "cuda" else 0
    return Job(data, steps, *counts, max_length, 3 if workload == "epochs" else 1, options.device, workers), layouts


def plan_cells(folder, options, context):
    pattern = options.cells or (_GPU_CELLS if options.device == "cuda" else _CPU_CELLS)
    chosen = [each for each in itertools.product(MODELS, TUNINGS, WORKLOADS) if re.search(pattern, " ".join(each))]
    parts = {name: config_of(name, options.device, None, options.checkpoint) for name, _, _ in chosen}
    chosen = [each for each in chosen if NEEDS.get(each[2], "image") in parts[each[0]][1].modalities]
    wanted = {(name, workload, options.seed) for name, _, workload in chosen} | {(name, "mix", -1) for name in parts}
    with ProcessPoolExecutor(min(len(wanted), os.cpu_count()), context) as pool:
        jobs = {key: pool.submit(prepare, folder, *key[:2], options, key[2]) for key in wanted}
    for name, tuning, workload in chosen:
        layers = layers_that_fit(parts[name][0], tuning, options.device)
        job, layouts = jobs[name, workload, options.seed].result()
        model, flops = skeleton(config_of(name, options.device, layers, options.checkpoint)[0]), {}
        for side, own in layouts.items():
            decoder = sum(measuring.decoder_flops(model, layout, 3 if tuning == "full" else 2) for layout in own)
            towers = sum(measuring.tower_flops(model, layout) for layout in own)
            flops[side] = float(job.epochs * decoder + (1 if side == "ours" else job.epochs) * towers)
        cell = Cell(name, tuning, workload, layers, options.checkpoint, job, jobs[name, "mix", -1].result()[0])
        yield cell, {"layers": layers, "tokens": job.epochs * sum(job.lengths), "flops": flops, "runs": {}}


def race(setup, cells, results, context, options):
    best = {name: report.fastest(cell, ours=False) for name, cell in results.items()}
    paces = {
        name: results[name]["runs"][rival]["times"] for name, rival in best.items() if rival and setup != "omniweave"
    }
    # One long sample is the same batch however it is batched.
    cells = [cell for cell in cells if cell.workload != "long" or setup in ("omniweave", "single")]
    if setup == "ms-swift":
        yield from in_a_process(
            context, results, run_swift_cells, options.swift, [cell for cell in cells if cell.model == "qwen3_omni"]
        )
        return
    # Stock Mamba layers carry their state from one packed sample into the next.
    cells = [cell for cell in cells if (cell.model, setup) != ("nemotron_omni", "packed")]
    yield from in_a_process(context, results, run_cells, setup, cells, paces, options.mkl, False)
    # Memory is compared in a new process, where no earlier cell has fragmented the heap.
    for cell in cells:
        if cell.workload == "long" and setup + "+checkpointing" not in results[cell.name]["runs"]:
            yield from in_a_process(context, results, run_cells, setup, [cell], {}, options.mkl, True)


def in_a_process(context, results, target, setup, *arguments):
    process = context.Process(target=target, args=(setup, *arguments, reports := context.Queue()))
    process.start()
    while process.is_alive() or not reports.empty():
        try:
            name, label, run = reports.get(timeout=0.2)
        except queue.Empty:
            continue
        results[name]["runs"][label] = run
        speed = f"{results[name]['tokens'] / run['seconds']:,.0f} tokens/s" if "seconds" in run else None
        yield f"{name}, {label}: {speed or ('stopped, far behind' if 'stopped' in run else 'out of memory')}"
    if process.exitcode:
        sys.exit(f"the {setup} set-up failed")


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads"


def main():
    options = parse_arguments()
    quieten()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.training.runner"])
    with tempfile.TemporaryDirectory() as folder:
        planned = list(plan_cells(folder, options, context))
        peak = measuring.peak_flops(options.device, torch.bfloat16 if options.device == "cuda" else torch.float32)
        torch.cuda.empty_cache()
        cells = {cell.name: entry for cell, entry in planned}
        results = {"hardware": hardware(options.device), "torch": torch.__version__, "peak_flops": peak, "cells": cells}
        for setup in options.setups + ["ms-swift"] * bool(options.swift):
            for line in race(setup, [cell for cell, _ in planned], cells, context, options):
                print(line, file=sys.stderr, flush=True)
                if options.json:
                    options.json.write_text(json.dumps(results))
    print(
        f"{results['hardware']}, torch {torch.__version__}, peak {peak / 1e9:,.0f} GFLOP/s\n\n{report.table(results)}"
    )
    if options.plot:
        report.plot([results], options.plot)
    gap, allowed = max(map(report.loss_gap, cells.values())), 1e-2 if options.device == "cuda" else 1e-4
    print(f"\nThe losses of all set-ups agree within {gap:.1e}.")
    if gaps := [cell["runs"]["ms-swift"]["first_loss_gap"] for cell in cells.values() if "ms-swift" in cell["runs"]]:
        print(f"ms-swift decodes and resizes media in its own way; its first loss is within {max(gaps):.1e} of ours.")
    if gap > allowed:
        sys.exit(f"That is more than the {allowed:.0e} allowed.")

"""python -m benchmarks.context_parallel: memory, work and traffic per rank for one long sample, over gloo."""

import argparse
import contextlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from peft import get_peft_model

import omniweave as ow
from benchmarks import measuring
from benchmarks.memory import activation_bytes
from benchmarks.standins import MODELS, build_model, config_and_processor
from benchmarks.training.runner import quieten
from benchmarks.workloads import RowMaker


@contextlib.contextmanager
def counting_traffic(received):
    """Adds up the bytes that this rank receives from the others."""
    gather, exchange, rank = dist.all_gather, dist.all_to_all_single, dist.get_rank()

    def counted_gather(outputs, own, group):
        received.append((len(outputs) - 1) * own.nbytes)
        return gather(outputs, own, group)

    def counted_exchange(output, rows, counts=None, *args, **kwargs):
        own = counts[rank] / max(1, sum(counts)) if counts else 1 / dist.get_world_size()
        received.append(output.nbytes * (1 - own))
        return exchange(output, rows, counts, *args, **kwargs)

    with mock.patch.multiple(dist, all_gather=counted_gather, all_to_all_single=counted_exchange):
        yield


def run_rank(rank, cp_size, options, rows, folder):
    quieten()
    torch.set_num_threads(max(1, os.cpu_count() // cp_size))
    torch.backends.mkldnn.enabled = False  # its cache of generated kernels would be counted as activations
    dist.init_process_group("gloo", f"file://{folder}/rendezvous-{cp_size}", rank=rank, world_size=cp_size)
    config, processor = config_and_processor(options.model, False)
    core = build_model(config, False, "cpu", torch.float32)
    model = get_peft_model(core, ow.lora_config(core, experts=False)).train()
    if options.checkpointing:
        model.activation_checkpointing_enable()
    packing = ow.PackingCallback(processor, 10**6, cp_size)
    packing.attach(model)
    warm_up, batch = (packing.collate([packing.pack([row])[rank]]) for row in rows)
    model(**warm_up).loss.backward()

    received, memory = [], measuring.PeakMemory("cpu")
    with counting_traffic(received):
        (loss := model(**batch).loss).backward()
    layout = batch["layout"]
    queries, keys = np.diff(layout.segments.query_bounds), np.diff(layout.segments.key_bounds)
    result = {
        "memory": memory.read(),
        "attention": float((queries * (keys - queries / 2)).sum()),
        "towers": measuring.tower_flops(core, layout),
        "received": sum(received),
        "loss": loss.item(),
        "tokens": int(layout.cu_seqlens[-1]),
    }
    Path(folder, f"{cp_size}-{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    parser.add_argument("--tokens", type=int, default=19_000, help="the sample is a little shorter than this")
    parser.add_argument("--cp_sizes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    # With a fixed threshold, freed tensors go back to the system, and the resident set is what is really held.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "GLOO_SOCKET_IFNAME": "lo"}
    config, processor = config_and_processor(options.model, False)

    headings = (
        "cp",
        "Tokens",
        "Peak per rank",
        "Against 1/cp",
        "Formula",
        "Attention",
        "Towers",
        "Received per token",
        "Loss",
    )
    print(f"| {' | '.join(headings)} |\n" + "| --- " * len(headings) + "|")
    with tempfile.TemporaryDirectory() as folder:
        maker = RowMaker(folder, 1, 0, processor)
        rows, alone = [*maker.rows("long", 800), *maker.rows("long", options.tokens)], None
        for cp_size in options.cp_sizes:
            torch.multiprocessing.spawn(run_rank, (cp_size, options, rows, folder), cp_size)
            ranks = [json.loads(Path(folder, f"{cp_size}-{rank}.json").read_text()) for rank in range(cp_size)]
            column = {key: np.array([each[key] for each in ranks]) for key in ranks[0]}
            peak, tokens = column["memory"].max(), ranks[0]["tokens"]
            alone = alone or peak * cp_size
            formula = activation_bytes(config.get_text_config(), tokens, cp_size, 4, grouped=False)
            cells = [cp_size, f"{tokens:,}", f"{peak / 1e6:,.0f} MB", f"{peak * cp_size / alone - 1:+.0%}"]
            cells.append(f"{formula / 1e6:,.0f} MB" if options.checkpointing else "-")
            cells += [f"{np.abs(column[key] / column[key].mean() - 1).max():.1%}" for key in ("attention", "towers")]
            cells += [f"{column['received'].max() / tokens:,.0f} B", f"{column['loss'].mean():.6f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("\nAttention and Towers: how far the least even rank's share of that work is from the mean.")


if __name__ == "__main__":
    main()

"""Peak memory, the machine's matrix-product peak, and the arithmetic that a batch needs."""

import ctypes
import gc
import math
import re
import time
from pathlib import Path

import numpy as np
import torch

from omniweave.modeling.kernels import times


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class PeakMemory:
    """Bytes above what is held now: CUDA allocations, or the resident set on Linux."""

    def __init__(self, device):
        self.is_cuda = device == "cuda"
        gc.collect()
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            self.base = torch.cuda.memory_allocated()
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            self.base = _resident("VmRSS")

    def read(self):
        return (torch.cuda.max_memory_allocated() if self.is_cuda else _resident("VmHWM")) - self.base


def now(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_flops(device, dtype):
    """The best that any library here does on one large product."""
    size, best = 8192 if device == "cuda" else 2048, math.inf
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    for product in [times, torch.mm] * 8:
        start = now(device)
        product(left, right)
        best = min(best, now(device) - start)
    return 2 * size**3 / best


def _weights(module):
    return sum(each.numel() for each in module.parameters() if each.ndim > 1)


def decoder_flops(model, layout, passes):
    """`passes` is 2 with frozen weights, and 3 when they need gradients too. Recomputation does not count."""
    config, layers = model.decoder.config, model.decoder.layers
    stacks = [each for name, each in layers.named_parameters() if ".experts." in name and each.ndim == 3]
    active = _weights(layers) - sum(each[0].numel() * (len(each) - config.num_experts_per_tok) for each in stacks)
    queries, keys = np.diff(layout.segments.query_bounds), np.diff(layout.segments.key_bounds)
    kinds = getattr(config, "layers_block_type", ["full_attention"] * len(layers))
    pairs = (queries * (keys - queries / 2)).sum()
    attention = 2 * kinds.count("full_attention") * config.num_attention_heads * config.head_dim * pairs
    if scans := kinds.count("linear_attention"):
        # A token writes and reads the state once.
        attention += 2 * scans * config.mamba_num_heads * config.mamba_head_dim * config.ssm_state_size * queries.sum()
    head = layout.label_count * _weights(model.get_output_embeddings())
    return 2 * (passes * (active * queries.sum() + head) + 3 * attention)


def _nemotron_tower_products(model, name, plan):
    if name == "audio":
        return _weights(model.audio_tower.layers) * sum(plan.tokens)
    layers, width = model.vision_model.encoder.layer, model.config.vision_hidden_size
    lengths = np.repeat([math.prod(shape[1:3]) for shape in plan.shapes], [shape[0] for shape in plan.shapes])
    return int(_weights(layers) * lengths.sum() + 2 * len(layers) * width * (lengths**2).sum())


def tower_flops(model, layout):
    """The transformer blocks and the audio convolutions; patch embeddings and projectors are left out."""
    total = 0
    for name, plan in layout.towers.items():
        encoder = model.towers()[name].modules[0]
        if model.config.model_type == "nemotron_h_omni":
            total += _nemotron_tower_products(model, name, plan)
        elif name == "vision":
            blocks, width = encoder.blocks, encoder.blocks[0].attn.dim
            pairs = sum(time * (height * across) ** 2 for time, height, across in plan.shapes)
            total += _weights(blocks) * sum(map(math.prod, plan.shapes)) + 2 * len(blocks) * width * pairs
        else:
            convolutions = 32 * 2 * _weights(encoder.conv2d2) + 16 * _weights(encoder.conv2d3)
            total += (_weights(encoder.layers) + _weights(encoder.conv_out) + convolutions) * sum(plan.tokens)
    return 2 * total

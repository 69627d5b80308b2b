"""Real tokens per second and pack fill, over all ranks."""

import time

import torch
import torch.distributed as dist

from omniweave.modeling.forward import PackedForward
from omniweave.modeling.lockstep import host_group


class Throughput:
    """Time spent evaluating and saving is left out."""

    def __init__(self, model: PackedForward, max_length: int, cp_size: int) -> None:
        model.tokens_seen = model.packs_seen = 0
        self.capacity = max_length / cp_size
        self.since_log, self.whole_run = torch.zeros(2, 3, dtype=torch.float64)  # tokens, packs and seconds
        self.resume()

    def resume(self) -> None:
        self.started = time.perf_counter()

    def count_step(self, model: PackedForward) -> int:
        counts = torch.tensor([model.tokens_seen, model.packs_seen, 0], dtype=torch.float64)
        model.tokens_seen = model.packs_seen = 0
        if dist.is_initialized():
            dist.all_reduce(counts, group=host_group())
        counts[2] = time.perf_counter() - self.started
        self.since_log += counts
        self.whole_run += counts
        self.resume()
        return int(counts[0])

    def report(self, is_final: bool) -> dict[str, float]:
        tokens, packs, seconds = (self.whole_run if is_final else self.since_log).tolist()
        self.since_log.zero_()
        speed = {"tokens_per_second": round(tokens / seconds, 1)} if seconds else {}
        return speed | ({"pack_fill": round(tokens / (packs * self.capacity), 4)} if packs else {})

"""Decoders that go on row by row: over a static cache where they can, and through upstream otherwise."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, DynamicCache

from omniweave.modeling.qwen3_omni.speech.steps import NotPlain, Place, Stack, step

_Cache = list[tuple[Tensor, Tensor]]
_SMALLEST_CAPACITY = 256
# A CUDA graph is recorded for the addresses of its cache, so a compiled decoder keeps its caches between replies.
_idle_caches: "weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], _Cache]]" = weakref.WeakKeyDictionary()


class UpstreamDecoder:
    """Calls the model itself, so it takes any quantisation, offloading or adapter."""

    dynamic: Any
    prompt: tuple[Tensor, Tensor] | None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.rewind()

    def resume(self, cache: Any, mask: Tensor, positions: Tensor) -> None:
        """Go on from a left-padded prompt that upstream has read into `cache`."""
        self.dynamic, self.prompt = cache, (mask, positions)

    def rewind(self) -> None:
        """Forget all rows."""
        self.dynamic, self.prompt = DynamicCache(config=self.model.config), None

    def advance(self, rows: Tensor) -> Tensor:
        """The last output after (batch, new, width) more rows; after a prompt, one row at a time."""
        inputs = {}
        if self.prompt is not None:
            mask, positions = self.prompt
            self.prompt = torch.cat([mask, mask[:, -1:]], 1), positions[..., -1:] + 1
            inputs = {"attention_mask": self.prompt[0], "position_ids": self.prompt[1]}
        return self.model(inputs_embeds=rows, cache=self.dynamic, use_cache=True, **inputs).last_hidden_state[:, -1]

    def close(self) -> None:
        self.dynamic = None


def _compiled(settings: CompileConfig) -> Callable[..., Tensor]:
    """torch keeps what it compiled with the function's code, so a later reply finds it again."""
    compiled = torch.compile(step, **settings.to_dict())

    def run(*arguments: Any) -> Tensor:
        # Each decoder, batch size and capacity is a variant: more than the default eight.
        with torch._dynamo.config.patch(recompile_limit=64):
            return compiled(*arguments)

    return run


class StaticDecoder:
    """Steps over a cache of fixed size, which doubles when it is full."""

    def __init__(self, model: Any, batch: int, capacity: int | None, compiling: CompileConfig | None) -> None:
        # Joining copies the weights, which pays for a decoder that starts again for every frame. The compiler fuses
        # what joining would, and a CUDA graph wants the model's own weights.
        self.stack = Stack(model, join=capacity is not None and compiling is None)
        self.is_compiled = compiling is not None
        self.step = step if compiling is None else _compiled(compiling)
        self.model, self.batch, self.like = model, batch, model.norm.weight
        self.cache: _Cache = []
        self.length = self.capacity = 0
        self.padding = torch.zeros(batch, 1, 1, 1, dtype=torch.long, device=self.like.device)
        self.offsets = torch.zeros(batch, 1, device=self.like.device)  # from a slot to its position
        if capacity is not None:
            self._reserve(capacity)

    def rewind(self) -> None:
        self.length = 0

    def resume(self, cache: Any, mask: Tensor, positions: Tensor) -> None:
        self.length = mask.shape[1]
        self.padding = (mask == 0).sum(1).view(-1, 1, 1, 1).to(self.like.device)
        self.offsets = positions[..., -1].reshape(-1, self.batch)[-1, :, None].to(self.like.device) - (self.length - 1)
        capacity = max(_SMALLEST_CAPACITY, 1 << self.length.bit_length())
        self._reserve(capacity, [(layer.keys, layer.values) for layer in cache.layers])

    def advance(self, rows: Tensor) -> Tensor:
        new = rows.shape[1]
        if self.length + new > self.capacity:
            self._reserve(2 * self.capacity, self.cache)
        place = self.places.get((self.length, new)) or self._place(new)
        self.length += new
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        output = self.step(self.stack, rows.flatten(0, 1).to(self.like.device), self.cache, place)
        output = output if new == 1 else output[new - 1 :: new]
        return output.clone() if self.is_compiled else output  # the next replay overwrites a graph's output

    def close(self) -> None:
        if self.is_compiled and self.cache:
            _idle_caches.setdefault(self.model, {})[self._kind(self.capacity)] = self.cache
        self.cache = []

    def _place(self, new: int) -> Place:
        span = slice(self.length, self.length + new)
        is_hidden = (self.slots > self.slots[span, None]) | (self.slots < self.padding)
        mask = self.like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        place = Place(self.slots[span].clone(), mask, self.cos[:, :, span].clone(), self.sin[:, :, span].clone())
        if self.capacity < _SMALLEST_CAPACITY:  # the code predictor comes back to the same few
            self.places[self.length, new] = place
        return place

    def _kind(self, capacity: int) -> tuple[Any, ...]:
        return self.batch, capacity, self.like.dtype, self.like.device

    def _reserve(self, capacity: int, content: _Cache | None = None) -> None:
        cache = _idle_caches.get(self.model, {}).pop(self._kind(capacity), None)
        if cache is None:
            shapes = [(self.batch, layer.heads[1], capacity, layer.size) for layer in self.stack.layers]
            cache = [(self.like.new_empty(shape), self.like.new_empty(shape)) for shape in shapes]
        for number, pair in enumerate(cache):
            for side, tensor in enumerate(pair):
                tensor.zero_()  # a mask does not hide what is not a number
                if content:
                    tensor[:, :, : content[number][side].shape[2]] = content[number][side]
                if self.is_compiled:
                    torch._dynamo.mark_static_address(tensor, guard=False)
        self.close()
        self.cache, self.capacity = cache, capacity
        self.places: dict[tuple[int, int], Place] = {}
        self.slots = torch.arange(capacity, device=self.like.device)
        cos, sin = self.model.rotary_emb(self.like, self.slots + self.offsets)
        first, second = sin.chunk(2, -1)
        self.cos, self.sin = cos[:, None], torch.cat([-first, second], -1)[:, None]


def decoder_for(
    model: Any, batch: int, capacity: int | None, compiling: CompileConfig | None
) -> StaticDecoder | UpstreamDecoder:
    """`capacity` is for a decoder that reads no prompt."""
    try:
        return StaticDecoder(model, batch, capacity, compiling)
    except NotPlain:
        return UpstreamDecoder(model)

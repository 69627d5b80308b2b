"""A decoder's step over a static cache, in few operators: a frame of speech passes through about a hundred layers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import SiLUActivation

from omniweave.modeling.experts import factored_adapters
from omniweave.modeling.linear import LowRankMap, as_map
from omniweave.modeling.qwen3_omni.speech.devices import is_watched

_BYTES_A_THREAD = 2**21  # with less, threads gain little, and on a busy machine they wait for each other


class NotPlain(Exception):
    """A module does more than its weights say: it is quantised, offloaded or hooked, or has an unusual adapter."""


def _weight(module: Any, name: str = "weight") -> Tensor:
    if type(weight := module._parameters.get(name)) is not nn.Parameter:
        raise NotPlain
    return weight


class Linear:
    """Linear layers with one input, side by side. `join` copies their weights into one matrix, by columns."""

    def __init__(self, *modules: Any, join: bool) -> None:
        self.maps, self.columns = [], None
        for module in modules:
            is_simple = type(module) is nn.Linear and not is_watched(module)
            found = (LowRankMap(module.weight), module.bias) if is_simple else as_map(module)
            if found is None or found[1] is not None or type(found[0].weight) is not nn.Parameter:
                raise NotPlain
            self.maps.append(found[0].to(found[0].weight.dtype))
        if join:
            columns = torch.cat([each.weight for each in self.maps]).T.contiguous()
            downs = [each.weight[:0] if each.down is None else each.down for each in self.maps]
            ups = [each.weight[:, :0] if each.up is None else each.up for each in self.maps]
            factors = (torch.cat(downs), torch.block_diag(*ups)) if any(map(len, downs)) else ()
            self.maps = [LowRankMap(columns.T, *factors)]
            # A bag is one thread's work. A narrow type must stay in one, so that its sum is rounded once.
            bags = max(1, min(torch.get_num_threads(), columns.nbytes // _BYTES_A_THREAD))
            if columns.is_cpu and (bags == 1 or columns.dtype == torch.float32):
                indices = torch.arange(len(columns))
                self.columns = columns, indices, indices[:: -(-len(columns) // bags)].contiguous()

    def __call__(self, rows: Tensor) -> Tensor:
        outputs = []
        for weight, down, up in self.maps:
            if self.columns is not None and rows.shape[0] == 1:
                # A weighted bag of all columns: this kernel reads at the speed of memory, and the BLAS's does not.
                output = torch.embedding_bag(*self.columns, False, 0, False, rows[0])[0]
                output = output if output.shape[0] == 1 else output.sum(0, keepdim=True)
            else:
                output = F.linear(rows, weight)
            outputs.append(output if down is None or up is None else output.add_(F.linear(F.linear(rows, down), up)))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


class Norm:
    """RMSNorm, with the root of the width moved into the weight, and epsilon into a hypotenuse."""

    def __init__(self, *modules: tuple[Any, int]) -> None:
        """Each module with the number of heads that it serves, or with 0 alone for whole rows."""
        (first, heads), *_ = modules
        width = len(_weight(first))
        weight = torch.cat([_weight(each).expand(count, 1, -1) for each, count in modules]) if heads else first.weight
        self.weight = weight.float() * math.sqrt(width)
        self.floor = self.weight.new_full((1,), math.sqrt(first.variance_epsilon * width))
        self.is_narrow = weight.dtype != torch.float32

    def __call__(self, rows: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(rows, 2, -1, True, dtype=torch.float32).hypot_(self.floor)
        normed = (rows * self.weight).div_(length)
        return normed.to(rows.dtype) if self.is_narrow else normed


def _swiglu(both: Tensor) -> Tensor:
    gates, ups = both.chunk(2, -1)
    return F.silu(gates).mul_(ups)


class Dense:
    def __init__(self, mlp: Any, join: bool) -> None:
        if not isinstance(getattr(mlp, "act_fn", None), nn.SiLU | SiLUActivation):
            raise NotPlain
        self.gate_up, self.down = Linear(mlp.gate_proj, mlp.up_proj, join=join), Linear(mlp.down_proj, join=join)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.down(_swiglu(self.gate_up(rows)))


class Sparse:
    def __init__(self, block: Any, join: bool) -> None:
        with factored_adapters(block.experts) as experts:
            factors = experts.__dict__.get("_lora_factors", {})
            maps = [
                LowRankMap(_weight(experts, name), *factors.get(name, ())) for name in ("gate_up_proj", "down_proj")
            ]
        if not isinstance(experts.act_fn, nn.SiLU | SiLUActivation):
            raise NotPlain
        self.gate_up, self.down = (each.to(each.weight.dtype) for each in maps)
        self.router, self.top_k, self.renormalises = _weight(block.gate), block.gate.top_k, block.gate.norm_topk_prob
        self.shared = None
        if hasattr(block, "shared_expert"):
            self.shared = Dense(block.shared_expert, join), Linear(block.shared_expert_gate, join=False)

    def __call__(self, rows: Tensor) -> Tensor:
        weights, choices = F.linear(rows, self.router).softmax(-1, dtype=torch.float32).topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True) if self.renormalises else weights
        choices, inputs = choices.flatten(), rows.repeat_interleave(self.top_k, 0)[:, None]
        outputs = _chosen(self.down, choices, _swiglu(_chosen(self.gate_up, choices, inputs)))
        mixed = (weights.to(rows.dtype)[:, None] @ outputs.view(*weights.shape, -1))[:, 0]
        return mixed if self.shared is None else mixed.addcmul_(self.shared[0](rows), self.shared[1](rows).sigmoid_())


def _chosen(stack: LowRankMap, choices: Tensor, rows: Tensor) -> Tensor:
    """Each of (pairs, 1, width) rows through its own expert."""
    if rows.is_cpu and not torch.compiler.is_compiling():
        output = torch.stack([F.linear(row, stack.weight[n]) for row, n in zip(rows, choices.tolist(), strict=True)])
    else:
        output = rows @ stack.weight[choices].mT  # no wait for the device, and no shape that depends on the choice
    if stack.down is None or stack.up is None:
        return output
    return output.add_(rows @ stack.down[choices].mT @ stack.up[choices].mT)


@dataclass
class Place:
    """Where a step's new rows stand."""

    slots: Tensor  # (new,) in the cache
    mask: Tensor  # (batch, 1, new, capacity), added to the scores
    cos: Tensor  # (batch, 1, new, size)
    sin: Tensor  # the same, with the first half negated


class Layer:
    def __init__(self, layer: Any, join: bool) -> None:
        block = layer.self_attn
        if block.sliding_window:
            raise NotPlain
        self.size, self.scale = block.head_dim, block.scaling
        self.heads = block.config.num_attention_heads, block.config.num_key_value_heads
        self.first_norm, self.second_norm = Norm((layer.input_layernorm, 0)), Norm((layer.post_attention_layernorm, 0))
        self.qkv, self.out = (
            Linear(block.q_proj, block.k_proj, block.v_proj, join=join),
            Linear(block.o_proj, join=join),
        )
        self.head_norm = Norm((block.q_norm, self.heads[0]), (block.k_norm, self.heads[1]))
        self.mlp = Sparse(layer.mlp, join) if hasattr(layer.mlp, "experts") else Dense(layer.mlp, join)

    def __call__(self, rows: Tensor, keys: Tensor, values: Tensor, place: Place) -> Tensor:
        """`rows` is (batch * new, width), and `keys` and `values` are (batch, heads, capacity, size)."""
        batch, (query_heads, key_heads) = keys.shape[0], self.heads
        is_single = rows.shape[0] == batch  # then heads and rows need no transposing
        heads = self.qkv(self.first_norm(rows))
        if is_single:
            heads = heads.view(batch, -1, 1, self.size)
        else:
            heads = heads.view(batch, -1, query_heads + 2 * key_heads, self.size).transpose(1, 2)
        turned, v = heads.split_with_sizes((query_heads + key_heads, key_heads), 1)
        turned = self.head_norm(turned)
        turned = turned.roll(self.size // 2, -1).mul_(place.sin).addcmul_(turned, place.cos)
        q, k = turned.split_with_sizes(self.heads, 1)
        keys.index_copy_(2, place.slots, k)
        values.index_copy_(2, place.slots, v)
        # As rows of one head, the queries that share keys read them once.
        q = q.reshape(batch, key_heads, -1, self.size) if is_single else q
        attended = F.scaled_dot_product_attention(
            q, keys, values, place.mask, scale=self.scale, enable_gqa=not is_single
        )
        attended = (attended if is_single else attended.transpose(1, 2)).reshape(rows.shape[0], -1)
        rows = self.out(attended).add_(rows)
        return self.mlp(self.second_norm(rows)).add_(rows)


class Stack:
    """A decoder's layers and last norm. It holds their weights as they are now, so it serves one reply."""

    def __init__(self, model: Any, join: bool) -> None:
        kinds = {(each.device, each.dtype) for name, each in model.layers.named_parameters() if "lora_" not in name}
        is_hooked = any(map(is_watched, (model, model.norm, *model.layers.modules())))
        if len(kinds) > 1 or is_hooked or torch.is_autocast_enabled(model.device.type):
            raise NotPlain
        self.layers, self.norm = [Layer(layer, join) for layer in model.layers], Norm((model.norm, 0))


def step(stack: Stack, rows: Tensor, cache: list[tuple[Tensor, Tensor]], place: Place) -> Tensor:
    for layer, (keys, values) in zip(stack.layers, cache, strict=True):
        rows = layer(rows, keys, values, place)
    return stack.norm(rows)

"""PEFT's adapter folders. vLLM reads the same files, under published names."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import get_pattern_key
from transformers.utils import logging

from omniweave.conversion.adapter import Adapter, Update, alpha_of, joined, joined_rank, promoted
from omniweave.conversion.files import ADAPTER_CONFIG, Files, json_at, progress, write_files
from omniweave.conversion.lazy import Lazy
from omniweave.conversion.pieces import some_of
from omniweave.conversion.safetensors_files import read_safetensors, total_bytes, write_safetensors
from omniweave.conversion.table import Table
from omniweave.errors import SetupError

logger = logging.get_logger("transformers.omniweave")

_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?")
_OTHER_MATHEMATICS = ("alora_invocation_tokens", "fan_in_fan_out", "layer_replication", "lora_bias", "use_bdlora")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_KEPT_SETTINGS = ("base_model_name_or_path", "revision", "task_type", "lora_dropout")


def read(folder: Path, table: Table, files: Files) -> Adapter:
    settings = _settings(folder)

    def views(key: str, like: torch.Tensor) -> dict[str, torch.Tensor]:
        key = key.removeprefix(_PREFIX)
        return {key: like} if _KEY.fullmatch(key) else table.published_views(key.replace(".base_layer", ""), like)

    modules: dict[str, dict[str, Lazy]] = defaultdict(dict)
    replaced = {}
    for key, tensor in read_safetensors([folder / SAFETENSORS_WEIGHTS_NAME], views).items():
        if match := _KEY.fullmatch(key):
            modules[match[1]][match[2]] = tensor
        else:
            replaced[key] = tensor
    stacked = ((name.rpartition(".")[2], like.shape) for name, like in table.state.items() if _is_stack(table, name))
    stacks = list(dict.fromkeys(stacked))
    updates = dict(each for module in modules.items() for each in _updates(*module, table, stacks, settings))
    return Adapter(table, files, updates, replaced, {key: settings[key] for key in _KEPT_SETTINGS if key in settings})


def _settings(folder: Path) -> dict[str, Any]:
    settings = json_at(folder / ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= settings.keys():
        raise SetupError(f"{folder / ADAPTER_CONFIG} is not of a LoRA adapter with r and lora_alpha")
    for option in _OTHER_MATHEMATICS:
        if settings.get(option):
            raise SetupError(f"an adapter with {option} cannot be converted or merged")
    if (init := settings.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise SetupError(
            f"an adapter initialised by {init} needs changed base weights: "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )
    return settings


def _is_stack(table: Table, name: str) -> bool:
    return table.state[name].ndim == 3 and len(table.views[name]) > 1


def _updates(
    module: str, factors: dict[str, Lazy], table: Table, stacks: list[tuple[str, torch.Size]], settings: dict[str, Any]
) -> Iterator[tuple[str, Update]]:
    """The updates that one PEFT layer holds: of one matrix, or of every expert's."""
    is_embedding = "lora_embedding_A" in factors
    names = ("lora_embedding_B", "lora_embedding_A") if is_embedding else ("lora_A", "lora_B")
    wanted = {*names, *(["lora_magnitude_vector"] if settings.get("use_dora") else [])}
    if factors.keys() != wanted or (is_embedding and len(wanted) > 2):
        raise SetupError(f"the adapter has {sorted(factors)} for {module}; only {sorted(wanted)} can be converted")
    a, b = (factors[name].map(torch.t, factors[name].shape[::-1]) if is_embedding else factors[name] for name in names)

    def scale(target: str, rank: int) -> float:
        ranks, alphas = settings.get("rank_pattern") or {}, settings.get("alpha_pattern") or {}
        if (stated := ranks.get(get_pattern_key(ranks, target), settings["r"])) != rank:
            raise SetupError(f"the adapter's weights for {target} have rank {rank}, but its config says {stated}")
        alpha = alphas.get(get_pattern_key(alphas, target), settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    # PEFT's keys do not say which of a module's stacks they adapt, but the shapes do.
    owner = module.replace(".base_layer", "")
    if len({shape for _, shape in stacks}) < len(stacks):
        # Square experts: PEFT wraps those that are targets in their order, so that the last is outermost.
        targets = tuple(settings.get("target_parameters") or ())
        stacks = [each for each in stacks if f"{owner}.{each[0]}".endswith(targets)][::-1][
            module.count(".base_layer") :
        ]
    for parameter, (experts, rows, columns) in stacks:
        if (b.shape[:1], a.shape[1:]) != ((rows,), (columns,)) or a.shape[0] % experts or b.shape[1:] != a.shape[:1]:
            continue
        views = table.published_views(f"{owner}.{parameter}", torch.empty(experts, rows, columns, device="meta"))
        if len(views) > 1 and views.keys() <= table.shapes.keys():
            rank = a.shape[0] // experts
            factor = scale(f"{owner}.{parameter}", rank)
            a_of = [a.narrow(0, expert * rank, rank) for expert in range(experts)]
            for name, view in views.items():
                expert, row = _place(view, rows)
                b_of = b.map(lambda x, e=expert, n=experts: x[:, e::n], (rows, rank))  # type: ignore[misc]
                yield name, Update(a_of[expert], b_of.narrow(0, row, len(view)), factor)
            return
    (name,) = table.published_views(f"{module}.weight", torch.empty(0, 0, device="meta"))
    if name not in table.shapes:
        raise SetupError(f"the adapter's weights for {module}, {b.shape} and {a.shape}, fit nothing in the model")
    yield name, Update(a, b, scale(module, a.shape[0]), factors.get("lora_magnitude_vector"))


def _place(view: torch.Tensor, rows: int) -> tuple[int, int]:
    """The expert and the first row of a view of a stack."""
    return divmod(int(view.storage_offset()) // view.shape[1], rows)


def _layer(adapter: Adapter, name: str) -> tuple[Lazy, Lazy, int, float]:
    """A, B, the rank and the scale for a tensor in memory. In A the expert varies slowest, in B fastest."""
    like, views = adapter.table.state[name], adapter.table.views[name]
    experts, rows, columns = (1, *like.shape)[-3:]
    parts: dict[int, list[tuple[int, Update]]] = defaultdict(list)
    for published, view in views.items():
        if published in adapter.updates:
            expert, row = _place(view, rows)
            parts[expert].append((row, adapter.updates[published]))
    # With no update at all, a layer of zeros.
    model = next((each[0][1] for each in parts.values()), next(iter(adapter.updates.values())))
    rank = max(map(joined_rank, parts.values()), default=model.rank)
    whole = {expert: joined(each, (rows, columns), rank, model.scale) for expert, each in parts.items()}
    whole = whole or {0: joined([], (rows, columns), rank, model.scale)}
    a = promoted((experts * rank, columns), [((expert * rank, 0), each.a) for expert, each in whole.items()])
    b = promoted((experts, rows, rank), [((expert, 0, 0), each.b.lifted(1)) for expert, each in whole.items()])
    return a, b.map(lambda x: x.permute(1, 2, 0).flatten(1), (rows, rank * experts)), rank, model.scale


def _targets(adapter: Adapter, for_vllm: bool) -> Iterator[tuple[str, str, str]]:
    """Each adapted tensor's name in memory, the name of its PEFT layer, and its name as a target."""
    table = adapter.table
    stacks: dict[str, list[str]] = defaultdict(list)

    def is_adapted(name: str) -> bool:
        return not adapter.updates.keys().isdisjoint(table.views[name])

    for name, views in table.views.items():
        if _is_stack(table, name):
            stacks[name.rpartition(".")[0]].append(name)
        elif is_adapted(name):
            module = (next(iter(views)) if for_vllm else name).removesuffix(".weight")
            yield name, module, module
    for module, names in stacks.items():
        adapted = list(filter(is_adapted, names))
        if for_vllm and adapted:
            # vLLM needs both of the experts' layers, or neither.
            adapted, module = names, next(iter(table.views[names[0]])).rpartition(".0.")[0]
        for depth, name in enumerate(reversed(adapted)):
            yield name, module + ".base_layer" * depth, f"{module}.{name.rpartition('.')[2]}"


def _layers(adapter: Adapter, for_vllm: bool) -> Iterator[tuple[str, str, bool, tuple[Lazy, Lazy, int, float]]]:
    """Each PEFT layer's name, its name as a target, whether it is a stack, and what `_layer` gives."""
    table = adapter.table
    for name, module, target in _targets(adapter, for_vllm):
        layer, is_stack = _layer(adapter, name), _is_stack(table, name)
        if not (is_stack and for_vllm) or table.vllm_stacks_lora:
            yield module, target, is_stack, layer
            continue
        rank, scale = layer[2:]
        for published, view in table.views[name].items():
            parts = [(0, adapter.updates[published])] if published in adapter.updates else []
            own, module = joined(parts, view.shape, rank, scale), published.removesuffix(".weight")
            yield module, module, False, (own.a, own.b, rank, scale)


def _check_for_vllm(adapter: Adapter) -> None:
    table = adapter.table
    if not table.vllm_has_lora:
        raise SetupError(f"vLLM serves no adapters for {table.model_type}: merge it, with --merge")
    rows = {name: table.entries[name].row for name in adapter.updates}
    towers = [
        name for name, row in rows.items() if not (row.native and str(row.megatron).startswith(table.megatron_decoder))
    ]
    if unserved := [name for name, row in rows.items() if row.vllm is None] + (
        [] if table.vllm_adapts_towers else towers
    ):
        raise SetupError(f"vLLM cannot adapt {some_of(unserved)}: merge the adapter, with --merge")
    if towers:
        logger.warning("The adapter changes a media tower: vLLM ignores that without --enable-tower-connector-lora")


def write(folder: Path, adapter: Adapter, for_vllm: bool) -> None:
    adapter.require_plain("vLLM" if for_vllm else "converted PEFT")
    if for_vllm:
        _check_for_vllm(adapter)
    tensors: dict[str, Lazy] = {}
    sizes, parameters = {}, []
    for module, target, is_stack, (a, b, rank, scale) in _layers(adapter, for_vllm):
        tensors |= {f"{_PREFIX}{module}.lora_A.weight": a, f"{_PREFIX}{module}.lora_B.weight": b}
        sizes[target] = rank, alpha_of(scale, rank)
        parameters += [target] if is_stack else []
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        rank_pattern={target: own for target, (own, _) in sizes.items() if own != rank},
        alpha_pattern={target: own for target, (_, own) in sizes.items() if own != alpha},
        target_modules=[target for target in sizes if target not in parameters],
        target_parameters=parameters or None,
        inference_mode=True,
        **adapter.settings,
    )
    if for_vllm and parameters:
        config.target_modules = [*config.target_modules, "experts"]
    with progress(folder, total_bytes(tensors)) as bar:
        write_safetensors(folder / SAFETENSORS_WEIGHTS_NAME, tensors, bar)
    write_files(folder, adapter.files)
    config.save_pretrained(str(folder))

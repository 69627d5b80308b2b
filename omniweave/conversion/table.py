"""What a model tells the converter: where each of its published tensors lies in the other layouts."""

import copy
import functools
import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import PreTrainedConfig

from omniweave.auto import MODELS, AutoOmniModel
from omniweave.conversion import tables
from omniweave.conversion.files import Files
from omniweave.conversion.lazy import Lazy, Shape
from omniweave.errors import SetupError


@dataclass(frozen=True)
class Row:
    """Published tensors and the one tensor that their rows make elsewhere. The first row that matches a name has it.

    In a name, `{rest}` stands for any text and another `{field}` for one part. A number that the Megatron or vLLM
    name leaves out becomes a leading axis; Megatron stacks `{layer}` and `{expert}` too, unless told otherwise.

    Args:
        published: one name, or those that are fused, in order.
        megatron: one name, or one each if it keeps them apart. With None they travel beside the checkpoint.
        vllm: its name in a rank's state, or None likewise.
        groups: Megatron interleaves the fused tensors in this many groups.
        alias: another name that Megatron may have saved it under.
        writes_alias: Megatron's layer specs disagree, so that both names must be written.
        stacked: Megatron keeps the layers of this tensor in one stack. It stacks experts regardless.
        native: one of Megatron's own modules, not a replicated Hugging Face one.
        lora: the target of each fused tensor in Megatron-Bridge's `CanonicalLoRA`.
        vocabulary: both layouts may pad its rows.
        split: the axis that vLLM divides among ranks. A bias of a layer split by columns is replicated.
        blocks: the published tensor holds this many, each divided by itself.
        sections: likewise, but unequal: rows by name. Megatron has a key for each.
        heads: those of each fused tensor or section. vLLM divides none, and repeats them if fewer than the ranks.
        divides: vLLM splits the tensor only if the number of ranks divides this.
        may_replicate: vLLM keeps it whole on every rank when told to run the towers data-parallel.
        in_vllm: what vLLM computes from it while loading, and the inverse.
    """

    published: str | tuple[str, ...]
    megatron: str | tuple[str, ...] | None
    vllm: str | None
    groups: int = 1
    alias: str | None = None
    writes_alias: bool = False
    stacked: bool = True
    native: bool = False
    lora: tuple[str, ...] = ()
    vocabulary: bool = False
    split: int | None = None
    blocks: int = 1
    sections: tuple[tuple[str, int], ...] = ()
    heads: tuple[int, ...] = ()
    divides: int | None = None
    may_replicate: bool = False
    in_vllm: tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]] | None = None

    @property
    def templates(self) -> tuple[str, ...]:
        return (self.published,) if isinstance(self.published, str) else self.published


@dataclass(frozen=True)
class Entry:
    """A row with its fields filled in."""

    row: Row
    fields: dict[str, str]
    names: tuple[str, ...]

    def place(self, template: str) -> tuple[str, Shape]:
        """The key in another layout, and the index on its leading axes."""
        index = tuple(int(value) for field, value in self.fields.items() if f"{{{field}}}" not in template)
        return template.format(**self.fields), index


class Table:
    """A model's config, with every tensor that it implies. A model subclasses this in `tables/`."""

    model_type: ClassVar[str]
    other_types: ClassVar[tuple[str, ...]] = ()  # of the whole model
    part_types: ClassVar[tuple[str, ...]] = ()  # model types of a main part that other tools save alone
    separable: ClassVar[tuple[str, ...]]  # prefixes of the parts that a source may lack whole, for a base to supply
    megatron_decoder: ClassVar[str]  # the prefix of the GPTModel
    megatron_wrapper: ClassVar[str] = ""  # a prefix of every key in older checkpoints
    carried: ClassVar[tuple[str, ...]] = ()  # prefixes of published tensors that the model does not use
    vllm_has_lora: ClassVar[bool]
    vllm_adapts_towers: ClassVar[bool] = True
    vllm_stacks_lora: ClassVar[bool] = True  # one pair of factors for all of a layer's experts, as PEFT saves them

    def __init__(self, settings: dict[str, Any]) -> None:
        self.model_class = MODELS[self.model_type]
        try:
            self.config = self.model_class.config_class.from_dict(
                PreTrainedConfig._decode_special_floats(copy.deepcopy(settings))
            )
        except (StrictDataclassError, TypeError, ValueError) as error:
            raise SetupError(f"the config is not that of a {self.model_type} model: {error}") from error

    def rows(self) -> list[Row]:
        raise NotImplementedError

    def vllm_constants(self) -> dict[str, Tensor]:
        """What a vLLM rank's state holds besides weights."""
        raise NotImplementedError

    def adapted_files(self, files: Files, adapter_settings: dict[str, Any]) -> Files:
        """The model's files once an adapter with this config is merged."""
        return files

    def vllm_files(self, files: Files) -> Files:
        """The config and processor files as vLLM needs them."""
        return files

    @property
    def defaults(self) -> dict[str, Tensor]:
        """Published tensors that a checkpoint may leave out, and their values then."""
        return {}

    def for_megatron(self, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
        """The same model, in which nothing that Megatron lacks has an effect."""
        return tensors

    @classmethod
    def full_name(cls, name: str) -> str:
        """A tensor's name in the whole model, given its name in a part that was saved alone."""
        return name

    @classmethod
    def full_settings(cls, own: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
        """The config of a source whose missing parts come from a base."""
        return own

    def published_views(self, name: str, like: Tensor) -> dict[str, Tensor]:
        return self.model_class.published_views(self.full_name(name), like)

    @functools.cached_property
    def state(self) -> dict[str, Tensor]:
        """Meta tensors, by their names in memory."""
        with torch.device("meta"):
            return AutoOmniModel.from_config(copy.deepcopy(self.config)).state_dict(keep_vars=True)

    @functools.cached_property
    def views(self) -> dict[str, dict[str, Tensor]]:
        """For each tensor in memory, its views by published name."""
        return {name: self.published_views(name, like.detach()) for name, like in self.state.items()}

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(view.shape) for views in self.views.values() for name, view in views.items()}

    @functools.cached_property
    def tied(self) -> dict[str, str]:
        """Published names that a checkpoint may leave out, and the tensors that they repeat."""
        owners: dict[int, str] = {}
        pairs = [(name, owners.setdefault(id(like), name)) for name, like in self.state.items()]
        return {next(iter(self.views[name])): next(iter(self.views[owner])) for name, owner in pairs if name != owner}

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        """By published name. Fused tensors share one."""
        patterns = [(_pattern(template), row) for row in self.rows() for template in row.templates]
        entries: dict[str, Entry] = {}
        for name in self.shapes:
            if name in entries:
                continue
            found = next(((match, row) for pattern, row in patterns if (match := pattern.fullmatch(name))), None)
            if found is None:
                raise SetupError(f"{name} has no place in the Megatron and vLLM layouts of {self.model_type}")
            fields, row = found[0].groupdict(), found[1]
            names = tuple(template.format(**fields) for template in row.templates)
            entries |= dict.fromkeys(names, Entry(row, fields, names))
        return entries

    def distinct_entries(self) -> list[Entry]:
        return [entry for name, entry in self.entries.items() if name == entry.names[0]]


def _pattern(template: str) -> re.Pattern[str]:
    text = template.replace(".", r"\.").replace("{rest}", "(?P<rest>.+)")
    return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^.]+)", text))


def table_class(model_type: str | None) -> type[Table]:
    for module in pkgutil.iter_modules(tables.__path__):
        importlib.import_module(f"{tables.__name__}.{module.name}")
    known = {
        name: table
        for table in Table.__subclasses__()
        for name in (table.model_type, *table.other_types, *table.part_types)
    }
    if model_type not in known:
        raise SetupError(f"omniweave converts no model of type {model_type!r}; it converts {', '.join(known)}")
    return known[model_type]

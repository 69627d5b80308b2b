"""The one form that every reader gives and every writer takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, logging

from omniweave.conversion.files import Files, overlaid, read_json, to_json
from omniweave.conversion.lazy import Lazy, held
from omniweave.conversion.pieces import check_shapes, some_of
from omniweave.conversion.table import Row, Table, table_class
from omniweave.errors import SetupError

logger = logging.get_logger("transformers.omniweave")


@dataclass(frozen=True)
class Checkpoint:
    table: Table
    files: Files
    tensors: dict[str, Lazy]  # by published name

    def left_over(self, has_place: Callable[[Row], object]) -> dict[str, Lazy]:
        """The tensors that must travel beside a layout."""
        entries = self.table.entries
        return {
            name: each for name, each in self.tensors.items() if name not in entries or not has_place(entries[name].row)
        }


def describe(own: Files, base: Files | None = None) -> tuple[Table, Files]:
    """The table and the files of a source that has `own` files, where a base's fill the gaps."""
    files = overlaid(base or {}, own)
    if CONFIG_NAME not in files:
        raise SetupError(
            f"the source has no {CONFIG_NAME}: name the Hugging Face checkpoint that it came from as --base"
        )
    settings = _unquantised(files)
    table = table_class(settings.get("model_type"))
    whole_types = table.model_type, *table.other_types
    if base is not None:
        base_settings = _unquantised(base)
        if base_settings.get("model_type") not in whole_types:
            raise SetupError(f"the base is a {base_settings.get('model_type')}, not a {table.model_type}")
        if (full := table.full_settings(settings, base_settings)) != settings:
            whole_model = {name: file for name, file in base.items() if name == GENERATION_CONFIG_NAME}
            settings, files = full, files | whole_model | {CONFIG_NAME: to_json(full)}
    if settings["model_type"] not in whole_types:
        raise SetupError(f"the source is only a {settings['model_type']}: name the full checkpoint as --base")
    return table(settings), files


def _unquantised(files: Files) -> dict[str, Any]:
    settings = read_json(files, CONFIG_NAME)
    if settings.get("quantization_config"):
        raise SetupError(f"{files[CONFIG_NAME]!s} is of a quantised model: convert the unquantised weights")
    return settings


def account(
    table: Table, files: Files, tensors: Mapping[str, Lazy], read_base: Callable[[], Checkpoint] | None
) -> Checkpoint:
    """Exactly the model's tensors, in its order. A base supplies parts that are absent whole, never single tensors."""
    found, defaults = dict(tensors), table.defaults
    carried = {name: found.pop(name) for name in tensors if name.startswith(table.carried)}
    absent = tuple(part for part in table.separable if not any(name.startswith(part) for name in found))
    if read_base and (wanted := [name for name in table.shapes if name.startswith(absent)]):
        base = read_base().tensors
        found |= {name: base[name] for name in wanted if name in base}
        parts = [f"{part}*" for part in absent if any(name.startswith(part) for name in wanted)]
        logger.warning(f"Taking {', '.join(parts)} from the base: the source has none")
    if read_base and (table.carried or defaults):
        base = read_base().tensors
        carried = carried or {name: each for name, each in base.items() if name.startswith(table.carried)}
        # The source was run without these, so only their names and dtypes are the base's.
        found = {name: held(each).to(base[name].dtype) for name, each in defaults.items() if name in base} | found
    check_shapes(found, table.shapes)
    optional = table.tied.keys() | defaults.keys()
    if missing := [name for name in table.shapes if name not in found and name not in optional]:
        is_part = read_base is None and all(name.startswith(absent) for name in missing)
        advice = "; a part that is absent whole can come from --base" if is_part else ""
        raise SetupError(f"the source lacks {some_of(missing)}{advice}")
    return Checkpoint(table, files, {name: found[name] for name in table.shapes if name in found} | carried)

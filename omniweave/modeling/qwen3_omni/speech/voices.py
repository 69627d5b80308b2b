"""Named voices. Each is a row of the talker's codec embedding, beyond the codes of sound."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from omniweave.errors import SetupError
from omniweave.modeling.weights import whole

DEFAULT_VOICE = "ethan"


def voice_ids(config: Any, speaker: str | Sequence[str] | None, rows: int | None = None) -> list[int]:
    """`config` is the talker's, and `speaker` one name or one for each row."""
    known = config.speaker_id or {}
    given = [speaker] * (1 if rows is None else rows) if isinstance(speaker, str | None) else speaker
    names = [name or DEFAULT_VOICE for name in given]
    if rows not in (None, len(names)):
        raise SetupError(f"there are {len(names)} speakers for {rows} row(s): give one name, or one for each row")
    for name in names:
        if str(name).lower() not in known:
            raise SetupError(f"there is no voice {name!r}; this model has {', '.join(sorted(known)) or 'none'}")
    return [known[name.lower()] for name in names]


@torch.no_grad()
def copy_voice(talker: Any, name: str, like: str | None) -> int:
    """Into the next free row, which is returned."""
    config = talker.config
    (source,) = voice_ids(config, like, 1)
    if not name or name in config.speaker_id:
        raise SetupError(f"a new voice needs a name other than {', '.join(sorted(config.speaker_id))}")
    marks = [value for key, value in vars(config).items() if key.startswith("codec_") and isinstance(value, int)]
    new = max([*config.speaker_id.values(), *marks]) + 1
    weight = talker.model.codec_embedding.weight
    if new >= len(weight):
        raise SetupError(f"the talker's {len(weight)} codec embeddings have no free row for another voice")
    table = whole(weight).clone()
    table[new] = table[source]
    weight.copy_(
        distribute_tensor(table, weight.device_mesh, weight.placements) if isinstance(weight, DTensor) else table
    )
    return new

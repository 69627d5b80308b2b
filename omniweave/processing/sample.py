"""A tokenized sample whose media is planned but not yet decoded."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from omniweave.processing.conversation import Speech

IGNORED = -100


@dataclass(frozen=True)
class MediaItem:
    """One input of a tower. Equal items give equal features, so a pack encodes them once."""

    tower: str
    shape: tuple[int, ...]  # what the tower needs to know beside the values: a patch grid, a count of mel frames
    tokens: int

    def load(self) -> torch.Tensor:
        """The tower's input: as many rows as the product of `shape`, which concatenate with other items'."""
        raise NotImplementedError

    @property
    def rescaling(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A factor and an offset per column, when `load` returns bytes that are to be normalised on the device."""
        return None

    def on_host(self) -> Self:
        """The item, fit to be sent to another process."""
        return self

    def recipe(self) -> tuple[object, ...] | None:
        """Everything that decides the values: content and preprocessing. None keeps the item out of caches."""
        return None

    @property
    def cut_seconds(self) -> float:
        """How much of its end a limit that the user set leaves out."""
        return 0.0

    @property
    def cost(self) -> float:
        """Tower work, in units of one token of a small image."""
        return self.tokens

    @property
    def blocks(self) -> int:
        """The number of consecutive pieces that the tower encodes independently."""
        return 1

    def part(self, start: int, stop: int) -> Self:
        """The item made of these blocks."""
        return self


def vision_cost(grid: tuple[int, ...], tokens: int) -> float:
    """Attention within a frame equals the linear layers at about 7,000 patches in the published towers."""
    return tokens * (1 + grid[1] * grid[2] / 7000)


@dataclass(frozen=True, eq=False)
class DecodedItem(MediaItem):
    """Media that a processor has already turned into tower input. Its first axis is time when it has blocks."""

    values: torch.Tensor
    __eq__, __hash__ = object.__eq__, object.__hash__

    def load(self) -> torch.Tensor:
        return self.values

    def on_host(self) -> Self:
        # A copy, since pickling a view would send its whole batch.
        return replace(self, values=self.values.to("cpu", copy=True))

    @property
    def blocks(self) -> int:
        return self.shape[0] if len(self.shape) > 1 else 1

    def part(self, start: int, stop: int) -> Self:
        if stop - start == self.blocks:
            return self
        rows = len(self.values) // self.blocks
        shape, tokens = (stop - start, *self.shape[1:]), self.tokens // self.blocks * (stop - start)
        return replace(self, shape=shape, tokens=tokens, values=self.values[start * rows : stop * rows])


@dataclass(frozen=True)
class Placement:
    item: MediaItem
    where: np.ndarray  # the sample's token index for each feature
    seconds_per_grid: float = 0.0  # for a video


@dataclass(frozen=True)
class Utterance:
    """An assistant turn that has speech."""

    speech: Speech
    frames: int
    end: int  # the sample's index of the turn's end token
    codes: np.ndarray | None = None  # (groups, frames), once it is encoded


@dataclass
class Sample:
    input_ids: np.ndarray
    labels: np.ndarray  # aligned with `input_ids`; IGNORED where there is no loss
    positions: np.ndarray  # (axes, length) float32
    media: list[Placement] = field(default_factory=list)
    utterances: list[Utterance] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def label_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

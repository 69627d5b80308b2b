"""A task encoder for Energon's own loader, which gives Megatron its batches. It needs `omniweave[energon]`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from megatron import energon
from torch import Tensor

from omniweave.errors import DataError, SetupError
from omniweave.processing.dialects import parse_row
from omniweave.processing.lengths import render_for_training
from omniweave.processing.nemotron_omni.megatron import for_megatron, media_fields
from omniweave.processing.nemotron_omni.processor import NemotronOmniProcessor
from omniweave.processing.packing import plan_packs
from omniweave.processing.rendering import OmniProcessor
from omniweave.processing.sample import IGNORED, Sample
from omniweave.processing.shards import FIELDS, chatml_row, row_of_members
from omniweave.processing.sources import SourceResolver

_CHATML_RATE = 16_000  # Megatron-Bridge's decoder resamples to this


@energon.edataclass
class ChatSample(energon.Sample):
    row: Any


@energon.edataclass
class EncodedSamples(energon.Sample):
    """One sample, or those of a pack. Their media is not yet decoded."""

    samples: list[Sample]


@energon.stateless
def _cook(crude: dict[str, Any]) -> ChatSample:
    members = {suffix: content for suffix, content in crude.items() if not suffix.startswith("__")}
    return ChatSample(**energon.basic_sample_keys(crude), row=row_of_members(members))


class OmniTaskEncoder(energon.TaskEncoder):
    """Takes Megatron-Bridge's `ChatMLSample`, or the crude samples of ChatML shards.

    Args:
        max_length: the most tokens in a sample, and in a pack.
        packed: lay a batch's samples end to end in one row. Give Energon `packing_buffer_size` and `batch_size=1` to
            have each row filled to `max_length`.
        pad_to_multiple_of: for each packed sample, or for the width of a padded batch. Context parallelism needs
            twice its size.
        skip_bad_rows: let Energon log a bad sample and go on, as it does for other encoders.
    """

    decoder = None  # media reaches the processor as it was stored, and no pickle is loaded on the way
    cookers = [energon.Cooker(_cook)]

    def __init__(
        self,
        processor: OmniProcessor,
        max_length: int = 8192,
        packed: bool = False,
        pad_to_multiple_of: int = 1,
        skip_bad_rows: bool = False,
    ) -> None:
        super().__init__()
        if min(max_length, pad_to_multiple_of) < 1:
            raise SetupError("max_length and pad_to_multiple_of must be positive")
        self.processor, self.max_length, self.packed, self.multiple = processor, max_length, packed, pad_to_multiple_of
        self.is_nemotron = isinstance(processor, NemotronOmniProcessor)
        if not skip_bad_rows:
            self.__default_failure_tolerance__ = 1

    @energon.stateless
    def encode_sample(self, sample: Any) -> EncodedSamples:
        is_cooked = isinstance(sample, ChatSample)
        row = (
            sample.row
            if is_cooked
            else chatml_row(**{name: _undecoded(getattr(sample, name, None)) for name in FIELDS})
        )
        conversation = parse_row(row, SourceResolver(os.getcwd()))
        rendered = render_for_training(self.processor.render, conversation)
        if rendered.utterances:
            raise DataError(f"{sample.__key__}: an answer has speech, and Megatron does not train the talker")
        rendered = for_megatron(rendered, self.processor) if self.is_nemotron else rendered
        if (length := self._padded(len(rendered))) > self.max_length:
            raise DataError(f"{sample.__key__}: it has {length} tokens, more than max_length={self.max_length}")
        return EncodedSamples.derive_from(sample, samples=[rendered])

    def select_samples_to_pack(self, samples: list[EncodedSamples]) -> list[list[EncodedSamples]]:
        if not self.packed:
            raise SetupError("packing_buffer_size needs OmniTaskEncoder(..., packed=True)")
        plan = plan_packs(np.array([self._padded(len(each.samples[0])) for each in samples]), self.max_length, 0)
        return [[samples[index] for index in plan[number]] for number in range(len(plan))]

    @energon.stateless
    def pack_selected_samples(self, samples: list[EncodedSamples]) -> EncodedSamples:
        return EncodedSamples.derive_from(samples[0], samples=[each.samples[0] for each in samples])

    @energon.stateless
    def batch(self, samples: list[EncodedSamples]) -> dict[str, Any]:
        """`labels` and `loss_mask` are shifted: each token's entry is about the next token of its sample."""
        rows = [sample for each in samples for sample in each.samples]
        lengths = np.array([len(row) for row in rows])
        widths = self._padded(lengths if self.packed else np.full_like(lengths, lengths.max()))

        def lay_out(values: Sequence[np.ndarray], padding: int) -> Tensor:
            padded = [
                torch.nn.functional.pad(torch.from_numpy(each), (0, width - each.shape[-1]), value=padding)
                for each, width in zip(values, widths.tolist(), strict=True)
            ]
            return torch.cat(padded, -1).unsqueeze(-2) if self.packed else torch.stack(padded, -2)

        tokenizer, media = self.processor.tokenizer, [placed for row in rows for placed in row.media]
        ids = lay_out([row.input_ids for row in rows], tokenizer.pad_token_id or 0)
        labels = lay_out([row.labels[1:] for row in rows], IGNORED)
        real = lay_out([np.ones(length, np.int64) for length in lengths], 0)
        positions = lay_out([row.positions for row in rows], 0)
        batch = {
            "input_ids": ids,
            "tokens": ids,
            "labels": labels,
            "loss_mask": (labels != IGNORED).float(),
            "position_ids": positions[0].long() if len(positions) == 1 else positions,
            "attention_mask": None if self.packed else real,
            "padding_mask": real == 0,
        }
        batch |= media_fields(media) if self.is_nemotron else self.processor.media_inputs(media)
        return batch | _boundaries(lengths, widths) if self.packed else batch

    def _padded(self, length: Any) -> Any:
        return length + -length % self.multiple


def _boundaries(lengths: np.ndarray, widths: np.ndarray) -> dict[str, Any]:
    """Megatron-Bridge reads them under two sets of names, depending on its version."""
    real, padded = (torch.tensor(np.r_[0, np.cumsum(each)], dtype=torch.int32) for each in (lengths, widths))
    entries, longest = torch.tensor(len(real)), torch.tensor(widths.max(), dtype=torch.int32)
    fields = {
        "cu_seqlens": padded,
        "cu_seqlens_unpadded": real,
        "max_seqlen": longest,
        "total_tokens": int(widths.sum()),
    }
    fields |= {"cu_seqlens_argmin": entries, "cu_seqlens_unpadded_argmin": entries}
    for side in ("q", "kv"):
        fields |= {f"cu_seqlens_{side}": real, f"cu_seqlens_{side}_padded": padded, f"max_seqlen_{side}": longest}
    return fields


def _undecoded(value: Any) -> Any:
    """Megatron-Bridge's dataset has made images floats from 0 to 1, and a clip its samples."""
    if isinstance(value, Tensor) and value.ndim == 1:
        return {"array": value.numpy(), "sampling_rate": _CHATML_RATE}
    if isinstance(value, Tensor) and value.ndim == 3:
        return (value * 255 if value.is_floating_point() else value).round().byte().permute(1, 2, 0).numpy()
    return [_undecoded(each) for each in value] if isinstance(value, list | Tensor) else value

"""The training forward pass, written once for every model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional as F
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from omniweave.errors import SetupError
from omniweave.modeling.attention_kernels import to_device
from omniweave.modeling.batch import FeatureStore, Layout, build_batch
from omniweave.modeling.context_parallel import context_group
from omniweave.modeling.lockstep import check_in
from omniweave.modeling.loss import summed_loss
from omniweave.modeling.step_loss import step_losses
from omniweave.modeling.towers import Tower, tower_features
from omniweave.modeling.voice import Voice, voice_for
from omniweave.processing.rendering import OmniProcessor
from omniweave.processing.sample import IGNORED, Sample

# Inputs that only the upstream forward pass can honour.
_ORDINARY_INPUTS = ("position_ids", "inputs_embeds", "cache", "past_key_values", "mm_encoder_outputs", "shift_labels")


@dataclass(frozen=True)
class LoraTargets:
    """Regular expressions over module names, by part of the model."""

    attention: str  # the layers that mix tokens
    mlp: str | None  # dense feed-forward layers
    experts: tuple[str, ...]  # the ends of the names of stacked expert parameters
    towers: str  # linear layers, those of the projectors included
    projectors: str  # whole modules
    talker: str | None = None  # in a model that speaks: its attention, and the layers into and out of it
    talker_mlp: str | None = None
    voices: str | None = None  # the module that holds a row for each voice


class PackedForward:
    """A model supplies the class attributes and the methods that raise `NotImplementedError`."""

    processor_class: ClassVar[type[OmniProcessor]]
    lora_targets: ClassVar[LoraTargets]
    accepts_loss_kwargs = True
    context_parallel_size = 1  # for padded batches; a packed batch says how it is split
    feature_store: FeatureStore | None = None
    tokens_seen = packs_seen = 0  # by this rank in training, for the callback's log
    config: Any
    training: bool
    get_input_embeddings: Callable[[], nn.Module]

    @property
    def decoder(self) -> Any:
        """Has `config` and `layers`.

        Given a layout, a layer returns its output and its router's logits, if it has a router.
        """
        raise NotImplementedError

    @property
    def final_norm(self) -> nn.Module:
        return self.decoder.norm

    def rotary_angles(self, hidden: Tensor, positions: np.ndarray) -> tuple[Tensor, ...] | None:
        """The cosine and sine for each row, or None in a model with no rotary embedding."""
        position_ids = to_device(positions, hidden.device)[:, None]
        return tuple(each[0] for each in self.decoder.rotary_emb(hidden, position_ids.squeeze(0)))

    def get_output_embeddings(self) -> nn.Module:
        raise NotImplementedError

    def towers(self) -> dict[str, Tower]:
        raise NotImplementedError

    def unused_modules(self) -> list[nn.Module]:
        """Those that the loss on text never reaches."""
        raise NotImplementedError

    def voice(self) -> Voice | None:
        """None in a model that cannot speak."""
        return None

    @classmethod
    def unpad(cls, config: Any, inputs: Mapping[str, Any]) -> list[Sample]:
        """The samples of a padded batch."""
        raise NotImplementedError

    def ordinary_forward(self, **inputs: Any) -> Any:
        """Upstream's forward pass on a padded batch, with its cache and its choice of attention."""
        raise NotImplementedError

    def dispatch(self, inputs: dict[str, Any]) -> Any:
        inputs = {name: value for name, value in inputs.items() if value is not None}
        as_tuple = not inputs.pop("return_dict", True)
        labels, mask = inputs.get("labels"), inputs.get("attention_mask")
        inspects = inputs.get("output_attentions") or inputs.get("output_hidden_states")
        needs_upstream = inspects or any(name in inputs for name in _ORDINARY_INPUTS) or getattr(mask, "ndim", 2) != 2
        if "layout" in inputs:
            if inputs.get("output_attentions"):
                raise SetupError("packed attention never forms its weights; use a padded batch for output_attentions")
            outputs = self._packed_forward(inputs)
        elif labels is not None and not needs_upstream:
            outputs = self._padded_forward(inputs)
        else:
            if labels is not None:
                self._check_ordinary_training(inputs)
                # With a cache, upstream ignores the sample boundaries in `position_ids`.
                inputs.setdefault("use_cache", "cache" in inputs or "past_key_values" in inputs)
            outputs = self.ordinary_forward(**inputs)
        return outputs.to_tuple() if as_tuple else outputs

    def _check_ordinary_training(self, inputs: Mapping[str, Any]) -> None:
        if self.training and (self.context_parallel_size > 1 or self._balances_routers(inputs)):
            raise SetupError(
                "context parallelism and the router's balance loss need a pack, or a padded batch with only "
                "input_ids, a 2-D attention_mask, labels and media"
            )

    def _balances_routers(self, inputs: Mapping[str, Any]) -> bool:
        configs = self.config, self.decoder.config
        return inputs.get("output_router_logits", any(getattr(each, "output_router_logits", False) for each in configs))

    def _padded_forward(self, inputs: dict[str, Any]) -> MoeCausalLMOutputWithPast:
        samples = [sample for sample in self.unpad(self.config, inputs) if len(sample)]
        cp_size = self.context_parallel_size if self.training else 1
        if cp_size > 1:
            # Accelerate gave each rank its own rows, so the group works on all of them together.
            gathered: list[Any] = [None] * cp_size
            for sample in samples:
                sample.media = [replace(placed, item=placed.item.on_host()) for placed in sample.media]
            dist.all_gather_object(gathered, samples, context_group(cp_size))
            samples = [sample for own in gathered for sample in own]
        batch = build_batch(samples, cp_size, dist.get_rank() % cp_size if cp_size > 1 else 0)
        device = inputs["input_ids"].device
        moved = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        outputs = self._packed_forward(inputs | moved, with_logits=not self.training)
        if outputs.logits is not None:
            real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool().to(outputs.logits.device)
            logits = outputs.logits.new_zeros(*real.shape, outputs.logits.shape[-1])
            outputs.logits = logits.index_put_((real,), outputs.logits[0])
        return outputs

    @torch.compiler.disable(recursive=True)  # `torch_compile=True` would recompile for every pack
    def _packed_forward(self, inputs: dict[str, Any], with_logits: bool = False) -> MoeCausalLMOutputWithPast:
        layout: Layout = inputs["layout"]
        check_in(layout)
        has_loss = "labels" in inputs
        if self.training and not has_loss and layout.shard is not None:
            raise SetupError("context parallelism needs the model's own loss: leave out compute_loss_func")
        if isinstance(self, FSDPModule):
            # Trainer defers the reduction while it accumulates, which would leave whole gradients on every rank.
            self.set_requires_gradient_sync(True)

        ids = inputs["input_ids"][0]
        if self.training:
            self.tokens_seen += len(ids)
            self.packs_seen += len(layout.step.packs)
        token_rows = torch.arange(len(ids), device=ids.device)
        if layout.token_rows is not None and layout.computed is not None:
            token_rows, ids = to_device(layout.token_rows, ids.device), ids[to_device(layout.computed, ids.device)]
        if has_loss:
            # The one wait for the device, made before any work is queued.
            labelled = (inputs["shift_labels"][0] != IGNORED).nonzero()[:, 0]

        voice, items = voice_for(self, layout) if has_loss else None, inputs.get("num_items_in_batch")
        if voice is not None and voice.learns_alone:
            return MoeCausalLMOutputWithPast(**self._speech_alone(voice, ids, inputs["media"], layout, items))

        keep_states, listens_at = inputs.get("output_hidden_states"), None if voice is None else voice.listens_at
        hidden, router_logits, states, heard = self._decode(ids, inputs["media"], layout, keep_states, listens_at)
        token_rows, head = token_rows.to(hidden.device), self.get_output_embeddings()
        with_logits = with_logits or not has_loss
        hidden = self.final_norm(hidden[token_rows if with_logits else token_rows[labelled.to(hidden.device)]])
        outputs: dict[str, Any] = {"logits": head(hidden)[None]} if with_logits else {}
        if states:
            outputs["hidden_states"] = tuple(each[token_rows.to(each.device)][None] for each in states)
        if has_loss:
            targets = inputs["shift_labels"][0, labelled]
            if with_logits:
                logits = outputs["logits"][0]
                total = F.cross_entropy(
                    logits[labelled.to(logits.device)].float(), targets.to(logits.device), reduction="sum"
                )
            else:
                total = summed_loss(head, hidden, targets)
            balanced = router_logits if self._balances_routers(inputs) else []
            speech = None if voice is None else voice.summed_loss(layout, heard)
            outputs |= step_losses(self, total.to(ids.device), balanced, layout, items, speech)
        return MoeCausalLMOutputWithPast(**outputs)

    def _speech_alone(
        self, voice: Voice, ids: Tensor, media: dict[str, Tensor], layout: Layout, items: Any
    ) -> dict[str, Tensor]:
        """A frozen decoder has no loss of its own, and runs only as far as the voice listens, and only for media."""
        heard = None
        if layout.towers or isinstance(self, FSDPModule):
            heard = self._decode(ids, media, layout, False, voice.listens_at, stops_there=True)[-1]
        return step_losses(
            self, ids.new_zeros((), dtype=torch.float32), [], layout, items, voice.summed_loss(layout, heard)
        )

    def _decode(
        self,
        ids: Tensor,
        media: dict[str, Tensor],
        layout: Layout,
        keep_states: bool | None,
        listens_at: int | None = None,
        stops_there: bool = False,
    ) -> tuple[Tensor, list[Tensor], list[Tensor], Tensor | None]:
        """The last layer's output, every router's logits, and if asked each layer's input and one's own output."""
        decoder, positions = self.decoder, layout.positions
        if self.training and decoder.config.attention_dropout:
            raise SetupError("packed attention has no dropout: set attention_dropout to 0 in the text config")
        if not len(ids):
            # A rank with no tokens still takes part in every exchange and gradient reduction.
            ids, positions = ids.new_zeros(1), np.zeros((len(positions), 1), np.float32)
        hidden = self.get_input_embeddings()(ids.clamp(min=0))
        levels: list[list[tuple[Tensor, Tensor]]] = [[] for _ in decoder.layers]
        for name, tower in self.towers().items():
            if (found := tower_features(name, tower, media, layout, hidden, self.feature_store)) is not None:
                rows, (embeddings, *deeper) = found[0], found[1].split(hidden.shape[1], 1)
                hidden = hidden.index_copy(0, rows, embeddings)
                for level, features in zip(levels, deeper, strict=False):
                    level.append((rows, features))

        angles = self.rotary_angles(hidden, positions)
        router_logits, states, heard = [], [], hidden if listens_at == 0 else None
        for depth, (layer, level) in enumerate(zip(decoder.layers, levels, strict=True), 1):
            if stops_there and heard is not None:
                break
            states += [hidden] if keep_states else []
            hidden, logits = layer(hidden, position_embeddings=angles, layout=layout, kept=[])
            router_logits += [] if logits is None else [logits]
            heard = hidden if depth == listens_at else heard  # as transformers records it: before DeepStack adds
            for rows, features in level:
                hidden = hidden.index_add(0, rows.to(hidden.device), features.to(hidden))
        heard = self.final_norm(hidden) if listens_at == len(levels) else heard
        return hidden, router_logits, [*states, hidden] if keep_states else [], heard

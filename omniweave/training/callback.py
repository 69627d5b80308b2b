"""`PackingCallback`: packed, context-parallel batches for the stock Trainer."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from huggingface_hub.constants import HF_HOME
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import logging

from omniweave.errors import DataError, SetupError
from omniweave.modeling.context_parallel import context_group
from omniweave.modeling.lockstep import host_group
from omniweave.modeling.pretrained import OmniModel
from omniweave.processing.lengths import measure
from omniweave.processing.loading import Rows, is_stream, listing, load_conversations, raise_for_bad_rows
from omniweave.processing.qwen3_omni.codec import Encoder, SpeechCodes
from omniweave.processing.rendering import OmniProcessor
from omniweave.processing.sample import IGNORED
from omniweave.processing.streams import ConversationStream
from omniweave.training import checkpoints, checks
from omniweave.training.packs import Collator, PackedDataset
from omniweave.training.schedule import Deal, EpochSampler, ScheduledDataset, SharedRows, world_size
from omniweave.training.streaming import PackStream, StreamSampler
from omniweave.training.throughput import Throughput
from omniweave.training.tower_cache import TowerCache, tower_fingerprint
from omniweave.training.voice_tuning import VoiceTuning

logger = logging.get_logger("transformers.omniweave")

_STREAM_STATE = "omniweave_stream"  # in trainer_state.json


class PackingCallback(TrainerCallback):
    """Give Trainer `train_dataset=packing.pack(rows)`, `data_collator=packing.collate` and `callbacks=[packing]`.

    Args:
        max_length: the most tokens in a pack, over all ranks of a context-parallel group.
        cp_size: the number of ranks that split each pack between them.
        seed: decides which rows share a pack. Their order in an epoch follows Trainer's seed.
        skip_bad_rows: leave out rows that are too long or cannot be read, and report them, rather than raise.
        share_prefixes: compute once what samples of a pack begin with alike.
        tower_cache: keep the features of frozen towers on disk. True, False or a folder; by default, on for runs of
            more than one epoch.
        tower_cache_gb: the most that the cache's folder may hold.
        speech_weight: of the mean loss on the assistant's speech, beside the mean on text. 1 unless given, and 0
            leaves the speech out. Giving more than 0 asks for the voice to be tuned.
        speech_encoder: for speech that is given as a clip: a Mimi checkpoint, or a function from samples to codes.
        speaker: the voice of speech that names none.
    """

    def __init__(
        self,
        processor: OmniProcessor,
        max_length: int = 8192,
        cp_size: int = 1,
        *,
        seed: int = 0,
        skip_bad_rows: bool = False,
        share_prefixes: bool = True,
        tower_cache: bool | str | os.PathLike[str] | None = None,
        tower_cache_gb: float = 50,
        speech_weight: float | None = None,
        speech_encoder: Encoder | str | os.PathLike[str] | None = None,
        speaker: str | None = None,
    ) -> None:
        if not isinstance(processor, OmniProcessor):
            raise SetupError(
                f"PackingCallback takes a processor from AutoOmniProcessor, not a {type(processor).__name__}"
            )
        if max_length < 1:
            raise SetupError(f"max_length must be positive, not {max_length}")
        if speech_weight is not None and not 0 <= speech_weight < float("inf"):
            raise SetupError(f"speech_weight must be 0 or more, not {speech_weight}")
        checks.check_ranks(cp_size)
        self.processor, self.max_length, self.cp_size, self.seed = processor, max_length, cp_size, seed
        self.tower_cache, self.tower_cache_gb = tower_cache, tower_cache_gb
        self._deal = Deal(cp_size, speech_weight=1.0 if speech_weight is None else speech_weight)
        self.collate = Collator(processor, self._deal, share_prefixes, skip_bad_rows)
        self.collate.speech_codes, self.collate.speaker = SpeechCodes(speech_encoder), speaker
        self._tuning = VoiceTuning(self._deal, speaker, is_asked_for=bool(speech_weight))
        self._cache: TowerCache | None = None
        self._sampler: EpochSampler | StreamSampler | None = None
        self._throughput: Throughput | None = None
        self._epoch = self._saved_step = 0

    def pack(self, dataset: Any, num_proc: int | None = None, buffer_packs: int = 64) -> PackedDataset | PackStream:
        """Measure a dataset of conversations and plan its packs. Media is decoded only when a pack is loaded.

        A dataset with no length is packed on the fly, `buffer_packs` packs at a time.
        """
        if is_stream(dataset):
            stream = dataset if isinstance(dataset, ConversationStream) else load_conversations(dataset)
            settings = self.seed, self.collate.share_prefixes, self.collate.skip_bad_rows, self._deal
            return PackStream(stream, self.processor, self.max_length, buffer_packs, *settings)
        rows = Rows(dataset)
        lengths = measure(rows, self.processor, num_proc)
        packs = PackedDataset(rows, lengths, self.max_length, self.seed, self.collate.share_prefixes, self._deal)
        if not self.collate.skip_bad_rows:
            raise_for_bad_rows(packs.problems, "set skip_bad_rows")
        elif packs.problems:
            logger.warning(f"Skipped {len(packs.problems)} of {len(rows)} rows:{listing(packs.problems)}")
        if not packs.count:
            raise DataError("no row of the dataset can be used")
        if packs.speech_labels(slice(None)):
            self._tuning.add_speakers(lengths.speakers)
        return packs

    def share(self, dataset: Any, collator: Callable[[list[Any]], Any], count_labels: bool = False) -> SharedRows:
        """Rows for your own padding collator, dealt as packs are. Pass `packing.collate` to Trainer with them.

        `count_labels` collates every row once now, which the balance loss and an exact evaluation loss need.
        """
        rows = SharedRows(dataset, collator, self._deal)
        if count_labels:
            labels = (collator([dataset[index]])["labels"] for index in range(len(dataset)))
            rows.label_counts = np.array([int((each[:, 1:] != IGNORED).sum()) for each in labels])
        return rows

    def attach(self, model: Any) -> None:
        """Ready a model for several ranks. Trainer does this through the callback; in your own loop, call it before
        `accelerator.prepare` and before making the optimizer."""
        core = _core(model)
        checks.check_engines(core)
        self._tuning.attach(core.voice())
        core.processor, core.context_parallel_size = self.processor, self.cp_size
        self.collate.model_type = next(each for each in type(core).__mro__ if "unpad" in vars(each)), core.config
        if world_size() > 1:
            if not dist.is_initialized():
                raise SetupError("torch.distributed is not running: create the Accelerator before calling attach")
            host_group()
            if self.cp_size > 1:
                context_group(self.cp_size)
            # DDP would wait for their gradients.
            for module in core.unused_modules():
                if not self._tuning.reaches(module):
                    module.requires_grad_(False)

    def loader(
        self,
        dataset: ScheduledDataset | PackStream,
        batch_size: int = 1,
        accumulation: int = 1,
        shuffle: bool = True,
        **kwargs: Any,
    ) -> DataLoader[Any]:
        """A loader for your own loop, to pass through `accelerator.prepare`.

        Each batch knows its step's number of labels, so the losses of `accumulation` consecutive batches add up to
        the step's mean loss. Do not divide them again.
        """
        self._deal.batch_size = batch_size
        if not isinstance(dataset, PackStream):
            self._tuning.check_for_speech(bool(self._tuning.speakers))
        sampler = self._sampler_for(dataset, self.seed if shuffle else None, accumulation, endless=False)
        return DataLoader(dataset, batch_size, sampler=sampler, collate_fn=self.collate, **kwargs)

    def _sampler_for(
        self, dataset: ScheduledDataset | PackStream, seed: int | None, accumulation: int, endless: bool
    ) -> EpochSampler | StreamSampler:
        if dataset.deal is not self._deal:
            raise SetupError("the dataset was packed by another PackingCallback")
        if isinstance(dataset, PackStream):
            return StreamSampler(dataset, seed, accumulation, endless, self._tuning.is_asked_for)
        checks.check_same_on_all_ranks(dataset.count, dataset.totals(slice(None)))
        return EpochSampler(dataset, seed, accumulation)

    def open_tower_cache(self, model: Any, precision: str = "no") -> None:
        """Use the cache for the towers that are frozen now. `precision` names the autocast type in use."""
        core = _core(model)
        settings = f"{type(core).__name__} {precision} {core.device.type}"
        frozen = {name: tower for name, tower in core.towers().items() if tower.is_constant}
        default = Path(os.environ.get("HF_HOME", HF_HOME), "omniweave", "features")
        folder = default if isinstance(self.tower_cache, bool | None) else Path(self.tower_cache)
        fingerprints = {name: tower_fingerprint(tower, settings) for name, tower in frozen.items()}
        self._cache = TowerCache(folder, int(self.tower_cache_gb * 1e9), fingerprints) if frozen else None
        self.collate.store = core.feature_store = self._cache

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        checks.check_arguments(args)
        self.attach(kwargs["model"])
        # The deal assumes one batch size, and the default of eight packs would be far too many.
        self._deal.batch_size = args.per_device_eval_batch_size = args.per_device_train_batch_size
        self._deal.evaluates_with_trainer = True
        if args.should_save:
            checkpoints.set_aside_unfinished(Path(args.output_dir))
        if args.world_size > 1:
            dist.barrier(host_group())

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model, loader = kwargs["model"], kwargs["train_dataloader"]
        core = _core(model)
        if core.context_parallel_size != self.cp_size or not self._deal.evaluates_with_trainer:
            raise SetupError("pass the PackingCallback to Trainer's constructor in `callbacks`, with a `model`")
        self._sampler = None
        if not isinstance(packs := loader.dataset, PackStream):
            self._tuning.check_for_speech(isinstance(packs, PackedDataset) and packs.speech_labels(slice(None)) > 0)
        if isinstance(loader.dataset, ScheduledDataset | PackStream):
            seed = args.seed if args.data_seed is None else args.data_seed
            seed = seed if args.train_sampling_strategy == "random" else None
            # Trainer counts a run with no length as one epoch, and resumes by skipping all of its batches so far.
            self._sampler = self._sampler_for(loader.dataset, seed, args.gradient_accumulation_steps, endless=True)
            loader.set_sampler(self._sampler)
            if isinstance(self._sampler, EpochSampler):
                self._epoch = state.global_step // -(-len(loader) // args.gradient_accumulation_steps)
            elif state.global_step and not args.ignore_data_skip:
                self._sampler.resume(
                    state.stateful_callbacks.get(_STREAM_STATE, []), state.global_step % state.max_steps
                )
            repeats = isinstance(self._sampler, EpochSampler) and state.num_train_epochs > 1
            if self.tower_cache or (self.tower_cache is None and repeats):
                self.open_tower_cache(model, args.mixed_precision)
        self._saved_step = state.global_step
        if state.global_step and core.is_distributed_loading_by_transformers:
            given = args.resume_from_checkpoint
            folder = Path(given) if isinstance(given, str) and os.path.isdir(given) else _checkpoint_folder(args, state)
            checkpoints.load_sharded_state(folder, model, kwargs["optimizer"], kwargs["lr_scheduler"])
        self._throughput = Throughput(core, self.max_length, self.cp_size)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._sampler is not None:
            self._sampler.set_epoch(self._epoch)
        self._epoch += 1

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        assert self._throughput is not None
        tokens = self._throughput.count_step(_core(kwargs["model"]))
        if args.include_num_input_tokens_seen == "no":
            state.num_input_tokens_seen += tokens
        if isinstance(self._sampler, StreamSampler):
            state.stateful_callbacks[_STREAM_STATE] = self._sampler.after_steps.popleft()
        if state.global_step >= state.max_steps and args.world_size > 1:
            # Trainer averages losses over the ranks only when it logs; the rest of `train_loss` would be one rank's.
            control.should_log = True
        if control.should_save:
            self._save_sharded_state(args, state, **kwargs)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._cache is not None:
            self._cache.flush()
        if control.should_save:
            self._save_sharded_state(args, state, **kwargs)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._save_sharded_state(args, state, **kwargs)
        self.on_evaluate(args, state, control)

    def _save_sharded_state(self, args: TrainingArguments, state: TrainerState, **kwargs: Any) -> None:
        """Before Trainer's own files where possible, since it deletes older checkpoints once those are written."""
        if _core(kwargs["model"]).is_distributed_loading_by_transformers and self._saved_step != state.global_step:
            self._saved_step = state.global_step
            parts = kwargs["model"], kwargs["optimizer"], kwargs["lr_scheduler"]
            checkpoints.save_sharded_state(_checkpoint_folder(args, state), *parts)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._throughput is not None:
            self._throughput.resume()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if self._throughput is not None and ("loss" in logs or "train_loss" in logs):
            report = self._throughput.report("train_loss" in logs) | {"tokens": state.num_input_tokens_seen}
            logs.update(report)
            state.log_history[-1].update(report)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The weights may change from here on.
        self._cache = self.collate.store = _core(kwargs["model"]).feature_store = None


def _core(model: torch.nn.Module) -> Any:
    """Our model, inside PEFT's or DDP's."""
    core = next((module for module in model.modules() if isinstance(module, OmniModel)), None)
    if core is None:
        raise SetupError(f"packed batches need a model from AutoOmniModel, not a {type(model).__name__}")
    return core


def _checkpoint_folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")

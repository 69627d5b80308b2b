"""Loading and saving: every weight accounted for on the way in, and a complete folder on the way out."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from huggingface_hub import HfApi, ModelCard, ModelCardData
from huggingface_hub.utils import validate_repo_id
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import _IncompatibleKeys
from transformers import GradientCheckpointingLayer, PreTrainedModel
from transformers.utils import PROCESSOR_NAME, logging

from omniweave.errors import SetupError
from omniweave.modeling.forward import PackedForward
from omniweave.modeling.weights import load_published_weights, save_sharded_weights
from omniweave.processing.rendering import HUB_OPTIONS, OmniProcessor, read_notices, write_notices

logger = logging.get_logger("transformers.omniweave")


class OmniModel(PackedForward, PreTrainedModel):
    published_architecture: ClassVar[str]
    other_model_types: ClassVar[tuple[str, ...]] = ()  # in published configs that were written for remote code
    pipeline_tag: ClassVar[str]
    model_tags = ["omniweave"]
    processor: OmniProcessor | None = None  # saved with the model; without one, the source checkpoint's is
    _hub_options: Mapping[str, Any] = {}
    _notices: dict[str, bytes] = {}

    @classmethod
    def published_views(cls, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """A tensor of the model, as views under the names that it has on disk, or under `weights.part_name`s."""
        return {name: tensor}

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """The stock check searches the source of the subclass's own file."""
        return bool(cls.lora_targets.experts)

    def generate_text(self, **kwargs: Any) -> Any:
        """`generate` with no other kind of output, whatever the model."""
        return self.generate(**kwargs)

    def sharding_plan(self) -> dict[str, str]:
        """FSDP units that the forward pass calls once each. None is left to the root, whose hooks PEFT skips."""
        towers = [module for tower in self.towers().values() for module in tower.modules]
        units = {*towers, *self.unused_modules(), *self.decoder.layers, self.get_input_embeddings(), self.final_norm}
        units |= {each for tower in towers for each in tower.modules() if isinstance(each, GradientCheckpointingLayer)}
        units.add(self.get_output_embeddings())
        return {
            re.sub(r"\.\d+", ".*", name): "free_full_weight" for name, each in self.named_modules() if each in units
        }

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        source, wants_info = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        balances = kwargs.pop("output_router_logits", None)
        model, info = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise SetupError(f"{source} lacks {len(missing)} of the model's weights: {', '.join(missing[:5])}")
        if balances is not None:
            model.decoder.config.output_router_logits = balances
        if source is not None:
            model._hub_options = {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}
            model._notices = read_notices(source, **kwargs)
        return (model, info) if wants_info else model

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(bfloat16)` must not round the rotary frequencies."""
        frequencies = [
            (module, name, buffer)
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name.endswith("inv_freq") and not buffer.is_meta
        ]
        super()._apply(fn, recurse)
        for module, name, buffer in frequencies:
            setattr(module, name, buffer.to(getattr(module, name).device))
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Takes the published names too. Trainer resumes through here, and would otherwise load nothing."""
        if assign:
            return super().load_state_dict(state_dict, strict, assign)
        missing, unexpected = load_published_weights(self.state_dict(), self.published_views, state_dict)
        if strict and (missing or unexpected):
            raise RuntimeError(f"missing weights: {missing[:5]}; unexpected weights: {unexpected[:5]}")
        return _IncompatibleKeys(missing, unexpected)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Weights, config, processor, model card and the base model's licence files."""
        folder, writes = Path(save_directory), self.should_save_on_this_rank(is_main_process)
        upload = {
            key: kwargs.pop(key) for key in ("repo_id", "commit_message", "create_pr", "private") if key in kwargs
        }
        folder.mkdir(parents=True, exist_ok=True)
        is_sharded = state_dict is None and any(isinstance(each, DTensor) for each in self.parameters())
        if is_sharded and not kwargs.get("distributed_checkpoint"):
            save_sharded_weights(self.state_dict(), self.published_views, folder, writes)
        else:
            super().save_pretrained(folder, is_main_process, state_dict, **kwargs)
        if not writes:
            return
        if not getattr(self, "_hf_peft_config_loaded", False):
            self.config.architectures, self.config.dtype = [self.published_architecture], self.dtype
            self.config.save_pretrained(folder)
            self.generation_config.save_pretrained(folder)
        write_notices(self._notices, folder)
        processor = self.processor or (None if (folder / PROCESSOR_NAME).exists() else self._source_processor())
        if processor is not None:
            processor.save_pretrained(folder)
        if not (folder / "README.md").exists():
            self._model_card().save(folder / "README.md")
        if push_to_hub:
            self._upload(folder, upload.pop("repo_id", folder.name), token=kwargs.get("token"), **upload)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        """The stock method would replace the model card with an empty one, and create the repository on every rank."""
        saving = {key: kwargs.pop(key) for key in ("max_shard_size",) if key in kwargs}
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, **saving)
            if not self.should_save_on_this_rank(True):
                return None
            self._model_card(kwargs.pop("tags", None) or []).save(Path(folder, "README.md"))
            return self._upload(Path(folder), repo_id, **kwargs)

    def _upload(self, folder: Path, repo_id: str, token: Any = None, private: bool | None = None, **commit: Any) -> Any:
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        revision = commit.get("revision")
        if revision is not None and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        # A card that is already on the Hub may be its owner's work.
        keep = ["README.md"] if api.file_exists(repo_id, "README.md", revision=revision) else []
        return api.upload_folder(repo_id=repo_id, folder_path=folder, ignore_patterns=keep, **commit)

    def _source_processor(self) -> OmniProcessor | None:
        if not self.name_or_path:
            return None
        try:
            return self.processor_class.from_pretrained(self.name_or_path, **self._hub_options)
        except (OSError, ValueError) as error:
            logger.warning(f"Saved without a processor, since none loads from {self.name_or_path}: {error}")
            return None

    def _model_card(self, tags: list[str] | None = None) -> ModelCard:
        base = None
        with contextlib.suppress(ValueError):
            validate_repo_id(self.name_or_path)
            base = None if os.path.exists(self.name_or_path) else self.name_or_path
        tags = [*self.model_tags, *(tags or [])]
        data = ModelCardData(library_name="transformers", pipeline_tag=self.pipeline_tag, tags=tags, base_model=base)
        licence = f"\n\nThe base model's licence applies: see {', '.join(self._notices)}." if self._notices else ""
        usage = "import omniweave as ow\n\nmodel = ow.AutoOmniModel.from_pretrained(path)\n"
        usage += "processor = ow.AutoOmniProcessor.from_pretrained(path)"
        text = f"# {self.published_architecture}\n\nSaved with omniweave.{licence}\n\n```python\n{usage}\n```\n"
        return ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}")

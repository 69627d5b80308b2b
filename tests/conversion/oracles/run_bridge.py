"""`run_megatron` on the newer megatron-core, with Megatron-Bridge's own LoRA classes and none of its other parts."""

# ruff: noqa: E402
import importlib
import sys
import types
import typing
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import torch

# These releases assume Python 3.12.
typing.override, warn = (lambda function: function), warnings.warn
warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)

import run_megatron
from megatron import core
from megatron.core.models.common.embeddings import RotaryEmbedding

RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: (self.get_emb(length, offset), 1.0)


def peft_class(target):
    """Bridge's packages import CUDA libraries, and its layers Transformer Engine, which they do not use here."""
    for name in (
        "bridge",
        "bridge.models",
        "bridge.models.common",
        "bridge.models.conversion",
        "bridge.peft",
        "bridge.utils",
    ):
        package = sys.modules.setdefault(f"megatron.{name}", types.ModuleType(f"megatron.{name}"))
        package.__path__ = [str(Path(core.__file__).parents[1] / name.replace(".", "/"))]
    importlib.import_module("megatron.bridge.peft.utils").HAVE_TE = False
    engine = MagicMock(**{f"pytorch.{name}": type(name, (), {}) for name in ("Linear", "LayerNormLinear")})
    sys.modules |= {"transformer_engine": engine, "transformer_engine.pytorch": engine.pytorch}
    module, _, name = target.rpartition(".")
    found = getattr(importlib.import_module(module), name)
    del sys.modules["transformer_engine"], sys.modules["transformer_engine.pytorch"]
    return found


def adapt(model, job):
    """Adds the job's adapter, loaded or random, and returns what Bridge would save of it."""
    settings, prefix, whole = dict(job["peft"]), job["prefix"], model
    peft = peft_class(settings.pop("_target_"))(**settings)
    for name in reversed(prefix.split(".")[:-1]):
        inner, whole = whole, torch.nn.Module()
        whole.add_module(name, inner)
    peft(whole, training=False)
    model.eval()

    def state():
        return {key: each for key, each in run_megatron.state_of(model, prefix).items() if peft.adapter_key_filter(key)}

    if "adapter" in job:
        run_megatron.load(model, state(), prefix, job["adapter"], strict=False)
    else:
        torch.manual_seed(torch.distributed.get_rank())
        for name, each in model.named_parameters():
            if ".adapter." in name:
                each.normal_(std=0.1)
    return state()


if __name__ == "__main__":
    run_megatron.main(adapt)

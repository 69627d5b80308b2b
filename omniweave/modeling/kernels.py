"""The arithmetic under the packed forward pass, and the library kernel that each device runs it on."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

P = ParamSpec("P")
R = TypeVar("R")

_COMPILE_FROM_ROWS = 512  # below this a kernel launch costs more than fusing saves, and generation never compiles
# oneDNN takes a millisecond to build the kernel for a new shape. Fewer multiply-adds than this do not repay that.
LONG_PRODUCT = 2**28


def _should_compile(rows: Any) -> bool:
    return rows.is_cuda and len(rows) >= _COMPILE_FROM_ROWS


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a row-wise function for CUDA, once for every number of rows. It must not need autograd."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False))

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _should_compile(args[0]):
            return function(*args, **kwargs)
        # Detached aliases look alike to the compiler's guards, whether they came from forward or backward.
        plain: Any = [each.detach() if isinstance(each, Tensor) else each for each in args]
        for each in plain:
            if isinstance(each, Tensor) and each.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        # Every other size stays fixed, so each width, dtype and layout is a variant: more than the default eight.
        with torch.autocast("cuda", enabled=False), torch._dynamo.config.patch(recompile_limit=64):
            return compiled()(*plain, **kwargs)

    return run


@functools.cache
def _onednn_wins() -> bool:
    """torch sends float32 products to MKL, which on AMD's processors leaves AVX-512 unused."""
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def prefers_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and _onednn_wins() and bool(torch.backends.mkldnn.enabled)


def onednn_times(rows: Tensor, weight: Tensor) -> Tensor:
    """The operator that `torch.compile` lowers to; eager torch has no public way to it."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def times(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, outside autograd."""
    count = len(rows)
    if count < 16 or min(weight.shape) < 128 or not prefers_onednn(rows.device, rows.dtype):
        return rows @ weight.T
    is_short = count * weight.numel() < LONG_PRODUCT
    padding = -count % max(8, 1 << count.bit_length() - 5) if is_short else 0
    return onednn_times(torch.cat([rows, rows[:padding]]) if padding else rows, weight)[:count]


def compute_dtype(like: Tensor) -> torch.dtype:
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


def is_bare(module: nn.Module) -> bool:
    """Whether computing from a module's weights is the same as calling it: no hook, offloading or sharding."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def deferred(placeholder: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Fill in the output of an autograd function that has saved its inputs but computed nothing.

    A checkpoint's replay stops as soon as the layer's last tensor is saved. Saving first lets it stop before the
    layer's last product, whose result the backward pass never uses.
    """
    with torch.no_grad():
        placeholder.data = compute()
    return placeholder


def specialise(module: nn.Module, subclass: type[nn.Module]) -> None:
    """Give a module that an upstream constructor built for us the behaviour of our subclass of its class."""
    assert isinstance(module, subclass.__bases__)
    module.__class__ = subclass


class NeverTraining:
    """Goes first among the bases of a module that must behave as in evaluation. Its children keep their own mode."""

    @property
    def training(self) -> bool:
        return False

    @training.setter
    def training(self, mode: bool) -> None:
        pass

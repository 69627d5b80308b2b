"""The arithmetic under the packed forward pass, and the library kernel that each device runs it on."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

P = ParamSpec("P")
R = TypeVar("R")

_COMPILE_FROM_ROWS = 512  # below this a kernel launch costs more than fusing saves, and generation never compiles


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a row-wise function for CUDA, once for every number of rows. It must not need autograd."""
    compiled = functools.cache(lambda: torch.compile(function, fullgraph=True))

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        if not first.is_cuda or len(first) < _COMPILE_FROM_ROWS:
            return function(*args, **kwargs)
        # Detached aliases look alike to the compiler's guards, whether they came from forward or backward.
        plain: Any = [each.detach() if isinstance(each, Tensor) else each for each in args]
        for each in plain:
            if isinstance(each, Tensor) and each.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        with torch.autocast("cuda", enabled=False):
            return compiled()(*plain, **kwargs)

    return run


def times(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`."""
    return rows @ weight.T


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

"""Which path a call may take. Kernels, bit packing and replay need real memory and nobody tracing the ops."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torch_backprop.core import private
from torch_backprop.core.switch import Switch

P = ParamSpec("P")
R = TypeVar("R")

_POLICY = "TORCH_BACKPROP_KERNELS"
policy_as_set = private.environment_reader(_POLICY)

# Below these element counts the bookkeeping costs more than it gains.
PACKING_ELEMENTS = 1 << 13
REPLAY_ELEMENTS = 1 << 16


@functools.cache
def _parsed(policy: bytes | str | None) -> str:
    name = os.fsdecode(policy or "auto")
    if name.lower() not in ("auto", "always", "never", "fused"):
        raise ValueError(f"TORCH_BACKPROP_KERNELS must be auto, always, never or fused, not {name!r}")
    if private.MISSING:
        warnings.warn(f"every formula runs as written, because this PyTorch has no {private.MISSING[0]}", stacklevel=2)
    return "never" if private.MISSING else name.lower()


def kernel_policy() -> str:
    return (os.environ.get(_POLICY) or "auto").lower() if is_compiling() else _parsed(policy_as_set())


formulas_only = Switch()
"""While it is on, no kernel runs."""


def eager_policy() -> str:
    """The kernel policy, or "never" where something is watching the ops."""
    return "never" if is_dynamo_compiling() or private.watched() or formulas_only.is_on else _parsed(policy_as_set())


def forced() -> bool:
    """Should tuned paths run even where they are slower? Tests use this to reach them with small inputs."""
    return _parsed(policy_as_set()) in ("always", "fused")


def eager() -> bool:
    """Do ops run directly, unseen by any compiler, tracer, transform or dispatch mode?"""
    return not (is_compiling() or private.watched())


def plain(tensor: Tensor) -> bool:
    """Is this an ordinary tensor whose values lie in its storage?"""
    kind = type(tensor)
    return (
        (kind is Tensor or not private.overrides_operators(kind))
        and tensor.layout is torch.strided
        and private.has_own_memory(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg())
    )


def readable(tensor: Tensor) -> bool:
    """May Python look at the values, without stalling a GPU or misleading a tracer?"""
    return eager() and tensor.is_cpu and plain(tensor)


def worth_packing(tensor: Tensor) -> bool:
    return tensor.numel() >= (1 if forced() else PACKING_ELEMENTS) and plain(tensor)


def replay_threshold() -> int:
    """The fewest elements that are worth replaying."""
    return 1 if forced() else REPLAY_ELEMENTS


def kernel_address(tensor: Tensor) -> int:
    """Where a kernel finds the tensor's first element, or 0 if no kernel may read it.

    Kernels record no history, so a backward pass that is itself differentiated runs the formulas.
    """
    kind = type(tensor)
    if kind is not Tensor and kind is not torch.nn.Parameter and private.overrides_operators(kind):
        return 0
    if not tensor.is_cpu or tensor.is_neg() or tensor.is_nested or (torch.is_grad_enabled() and tensor.requires_grad):
        return 0
    try:
        return tensor.data_ptr() if private.has_own_memory(tensor) else 0
    except RuntimeError:  # such as a sparse tensor
        return 0


def differentiating() -> bool:
    """Is this backward pass itself being differentiated? Saved intermediates have no history: recompute them if so."""
    return torch.is_grad_enabled() or private.transforms_active()


def in_blocks(count: int, each: int, like: Tensor) -> Iterable[Tensor]:
    """The numbers up to `count`, few enough at a time that temporaries of `each` elements for each stay small."""
    if is_compiling():  # a compiler makes no such temporaries, and a loop would tie its code to one size
        return [torch.arange(count, device=like.device)]
    step = max(max(like.numel() // 64, 1 << 16 if like.is_cpu else 1 << 24) // each, 1)
    return (torch.arange(start, min(start + step, count), device=like.device) for start in range(0, count, step))


def without_history(x: Tensor) -> Tensor:
    """`x`, for computing an argument whose dependence on `x` the op's own backward accounts for.

    Exporters drop a custom backward and differentiate `forward` instead, so they get to see the dependence.
    """
    return x if is_compiling() or private.tracer_active() else x.detach()


def remembered(function: Callable[P, R]) -> Callable[P, R]:
    """Cache a pure function of shapes and options. Tracers, whose sizes may be symbols, and lists go past the cache."""
    cached = functools.lru_cache(maxsize=1024, typed=True)(function)

    @functools.wraps(function)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_compiling():
            try:
                return cached(*args, **kwargs)  # type: ignore[arg-type]
            except TypeError:  # unhashable
                pass
        return function(*args, **kwargs)

    return lookup

"""Which path a call may take. Kernels, bit packing and replay need real memory, and no tracer watching the ops."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from torch_backprop.core import devices, private

P = ParamSpec("P")
R = TypeVar("R")

_POLICY = "TORCH_BACKPROP_KERNELS"
policy_as_set = private.environment_reader(_POLICY)
AS_AN_ACCELERATOR = ("aten", "fused")

# Below these element counts the bookkeeping costs more than it gains.
PACKING_ELEMENTS = 1 << 13
REPLAY_ELEMENTS = 1 << 16
FUSION_ELEMENTS = {"auto": 1 << 16, "always": 1}  # by policy

BLOCK_ON_CPU, BLOCK_ELSEWHERE = 1 << 16, 1 << 24  # elements of a temporary, where work is cut into blocks


@functools.cache
def _parsed(policy: bytes | str | None) -> str:
    name = os.fsdecode(policy or "auto")
    if name.lower() not in ("auto", "aten", "always", "never", "fused"):
        raise ValueError(f"TORCH_BACKPROP_KERNELS must be auto, aten, always, never or fused, not {name!r}")
    if private.MISSING:
        warnings.warn(f"every formula runs as written, because this PyTorch has no {private.MISSING[0]}", stacklevel=2)
    return "never" if private.MISSING else name.lower()


def kernel_policy() -> str:
    return (os.environ.get(_POLICY) or "auto").lower() if is_dynamo_compiling() else _parsed(policy_as_set())


def forced() -> bool:
    """Should tuned paths run even where they are slower? Tests use this to reach them with small inputs."""
    return _parsed(policy_as_set()) in ("always", "fused")


def accelerated(tensor: Tensor) -> bool:
    """Does it take an accelerator's path? Two policies send the CPU's tensors that way too."""
    return not tensor.is_cpu or _parsed(policy_as_set()) in AS_AN_ACCELERATOR


def is_small(tensor: Tensor, parts: int = 1) -> bool:
    """Are so many such tensors too little for their accelerator to be worth our time?"""
    return (
        accelerated(tensor)
        and parts * tensor.numel() * tensor.itemsize < devices.small_bytes(tensor.device)
        and _parsed(policy_as_set()) in ("auto", "aten")
    )


def eager() -> bool:
    """Do ops run directly, unseen by any compiler, tracer, transform or dispatch mode?"""
    return not (is_compiling() or private.watched())


_known_plain: set[int] = set()  # dispatch keys


def plain(tensor: Tensor) -> bool:
    """Is this an ordinary tensor whose values lie in its storage?"""
    if type(tensor) is not Tensor:
        return _is_plain(tensor)
    if (keys := private.dispatch_keys(tensor)) not in _known_plain and _is_plain(tensor):
        _known_plain.add(keys)
    return keys in _known_plain


def _is_plain(tensor: Tensor) -> bool:
    kind = type(tensor)
    return (
        (kind is Tensor or kind is Parameter or not private.overrides_operators(kind))
        and tensor.layout is torch.strided
        and private.has_own_memory(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg())
    )


def in_memory(tensors: Iterable[Tensor]) -> bool:
    """May a kernel read these strided tensors? It records no history, so none may need any."""
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        kind = type(tensor)
        if kind is not Tensor and kind is not Parameter and private.overrides_operators(kind):
            return False
        if (recording and tensor.requires_grad) or tensor.is_neg():
            return False
        if not (private.has_own_memory(tensor) and tensor.data_ptr()):
            return False
    return True


def needs_no_history(tensors: Iterable[Tensor]) -> bool:
    """May an op without a derivative or a batching rule take these tensors?"""
    recording = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not (recording or private.transforms_active())


def share_memory(x: Tensor, other: object) -> bool:
    return isinstance(other, Tensor) and plain(other) and other.untyped_storage() is x.untyped_storage()


def readable(tensor: Tensor) -> bool:
    """May Python look at the values, without stalling a GPU or misleading a tracer?"""
    return eager() and tensor.is_cpu and plain(tensor)


def replay_threshold() -> int:
    """The fewest elements that are worth replaying."""
    return 1 if forced() else REPLAY_ELEMENTS


def differentiating() -> bool:
    """Is this backward pass itself being differentiated? Saved intermediates have no history: recompute them if so."""
    return torch.is_grad_enabled() or private.transforms_active()


def in_blocks(count: int, each: int, like: Tensor) -> Iterable[Tensor]:
    """The numbers up to `count`, in blocks. If each number needs `each` temporary elements, a block's stay small."""
    if is_compiling():  # a compiler makes no such temporaries, and a loop would tie its code to one size
        return [torch.arange(count, device=like.device)]
    step = max(max(like.numel() // 64, BLOCK_ON_CPU if like.is_cpu else BLOCK_ELSEWHERE) // each, 1)
    return (torch.arange(start, min(start + step, count), device=like.device) for start in range(0, count, step))


def without_history(x: Tensor) -> Tensor:
    """`x`, for computing an argument whose dependence on `x` the op's own backward accounts for.

    Exporters drop a custom backward and differentiate `forward` instead, so they get to see the dependence.
    """
    return x if is_compiling() or private.tracer_active() else x.detach()


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """Cache a pure function of shapes and options. Tracers, whose sizes may be symbols, and lists go past the cache."""
    lookup_table = functools.lru_cache(maxsize=1024, typed=True)(function)

    @functools.wraps(function)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_compiling():
            try:
                return lookup_table(*args, **kwargs)  # type: ignore[arg-type]
            except TypeError:  # unhashable
                pass
        return function(*args, **kwargs)

    return lookup

"""The path for GPUs: `torch.compile` turns a formula's many small ops into a few kernels."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torch_backprop.core import paths, private

P = ParamSpec("P")
R = TypeVar("R")

_FEWEST_ELEMENTS = 1 << 16  # a compiled call costs about as much as a few launches
_OPTION_LIMIT = 8  # a smaller integer is an option, such as a dim, and a larger one a size

_compiled: dict[Any, Callable[..., Any] | None] = {}
_numbers = itertools.count()


def fusible(formula: Callable[P, R]) -> Callable[P, R]:
    """Marks a formula that has no CPU kernel of its own, and is worth fusing on a GPU."""

    @functools.wraps(formula)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        policy = paths.eager_policy()
        result = NotImplemented if policy == "never" or kwargs else run(formula, args, policy)
        return formula(*args, **kwargs) if result is NotImplemented else result

    return choose


def run(formula: Callable[..., Any], args: tuple[Any, ...], policy: str) -> Any:
    """`formula(*args)`, or `NotImplemented`."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if policy != "fused" and not any(each.is_cuda and each.numel() >= _FEWEST_ELEMENTS for each in tensors):
        return NotImplemented
    if not all(paths.plain(each) and not (each.requires_grad and torch.is_grad_enabled()) for each in tensors):
        return NotImplemented
    key = formula, _kind(args)
    if key not in _compiled:
        _compiled[key] = _compile(formula)
    if (compiled := _compiled[key]) is None:
        return NotImplemented
    with private.no_function_modes(), torch.no_grad():
        aliases = {id(each): each.detach() for each in tensors}
        try:
            return compiled(*[aliases.get(id(arg), arg) for arg in args])
        except private.compiler_errors() as error:  # such as where Triton is missing
            _compiled[key], reason = None, str(error).strip().splitlines()[0]
            warnings.warn(f"a formula runs as written, because torch.compile failed: {reason}", stacklevel=2)
            return NotImplemented


def _kind(arg: Any) -> Any:
    """Calls of one kind differ only in their sizes and values, so a few compilations serve them all."""
    if isinstance(arg, Tensor):
        spread = [min(size, 2) * min(stride, 2) for size, stride in zip(arg.shape, arg.stride(), strict=True)]
        return arg.device, arg.dtype, arg.is_contiguous(), *spread
    if isinstance(arg, (tuple, list)):
        return tuple(map(_kind, arg))
    if isinstance(arg, float):
        return float, arg == 0
    return int if isinstance(arg, int) and abs(arg) >= _OPTION_LIMIT else arg


def _compile(formula: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return formula(*args)

    # torch.compile keeps its graphs, and its limit on their number, for each code object.
    call.__code__ = call.__code__.replace(co_name=f"{formula.__name__}_{next(_numbers)}")
    return torch.compile(call, fullgraph=True)

"""Elementwise formulas: written once in PyTorch, and compiled from that same source for large inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import layout_like
from torch_backprop.core.variants import HALF, widen
from torch_backprop.kernels.bits import pack, unpack

_FEWEST_ELEMENTS = 1 << 10  # below this, a compilation would never pay for itself


class Positions(NamedTuple):
    """An argument that stands for a different integer at each element of `like`, without being stored."""

    like: Tensor

    def stored(self) -> Tensor:
        counted = torch.arange(self.like.numel(), device=self.like.device)
        return counted.as_strided(*layout_like(self.like)) if paths.eager() else counted.view(self.like.shape)


def leading_tensor(args: tuple[Any, ...]) -> Tensor:
    return args[0].like if type(args[0]) is Positions else args[0]


@functools.cache
def _kernel() -> Callable[..., Any]:
    from torch_backprop.kernels.elementwise import run

    return run


class pointwise:
    """Marks a function that treats each element alone. The others of its arguments broadcast to the first.

    It may return several results. Numbers come back in the first argument's dtype, computed in float32 at least. Masks
    come back at one bit an element where that is worthwhile, and other formulas take them in that form.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, out: Tensor | None = None) -> Any:
        """`out`, if given, receives the first result."""
        policy = paths.eager_policy()
        results = NotImplemented if policy == "never" else self._compiled(args, None, out, policy)
        if results is not NotImplemented:
            return results
        results, dtype = self._as_written(args), leading_tensor(args).dtype
        if isinstance(results, tuple):
            return _finished(results[0], dtype, out), *[_finished(result, dtype, None) for result in results[1:]]
        return _finished(results, dtype, out)

    def sum(self, *args: Any, dims: Sequence[int], keepdim: bool = True, divisor: int = 1) -> Any:
        """Each result summed over `dims`, and divided. Half precision sums stay in float32."""
        policy, reduction = paths.eager_policy(), (tuple(dims), keepdim, divisor)
        results = NotImplemented if policy == "never" or not dims else self._compiled(args, reduction, None, policy)
        if results is not NotImplemented:
            return results
        results = self._as_written(args)
        if isinstance(results, tuple):
            return tuple([_summed(result, *reduction) for result in results])
        return _summed(results, *reduction)

    def _compiled(self, args: tuple[Any, ...], reduction: Any, out: Tensor | None, policy: str) -> Any:
        if leading_tensor(args).numel() < (1 if policy == "always" else _FEWEST_ELEMENTS):
            return NotImplemented
        return _kernel()(self.function, args, reduction, out, policy)

    def _as_written(self, args: tuple[Any, ...]) -> Any:
        args = tuple([arg.stored() if isinstance(arg, Positions) else unpack(arg) for arg in args])
        return self.function(*[widen(arg) for arg in args] if args[0].dtype in HALF else args)


def _finished(result: Tensor, dtype: torch.dtype, out: Tensor | None) -> Any:
    if result.dtype is torch.bool:
        return pack(result)
    if out is not None:
        return out.copy_(result)
    return result if result.dtype is dtype else result.to(dtype)


def _summed(result: Tensor, dims: tuple[int, ...], keepdim: bool, divisor: int) -> Tensor:
    total = result.sum(dims, keepdim=keepdim) if dims else result
    return total if divisor == 1 else total / divisor

"""Elementwise formulas: written once in PyTorch, and compiled from that same source for large inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import layout_like
from torch_backprop.core.packing import pack, unpack
from torch_backprop.core.variants import HALF, widen


class Positions(NamedTuple):
    """An argument that stands for a different integer at each element of `like`, without being stored."""

    like: Tensor

    def stored(self) -> Tensor:
        counted = torch.arange(self.like.numel(), device=self.like.device)
        return counted.as_strided(*layout_like(self.like)) if paths.eager() else counted.view(self.like.shape)


def leading_tensor(args: tuple[Any, ...]) -> Tensor:
    return args[0].like if isinstance(args[0], Positions) else args[0]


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
        results = self._compiled(args, None, out)
        if results is not NotImplemented:
            return results
        results, dtype = self._as_written(args), leading_tensor(args).dtype
        if isinstance(results, tuple):
            return _finished(results[0], dtype, out), *[_finished(result, dtype, None) for result in results[1:]]
        return _finished(results, dtype, out)

    def sum(self, *args: Any, dims: Sequence[int]) -> Any:
        """Each result summed over `dims`, which are kept with size 1. Half precision sums stay in float32."""
        results = self._compiled(args, tuple(dims), None) if dims else NotImplemented
        if results is not NotImplemented:
            return results
        results = self._as_written(args)
        if isinstance(results, tuple):
            return tuple([_summed(result, dims) for result in results])
        return _summed(results, dims)

    def _compiled(self, args: tuple[Any, ...], dims: tuple[int, ...] | None, out: Tensor | None) -> Any:
        if paths.eager() and paths.kernel_sized(leading_tensor(args).numel()):
            return _kernel()(self.function, args, dims, out)
        return NotImplemented

    def _as_written(self, args: tuple[Any, ...]) -> Any:
        args = tuple([arg.stored() if isinstance(arg, Positions) else unpack(arg) for arg in args])
        return self.function(*[widen(arg) for arg in args] if args[0].dtype in HALF else args)


def _finished(result: Tensor, dtype: torch.dtype, out: Tensor | None) -> Any:
    if result.dtype is torch.bool:
        return pack(result)
    if out is not None:
        return out.copy_(result)
    return result if result.dtype is dtype else result.to(dtype)


def _summed(result: Tensor, dims: Sequence[int]) -> Tensor:
    return result.sum(tuple(dims), keepdim=True) if dims else result

"""Elementwise formulas: written once in PyTorch, and compiled from that same source for large inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import layout_like
from torch_backprop.core.packing import Packed, pack, unpack


class Positions(NamedTuple):
    """An argument that stands for a different integer at each element of `like`, without being stored."""

    like: Tensor

    def stored(self) -> Tensor:
        counted = torch.arange(self.like.numel(), device=self.like.device)
        return counted.as_strided(*layout_like(self.like)) if paths.eager() else counted.view(self.like.shape)


class Formula:
    """A function of tensors, masks and numbers that treats each element alone. Its first argument is full-size."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    def _kernel(self, name: str, args: tuple[Any, ...], *options: Any) -> Any:
        if not paths.eager():
            return NotImplemented
        tensors = tuple(arg.like if isinstance(arg, Positions) else arg for arg in args)
        if not paths.kernels_apply(tensors, tensors[0].numel()):
            return NotImplemented
        from torch_backprop.kernels import elementwise

        return getattr(elementwise, name)(self.function, args, *options)

    def _as_written(self, args: tuple[Any, ...]) -> Tensor:
        return self.function(*[arg.stored() if isinstance(arg, Positions) else unpack(arg) for arg in args])


class Pointwise(Formula):
    def __call__(self, *args: Any, out: Tensor | None = None) -> Tensor:
        """`out`, if given, is the first argument, and is overwritten."""
        y = self._kernel("evaluate", args, out)
        if y is NotImplemented:
            y = self._as_written(args)
            return y if out is None else out.copy_(y)
        return y

    def sum(self, *args: Any, dims: Sequence[int]) -> Tensor:
        """The formula's values summed over `dims`, which are kept with size 1."""
        total = self._kernel("total", args, tuple(dims))
        return self._as_written(args).sum(tuple(dims), keepdim=True) if total is NotImplemented else total


class Predicate(Formula):
    def __call__(self, *args: Any) -> Tensor | Packed:
        """A mask, at one bit an element where that is worthwhile. Other formulas take it in either form."""
        mask = self._kernel("test", args)
        return pack(self._as_written(args)) if mask is NotImplemented else mask


pointwise, predicate = Pointwise, Predicate

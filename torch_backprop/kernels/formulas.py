"""Elementwise formulas: written once in PyTorch, and compiled from that same source for large inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import layout_like
from torch_backprop.kernels import chains, failures, fusion
from torch_backprop.kernels.bits import pack, unpack
from torch_backprop.kernels.written import Positions, as_written, in_slices, leading_tensor

_FEWEST_ELEMENTS = 1 << 10  # below this, a compilation would never pay for itself
_FEWEST_BY_FORMULA = {"itself": 1 << 15}  # as written, its sum is already a single op


class pointwise:
    """Marks a function that treats each element alone. The others of its arguments broadcast to the first.

    It may return several results. Numbers come back in the first argument's dtype, computed in float32 at least. Masks
    come back at one bit an element where that is worthwhile, and other formulas take them in that form.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._fewest = _FEWEST_BY_FORMULA.get(function.__name__, _FEWEST_ELEMENTS)
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, out: Tensor | None = None) -> Any:
        """`out`, if given, receives the first result."""
        if type(args[0]) is chains.StandIn:
            return chains.note(self.function, args, out)
        policy = paths.eager_policy()
        results = NotImplemented if policy == "never" else self._compiled(args, None, out, policy)
        return in_slices(self.function, None, out, args) if results is NotImplemented else results

    def sum(self, *args: Any, dims: Sequence[int], keepdim: bool = True, divisor: int = 1) -> Any:
        """Each result summed over `dims`, and divided. Half precision sums stay in float32."""
        policy, reduction = paths.eager_policy(), (tuple(dims), keepdim, divisor)
        results = NotImplemented if policy == "never" or not dims else self._compiled(args, reduction, None, policy)
        return in_slices(self.function, reduction, None, args) if results is NotImplemented else results

    def _compiled(self, args: tuple[Any, ...], reduction: Any, out: Tensor | None, policy: str) -> Any:
        x = leading_tensor(args)
        if x.numel() < (self._fewest if policy == "auto" else 1):
            return NotImplemented
        if not x.is_cpu or policy == "fused":
            return _fused(self.function, args, reduction, out, policy)
        elementwise = failures.loaded("elementwise")
        return elementwise.run(self.function, args, reduction, out, policy) if elementwise else NotImplemented


def _at_positions(function: Callable[..., Any], flat: Tensor, *args: Any) -> Any:
    return as_written(function, None, None, Positions(flat), *args)


def _fused(function: Callable[..., Any], args: Any, reduction: Any, out: Tensor | None, policy: str) -> Any:
    x = leading_tensor(args)
    if not (x.is_cuda or policy == "fused"):
        return NotImplemented
    if type(args[0]) is Positions:  # they count in the order of memory, which compiled code does not know
        if reduction or out is not None:
            return NotImplemented
        found = fusion.run(_at_positions, (function, x.new_empty(1).expand(x.numel()), *args[1:]), policy)
        return found if found is NotImplemented else _packed(found.as_strided(*layout_like(x)))
    found = fusion.run(as_written, (function, reduction, out, *map(unpack, args)), policy)
    if found is NotImplemented:
        return found
    first, *others = map(_packed, found if isinstance(found, tuple) else (found,))
    first = first if out is None else out
    return (first, *others) if isinstance(found, tuple) else first


def _packed(result: Tensor) -> Any:
    return pack(result) if result.dtype is torch.bool else result

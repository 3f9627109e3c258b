"""Running a pointwise formula as it is written, on PyTorch's own ops."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import layout_like
from torch_backprop.core.variants import HALF, as_tuple, widen
from torch_backprop.kernels.bits import pack, unpack

_SLICE_ELEMENTS = 1 << 16


class Positions(NamedTuple):
    """An argument that stands for a different integer at each element of `like`, without being stored."""

    like: Tensor

    def stored(self) -> Tensor:
        counted = torch.arange(self.like.numel(), device=self.like.device)
        return counted.as_strided(*layout_like(self.like)) if paths.eager() else counted.view(self.like.shape)


def leading_tensor(args: tuple[Any, ...]) -> Tensor:
    return args[0].like if type(args[0]) is Positions else args[0]


def _evaluated(function: Callable[..., Any], *args: Any) -> Any:
    return function(*[widen(arg) for arg in args] if args[0].dtype in HALF else args)


def as_written(function: Callable[..., Any], reduction: Any, out: Tensor | None, *args: Any) -> Any:
    dtype = leading_tensor(args).dtype
    results = _evaluated(function, *[arg.stored() if isinstance(arg, Positions) else unpack(arg) for arg in args])
    if not isinstance(results, tuple):
        return _summed(results, *reduction) if reduction else _finished(results, dtype, out)
    if reduction:
        return tuple([_summed(result, *reduction) for result in results])
    return _finished(results[0], dtype, out), *[_finished(result, dtype, None) for result in results[1:]]


def in_slices(function: Callable[..., Any], reduction: Any, out: Tensor | None, args: tuple[Any, ...]) -> Any:
    """`as_written`, on a slice at a time if the input is large. A formula makes a temporary for each of its steps."""
    x = leading_tensor(args)
    if not (paths.eager() and x.numel() > 4 * _SLICE_ELEMENTS and (reduction is None or reduction[0])):
        return as_written(function, reduction, out, *args)
    args = tuple([unpack(arg) for arg in args])
    tensors: Any = [arg.like if type(arg) is Positions else arg for arg in args if isinstance(arg, (Tensor, Positions))]
    if not all(map(paths.kernel_address, tensors)):
        return as_written(function, reduction, out, *args)
    layout = layout_like(next((each for each in tensors if each.shape == x.shape and 0 not in each.stride()), x))
    dim = max(range(-x.dim(), 0), key=lambda dim: (min(x.shape[dim], 16), layout.strides[dim]))
    step, results = max(_SLICE_ELEMENTS * x.shape[dim] // x.numel(), 1), None
    for start in range(0, x.shape[dim], step):
        cut = functools.partial(_slice, dim, start, min(step, x.shape[dim] - start))
        pieces = as_tuple(_evaluated(function, *map(cut, args)))
        if reduction:
            pieces = tuple([_sum(each, reduction[0], True) for each in pieces])
            shape = [1 if each in reduction[0] else size for each, size in enumerate(x.shape)]
            results = results or [each.new_zeros(shape) for each in pieces]
        elif results is None:
            dtypes = [torch.bool if each.dtype is torch.bool else x.dtype for each in pieces]
            results = [x.new_empty_strided(*layout, dtype=dtype) for dtype in dtypes[out is not None :]]
            results = results if out is None else [out, *results]
        for result, piece in zip(results, pieces, strict=True):
            cut(result).add_(piece) if reduction else cut(result).copy_(piece)
    finished = [
        _summed(each, *reduction) if reduction else pack(each) if each.dtype is torch.bool else each
        for each in results or ()
    ]
    return finished[0] if len(finished) == 1 else tuple(finished)


def _slice(dim: int, start: int, length: int, arg: Any) -> Any:
    if type(arg) is Positions:
        shape, strides = layout_like(arg.like)
        sizes = [length if axis == len(shape) + dim else size for axis, size in enumerate(shape)]
        steps = [
            torch.arange(size, device="cpu").view(-1, *[1] * (len(shape) - 1 - axis)) * strides[axis]
            for axis, size in enumerate(sizes)
        ]
        return sum(steps, start * strides[dim])
    moves = isinstance(arg, Tensor) and arg.dim() >= -dim and arg.shape[dim] > 1
    return arg.narrow(dim, start, length) if moves else arg


def _finished(result: Tensor, dtype: torch.dtype, out: Tensor | None) -> Any:
    if result.dtype is torch.bool:
        return pack(result)
    if out is not None:
        return out.copy_(result)
    return result if result.dtype is dtype else result.to(dtype)


def _sum(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    """On the CPU, PyTorch's norms add up in float64. Its `sum` does not, and loses digits over several dimensions."""
    if x.is_cpu and x.dtype is torch.float32 and paths.eager():
        return x.sum(dims, keepdim=keepdim, dtype=torch.float64).float()
    return x.sum(dims, keepdim=keepdim)


def _summed(result: Tensor, dims: tuple[int, ...], keepdim: bool, divisor: int) -> Tensor:
    total = _sum(result, dims, keepdim) if dims else result
    return total if divisor == 1 else total / divisor

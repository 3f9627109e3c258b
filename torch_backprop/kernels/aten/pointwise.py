"""A pointwise formula as it is written, a slice at a time, since it makes a temporary for each of its steps."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Positions, paths, pointwise
from torch_backprop.core.formulas import Reduction, as_written, evaluate, leading_tensor
from torch_backprop.core.layout import layout_like
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import ACCELERATOR, edits, implements
from torch_backprop.layers.arithmetic import elementwise_product, scaled_sum
from torch_backprop.memory.packing import pack, unpack

_SLICE_ELEMENTS = 1 << 16

# A formula that an edit has given any other function, such as `mean`, may need the whole tensor.
ELEMENTWISE = {"abs", "erf", "exp", "expm1", "log", "log1p", "sigmoid", "sqrt", "tanh", "where"}


@implements(pointwise, least=paths.PACKING_ELEMENTS, overwrites=True, from_source=True)
def in_slices(target: pointwise, reduction: Reduction | None, *args: Any, out: Tensor | None = None) -> Any:
    x, args = leading_tensor(args), tuple(map(unpack, args))
    large = not paths.accelerated(x) and x.numel() > 4 * _SLICE_ELEMENTS and (reduction is None or reduction.dims)
    if not (large and edits.reach(target).outside_names <= ELEMENTWISE):
        return packed_masks(as_written(target.function, reduction, out, *args))
    tensors = [x, *[arg for arg in args if isinstance(arg, Tensor)]]
    layout = layout_like(next((each for each in tensors if each.shape == x.shape and 0 not in each.stride()), x))
    dim = max(range(-x.dim(), 0), key=lambda dim: (min(x.shape[dim], 16), layout.strides[dim]))
    step = max(_SLICE_ELEMENTS * x.shape[dim] // x.numel(), 1)
    results: list[Tensor] = []
    for start in range(0, x.shape[dim], step):
        cut = functools.partial(_slice, dim, start, min(step, x.shape[dim] - start))
        pieces = as_tuple(evaluate(target.function, *map(cut, args)))
        if reduction:
            pieces = tuple(map(Reduction(reduction.dims, keepdim=True).of, pieces))
            shape = [1 if each in reduction.dims else size for each, size in enumerate(x.shape)]
            results = results or [each.new_zeros(shape) for each in pieces]
        elif not results:
            dtypes = [torch.bool if each.dtype is torch.bool else x.dtype for each in pieces]
            results = [out] if out is not None and dtypes[0] is not torch.bool else []
            results += [x.new_empty_strided(*layout, dtype=dtype) for dtype in dtypes[len(results) :]]
        for result, piece in zip(results, pieces, strict=True):
            cut(result).add_(piece) if reduction else cut(result).copy_(piece)
    finished = tuple(map(reduction.of, results) if reduction else results)
    return packed_masks(finished[0] if len(finished) == 1 else finished)


def packed_masks(results: Any) -> Any:
    if isinstance(results, tuple):
        return tuple(map(packed_masks, results))
    # On an accelerator, packing with PyTorch's ops would be several launches.
    return pack(results) if results.dtype is torch.bool and not paths.accelerated(results) else results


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


@implements(scaled_sum, device=ACCELERATOR, overwrites=True)
@implements(scaled_sum, least=1 << 15, overwrites=True)
def add_into(a: Tensor, b: Tensor | float, alpha: float, out: Tensor | None = None) -> Tensor:
    return torch.add(a, b, alpha=alpha, out=out)


@implements(elementwise_product, device=ACCELERATOR, overwrites=True)
@implements(elementwise_product, least=1 << 15, overwrites=True)
def multiply_into(a: Tensor, b: Tensor | float, out: Tensor | None = None) -> Tensor:
    return torch.mul(a, b, out=out)

"""A matrix product that leaves out the rows of dy that are exactly zero, as for padding and for ignored labels.

In dx = dy weight they are rows of the left operand. One of them is multiplied all the same, and its result stands for
the others': zeros, or NaN where the weight is not finite. In dweight = dy' x they are columns of the left operand, and
are left out only where that row of x is finite.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import extent
from torch_backprop.kernels import WITH_BFLOAT16, Planner, implements
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.encoding import Buffer
from torch_backprop.kernels.cpu.runtime.launch import Kernel, Launch, parts_for
from torch_backprop.kernels.cpu.runtime.scanning import is_finite, is_zero
from torch_backprop.kernels.cpu.runtime.simd import Array
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers.linear import product

_WORTHWHILE_MULTIPLICATIONS = 1 << 26
_MOVE = 32  # multiplications that take as long as gathering or scattering one element
_MULTIPLE = 16  # of rows are kept, so that few sizes of product occur
_SAMPLES, _GOLDEN = 48, 0.6180339887
_GATHERED = 3 << 20  # elements at a time


@Kernel
def _mark(part: int, parts: int, dy: Any, x: Any, needed: Array) -> None:
    """Each operand is (data, the step between rows, their length). Zero rows come in runs, so threads alternate."""
    for first in range(part * _MULTIPLE, len(needed), parts * _MULTIPLE):
        for row in range(first, min(first + _MULTIPLE, len(needed))):
            needed[row] = not (is_zero(dy[0], row * dy[1], dy[2]) and is_finite(x[0], row * x[1], x[2]))


@Kernel
def _sample(part: int, parts: int, dy: Any, rows: int) -> bool:
    """It declines unless one of a few scattered rows is zero."""
    found = False
    for number in range(_SAMPLES):
        found = found or is_zero(dy[0], int(number * _GOLDEN % 1 * rows) * dy[1], dy[2])
    return not found


def _blocks(dy: Tensor, rows: Tensor, other: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """These rows, some columns at a time. All of a vocabulary's would add to the peak, as would their product."""
    width = max(_GATHERED // max(len(rows), other), 512)
    for start in range(0, dy.shape[1], width):
        columns = slice(start, start + width)
        yield columns, dy[:, columns].index_select(0, rows)


def _by_rows(dy: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, needed: Tensor) -> Tensor:
    """The last of `rows` is zero."""
    shares = (product(block, weight[at], None if at.start else bias) for at, block in _blocks(dy, rows))
    dx = next(shares)
    for share in shares:
        dx = dx.float().add_(share)
    places = torch.where(needed, needed.cumsum(0) - 1, len(rows) - 1)
    return torch.index_select(dx.to(dy.dtype), 0, places, out=allocation.dense(len(dy), dx.shape[1], dtype=dy.dtype))


def _by_columns(dy: Tensor, x: Tensor, rows: Tensor) -> Tensor:
    x, dweight = x.index_select(0, rows), None
    for columns, block in _blocks(dy, rows, x.shape[1]):
        if block.shape[1] == dy.shape[1]:
            return product(block.T, x)
        dweight = allocation.dense(dy.shape[1], x.shape[1], dtype=x.dtype) if dweight is None else dweight
        dweight[columns] = product(block.T, x)
    assert dweight is not None
    return dweight


def _run(sample: Launch, mark: Launch, most: int, transposed: bool, a: Tensor, b: Tensor, bias: Any = None) -> Tensor:
    if not sample([a.data_ptr()]):
        return NotImplemented
    dy = a.T if transposed else a
    needed = allocation.allocator(dy.shape[:1], (1,), torch.bool)()
    mark([dy.data_ptr(), b.data_ptr(), needed.data_ptr()])
    count = (int(needed.count_nonzero()) // _MULTIPLE + 1) * _MULTIPLE
    if count > most:
        return NotImplemented
    rows = needed.argsort(descending=True, stable=True)[:count]
    return _by_columns(dy, b, rows) if transposed else _by_rows(dy, b, bias, rows, needed)


@implements(product, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 15)
@Planner
def plan(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    transposed = a.stride(1) != 1
    dy, other = a.T if transposed else a, b.shape[1]
    rows, width = dy.shape
    if dy.stride(1) != 1 or (transposed and (b.stride(1) != 1 or bias is not None)):
        raise Unsuitable
    if not paths.forced() and rows * width * other < _WORTHWHILE_MULTIPLICATIONS:
        raise Unsuitable
    moves = 0 if paths.forced() else _MOVE * (width + other)
    most = min(rows * width * other // (width * other + moves), rows - _MULTIPLE - 1)
    if most < max(rows // 3, _MULTIPLE):  # a thin product is as quick as finding its zeros
        raise Unsuitable
    operands = [(Buffer(extent(x), x.dtype), x.stride(0), n) for x, n in ((dy, width), (b, other * transposed))]
    mark = _mark.prepare(parts_for(rows, dy.numel(), grain=1 << 18), *operands, Buffer(rows, torch.bool))
    return functools.partial(_run, _sample.prepare(1, operands[0], rows), mark, most, transposed)

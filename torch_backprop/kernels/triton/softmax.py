"""Softmax and its logarithm along the last dimension. A row of any width is walked a tile at a time."""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torch_backprop.kernels import Planner, implements
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.kernels.triton import trials
from torch_backprop.kernels.triton.launch import DTYPES, MOST, blocks, kernel, vector_for
from torch_backprop.layers.activations import softmax as formulas

_WIDE = 1024
TRIAL_WIDTHS = (37, 40, _WIDE + 3, _WIDE + 8)  # between them, these select every variant


def tiling(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the constants: a warp to a short row, and a whole program to a long one."""
    height, columns = (8, 128) if width <= _WIDE else (1, 4096)
    return (blocks(rows, height),), {"ROWS": height, "COLUMNS": columns, "VECTOR": vector_for(width)}


@triton.jit
def peak_and_total(
    x: tl.tensor, real: tl.tensor, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each row's largest value, or 0 if all are -inf, and the sum of exp(x - that), in one pass."""
    peak = tl.full((ROWS, 1), -float("inf"), tl.float32)
    shift = tl.zeros((ROWS, 1), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = real & (column < width)
        values = tl.where(inside, tl.load(x + column, inside, 0).to(tl.float32), -float("inf"))
        higher = tl.maximum(peak, tl.max(values, 1)[:, None])
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(values - shift), 1)[:, None]
        peak = higher
    return shift, total


@kernel("x y", warps=8)
def softmax_forward(
    x: tl.tensor,
    y: tl.tensor,
    rows: int,
    width: int,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width = width // VECTOR * VECTOR
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = row.to(tl.int64) * width
    peak, total = peak_and_total(x + start, row < rows, width, ROWS, COLUMNS)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        low = tl.load(x + start + column, inside, 0).to(tl.float32) - peak
        tl.store(y + start + column, low - tl.log(total) if LOG else tl.exp(low) / total, inside)


@kernel("dy y dx", warps=8)
def softmax_backward(
    dy: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    rows: int,
    width: int,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width = width // VECTOR * VECTOR
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = row.to(tl.int64) * width
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        terms = tl.load(dy + start + column, inside, 0).to(tl.float32)
        sums += terms if LOG else terms * tl.load(y + start + column, inside, 0).to(tl.float32)
    total = tl.sum(sums, 1)[:, None]
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        given = tl.load(dy + start + column, inside, 0).to(tl.float32)
        result = tl.load(y + start + column, inside, 0).to(tl.float32)
        tl.store(dx + start + column, given - tl.exp(result) * total if LOG else result * (given - total), inside)


def _run(logarithm: bool, *args: Any) -> Tensor:
    """Takes the formula's arguments, the last of which is the dimension."""
    tensors = [each.contiguous() for each in args[:-1]]
    result, width = tensors[-1].new_empty(tensors[-1].shape), tensors[0].shape[-1]
    grid, constants = tiling(rows := result.numel() // width, width)
    run = softmax_forward if len(tensors) == 1 else softmax_backward
    run(grid, *tensors, result, rows, width, LOG=logarithm, **constants)
    return result


def _plan(target: Any, logarithm: bool, *args: Any) -> Callable[..., Tensor]:
    (x, *others, dim), run = args, functools.partial(_run, logarithm)
    if dim != x.dim() - 1 or x.numel() > MOST * min(x.shape[-1], 8) or x.shape[-1] > MOST:
        raise Unsuitable
    if any(each.dtype is not x.dtype or each.shape != x.shape for each in others):
        raise Unsuitable

    def compare() -> trials.Pairs:
        for width in TRIAL_WIDTHS:
            tensors = [trials.noise(x, 9 if width < _WIDE else 2, width) for _ in args[:-1]]
            yield run(*tensors, 1), target.function(*[each.float() for each in tensors], 1)

    trials.check(target, x, compare)
    trials.race(target, run, x, args)
    return run


for _target in (formulas.softmax, formulas.softmax_backward, formulas.log_softmax, formulas.log_softmax_backward):
    _planner = Planner(functools.partial(_plan, _target, _target.function.__name__.startswith("log")))
    implements(_target, device="cuda", dtypes=DTYPES, least=1 << 13)(_planner)

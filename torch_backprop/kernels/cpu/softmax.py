"""Softmax and its logarithm, a line at a time, so that each element comes from memory once.

A line is one row where the dimension is the last, and otherwise 16 rows abreast, one in each lane.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from torch_backprop.kernels import WITH_BFLOAT16, implements
from torch_backprop.kernels.cpu.runtime import allocation, simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.cpu.runtime.recording import recorded
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, Vector, inlined, load, store, where
from torch_backprop.kernels.cpu.runtime.vector_math import exp, log
from torch_backprop.layers.activations import softmax as formulas


class Lines(NamedTuple):
    """A contiguous tensor as (outer, size, inner), with the softmax along `size`."""

    outer: int
    size: int
    inner: int

    @staticmethod
    def of(x: Tensor, dim: int) -> "Lines":
        return Lines(math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))

    def parts(self) -> int:
        return parts_for(self.outer * math.ceil(self.inner / LANES), math.prod(self), grain=1 << 13)

    def scratch(self) -> Scratch:
        return Scratch(self.size + LANES if self.inner == 1 else self.size * LANES)


class Line(NamedTuple):
    """Vector number n starts at `start + n * step`, and has `lanes - n * shrink` lanes."""

    start: int
    vectors: int
    step: int
    lanes: int
    shrink: int


@inlined
def my_lines(lines: Lines, part: int, parts: int) -> tuple[int, int]:
    return share(lines.outer * ceil_div(lines.inner, LANES), part, parts)


@inlined
def line_at(lines: Lines, number: int) -> Line:
    if lines.inner == 1:
        return Line(number * lines.size, ceil_div(lines.size, LANES), LANES, lines.size, LANES)
    outer, column = number // ceil_div(lines.inner, LANES), number % ceil_div(lines.inner, LANES) * LANES
    return Line(outer * lines.size * lines.inner + column, lines.size, lines.inner, lines.inner - column, 0)


@inlined
def read(x: Array, line: Line, vector: int) -> Vector:
    return load(x, line.start + vector * line.step, line.lanes - vector * line.shrink)


@inlined
def write(y: Array, line: Line, vector: int, value: Vector) -> None:
    store(y, line.start + vector * line.step, line.lanes - vector * line.shrink, value)


@inlined
def present(line: Line, vector: int) -> Vector:
    return simd.first_lanes(line.lanes - vector * line.shrink)


@inlined
def along(line: Line, sums: Vector) -> Vector:
    """From each lane's sum to the line's."""
    return simd.splat(simd.lane_sum(sums)) if line.shrink else sums


@inlined
def exponentials(x: Array, line: Line, buffer: Array) -> tuple[Vector, Vector]:
    """Leaves exp(x - peak) in `buffer`. The peak, and the total of those."""
    peak, total = simd.splat(-math.inf), simd.splat(0.0)
    for vector in range(line.vectors):
        value = where(present(line, vector), read(x, line, vector), -math.inf)
        store(buffer, vector * LANES, LANES, value)
        peak = where(value > peak, value, peak)
    peak = simd.splat(simd.lane_max(peak)) if line.shrink else peak
    for vector in range(line.vectors):
        value = exp(load(buffer, vector * LANES, LANES) - peak)
        store(buffer, vector * LANES, LANES, value)
        total += value
    return peak, along(line, total)


@Kernel
def _forward(part: int, parts: int, x: Array, y: Array, lines: Lines, logarithm: int, buffer: Array) -> None:
    for number in range(*my_lines(lines, part, parts)):
        line = line_at(lines, number)
        peak, total = exponentials(x, line, buffer)
        if logarithm:
            log_total = log(total)
            for vector in range(line.vectors):
                write(y, line, vector, read(x, line, vector) - peak - log_total)
        else:
            scale = 1 / total
            for vector in range(line.vectors):
                write(y, line, vector, load(buffer, vector * LANES, LANES) * scale)


@Kernel
def _backward(part: int, parts: int, dy: Array, y: Array, dx: Array, lines: Lines, logarithm: int) -> None:
    for number in range(*my_lines(lines, part, parts)):
        line, total = line_at(lines, number), simd.splat(0.0)
        for vector in range(line.vectors):
            total += read(dy, line, vector) if logarithm else read(dy, line, vector) * read(y, line, vector)
        total = along(line, total)
        for vector in range(line.vectors):
            gradient, value = read(dy, line, vector), read(y, line, vector)
            write(dx, line, vector, gradient - exp(value) * total if logarithm else value * (gradient - total))


def _run_forward(x: Tensor, dim: int, logarithm: bool) -> Any:
    if x.dim() == 0:
        return NotImplemented
    lines, y = Lines.of(x, dim), allocation.dense(*x.shape, dtype=x.dtype)
    _forward(lines.parts(), x.contiguous(), y, lines, logarithm, lines.scratch())
    return y


def _run_backward(dy: Tensor, y: Tensor, dim: int, logarithm: bool) -> Any:
    if y.dim() == 0:
        return NotImplemented
    lines, dx = Lines.of(y, dim), allocation.dense(*y.shape, dtype=y.dtype)
    _backward(lines.parts(), dy.contiguous(), y.contiguous(), dx, lines, logarithm)
    return dx


@implements(formulas.softmax, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 7)
@recorded
def softmax(x: Tensor, dim: int) -> Tensor:
    return _run_forward(x, dim, logarithm=False)


@implements(formulas.log_softmax, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 7)
@recorded
def log_softmax(x: Tensor, dim: int) -> Tensor:
    return _run_forward(x, dim, logarithm=True)


@implements(formulas.softmax_backward, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 7)
@recorded
def softmax_backward(dy: Tensor, y: Tensor, dim: int) -> Tensor:
    return _run_backward(dy, y, dim, logarithm=False)


@implements(formulas.log_softmax_backward, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 7)
@recorded
def log_softmax_backward(dy: Tensor, y: Tensor, dim: int) -> Tensor:
    return _run_backward(dy, y, dim, logarithm=True)

"""The matrix product inside our kernels, on operands that stay in the cache. No library call is that small.

The left operand is read in place, with any strides. The right one is first packed into panels of `PANEL` columns.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.prefetch import dequeue
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, copy_transposed, device_function, inlined, load, store

# A block of the result stays in registers: 6 rows by 4 vectors with AVX-512, and by 1 vector otherwise.
PANEL = LANES * (4 if simd.AVX512 else 1)
_DEPTH = 256  # this much of a panel serves every row before the next is touched


class Matrix(NamedTuple):
    """Element (i, j) is data[start + i * row_step + j * column_step]."""

    data: Any
    start: int
    row_step: int
    column_step: int


@inlined
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.data, matrix.start, matrix.column_step, matrix.row_step)


class Packed(NamedTuple):
    """Element (i, j) is data[start + j // PANEL * panel_step + i * PANEL + j % PANEL]."""

    data: Any
    start: int
    panel_step: int


def _register_block(rows: int, vectors: int) -> Any:
    @intrinsic
    def block(typer: Any, a: Any, b: Any, c: Any, places: Any, depth: Any, accumulate: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            a_at, row_step, depth_step, b_at, c_at, c_step, ahead, pace, queued, queued_pace = cgutils.unpack_tuple(
                builder, args[3]
            )
            index, floats = simd.index, context.get_value_type(simd.FLOATS)

            def vector_at(slot: int, start: Any, offset: int) -> Any:
                at = builder.add(start, index(offset))
                pointer = simd.address(context, builder, signature.args[slot], args[slot], at, index(LANES))
                return builder.bitcast(pointer, floats.as_pointer())

            def along(start: Any, count: Any, step: Any) -> Any:
                return builder.add(start, builder.mul(count, step))

            cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
            sums = {cell: cgutils.alloca_once_value(builder, floats(None)) for cell in cells}
            targets = {
                (row, vector): vector_at(2, along(c_at, index(row), c_step), vector * LANES) for row, vector in cells
            }
            for target in targets.values():
                simd.prefetch(builder, builder.ptrtoint(target, c_at.type))
            with cgutils.for_range(builder, args[4]) as loop:
                simd.prefetch(builder, along(ahead, loop.index, pace))
                simd.prefetch(builder, along(queued, loop.index, queued_pace))
                b_row, a_column = along(b_at, loop.index, index(PANEL)), along(a_at, loop.index, depth_step)
                right = [builder.load(vector_at(1, b_row, vector * LANES), align=4) for vector in range(vectors)]
                for row in range(rows):
                    left = simd.load_repeated(context, builder, a, args[0], along(a_column, index(row), row_step))
                    for vector in range(vectors):
                        terms = [left, right[vector], builder.load(sums[row, vector])]
                        builder.store(simd.call_llvm(builder, "fmuladd.v16f32", floats, terms), sums[row, vector])
            with builder.if_then(args[5]):
                for cell in cells:
                    builder.store(
                        builder.fadd(builder.load(sums[cell]), builder.load(targets[cell], align=4)), sums[cell]
                    )
            for cell in cells:
                builder.store(builder.load(sums[cell]), targets[cell], align=4)

        return types.void(a, b, c, types.UniTuple(types.intp, 10), types.intp, types.boolean), generate

    return block


def _strip(vectors: int) -> Any:
    six, four, two, one = (_register_block(rows, vectors) for rows in (6, 4, 2, 1))

    @device_function
    def strip(a: Matrix, b: Array, b_at: int, c: Matrix, rows: int, depth: int, accumulate: bool, queue: Array) -> None:
        # While it multiplies, a block prefetches what comes next of whichever is larger: b, or the sums in c.
        row, streams_c, per_step = 0, rows > 2 * depth and c.row_step == PANEL, (1 << 16) // depth + 1
        ahead = simd.address_of(b, b_at + depth * PANEL)
        end = simd.address_of(c.data, len(c.data)) if streams_c else simd.address_of(b, len(b))
        pace = 4 * PANEL * 8 // depth if streams_c else min(4 * PANEL // (rows // 6 + 1) + 1, 64)
        while row < rows:
            c_at, left = c.start + row * c.row_step, rows - row
            if streams_c:
                ahead = simd.address_of(c.data, c_at + 6 * PANEL)
            if ahead + depth * pace > end:  # what lies beyond may be another thread's
                ahead, pace = end - 1, 0
            queued, size = (ahead, 0) if queue is None else dequeue(queue)
            fetches = ahead, pace, queued, size * per_step >> 16
            here = (a.start + row * a.row_step, a.row_step, a.column_step, b_at, c_at, c.row_step, *fetches)
            ahead += depth * pace
            if left > 8 or 6 <= left <= 7:  # eight rows go as four and four
                six(a.data, b, c.data, here, depth, accumulate)
                row += 6
            elif left >= 4:
                four(a.data, b, c.data, here, depth, accumulate)
                row += 4
            elif left >= 2:
                two(a.data, b, c.data, here, depth, accumulate)
                row += 2
            else:
                one(a.data, b, c.data, here, depth, accumulate)
                row += 1

    return strip


_narrow = _strip(1)
_half, _whole = (_strip(2), _strip(4)) if simd.AVX512 else (_narrow, _narrow)


@device_function
def multiply(
    a: Matrix, b: Packed, c: Matrix, rows: int, depth: int, columns: int, accumulate: bool, queue: Array = None
) -> None:
    """c = a @ b, or c += a @ b. The rows of c are contiguous, with space for `columns` rounded up to whole vectors."""
    column = 0
    while column < columns:
        left = columns - column
        width = PANEL if left > PANEL - LANES else 2 * LANES if left > LANES else LANES
        target = Matrix(c.data, c.start + column, c.row_step, 1)
        for done in range(0, depth, _DEPTH):
            source = Matrix(a.data, a.start + done * a.column_step, a.row_step, a.column_step)
            b_at = b.start + column // PANEL * b.panel_step + done * PANEL + column % PANEL
            arguments = (source, b.data, b_at, target, rows, min(depth - done, _DEPTH), accumulate or done > 0, queue)
            if width == PANEL:
                _whole(*arguments)
            elif width > LANES:
                _half(*arguments)
            else:
                _narrow(*arguments)
        column += width


@device_function
def pack(b: Matrix, depth: int, columns: int, buffer: Array) -> Packed:
    """One of b's two steps must be 1. `buffer` needs `packed_size(depth, columns)` elements."""
    if b.column_step == 1:
        for row in range(depth):
            for column in range(0, columns, LANES):
                at = (column // PANEL * depth + row) * PANEL + column % PANEL
                store(buffer, at, LANES, load(b.data, b.start + row * b.row_step + column, columns - column))
    else:
        for column in range(0, columns, LANES):
            for row in range(0, depth, LANES):
                at = (column // PANEL * depth + row) * PANEL + column % PANEL
                source = b.start + column * b.column_step + row
                read, written = (columns - column, depth - row), (depth - row, LANES)
                copy_transposed(b.data, source, b.column_step, read, written, buffer, at, PANEL)
    return Packed(buffer, 0, depth * PANEL)


@device_function
def copy_rows(source: Matrix, target: Matrix, rows: int, columns: int, factor: float) -> None:
    """target = factor * source, for contiguous rows."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            value = load(source.data, source.start + row * source.row_step + column, columns - column)
            store(target.data, target.start + row * target.row_step + column, columns - column, factor * value)


def packed_size(depth: int, columns: int) -> int:
    return depth * -(-columns // PANEL) * PANEL


def row_length(columns: int) -> int:
    """For a scratch matrix: whole vectors, and an odd number of them, so that its rows spread over the cache."""
    return (-(-columns // LANES) | 1) * LANES


def scratch_matrix(rows: int, columns: int) -> Matrix:
    return Matrix(Scratch(rows * row_length(columns)), 0, row_length(columns), 1)

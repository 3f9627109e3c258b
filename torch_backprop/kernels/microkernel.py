"""The matrix product inside Winograd convolution, whose operands never leave the cache. No library call is that small."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torch_backprop.kernels import simd
from torch_backprop.kernels.simd import LANES, Array, device_function

# A block of the result stays in registers: 6 rows by 4 vectors with AVX-512, and by 1 vector otherwise.
PANEL = LANES * (4 if simd.AVX512 else 1)


def _register_block(rows: int, vectors: int) -> Any:
    @intrinsic
    def block(typer: Any, a: Any, b: Any, c: Any, places: Any, depth: Any, accumulate: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            a_at, row_step, depth_step, b_at, c_at = cgutils.unpack_tuple(builder, args[3])
            index, floats = simd.index, context.get_value_type(simd.FLOATS)

            def vector_at(slot: int, start: Any, offset: int) -> Any:
                at = builder.add(start, index(offset))
                pointer = simd.address(context, builder, signature.args[slot], args[slot], at, index(LANES))
                return builder.bitcast(pointer, floats.as_pointer())

            cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
            sums = {cell: cgutils.alloca_once_value(builder, floats(None)) for cell in cells}
            with cgutils.for_range(builder, args[4]) as loop:
                b_row = builder.add(b_at, builder.mul(loop.index, index(PANEL)))
                a_column = builder.add(a_at, builder.mul(loop.index, depth_step))
                right = [builder.load(vector_at(1, b_row, vector * LANES), align=4) for vector in range(vectors)]
                for row in range(rows):
                    at = builder.add(a_column, builder.mul(index(row), row_step))
                    left = simd.broadcast(
                        builder, builder.load(simd.address(context, builder, a, args[0], at, index(1)))
                    )
                    for vector in range(vectors):
                        terms = [left, right[vector], builder.load(sums[row, vector])]
                        builder.store(simd.call_llvm(builder, "fmuladd.v16f32", floats, terms), sums[row, vector])
            targets = {(row, vector): vector_at(2, c_at, row * PANEL + vector * LANES) for row, vector in cells}
            with builder.if_then(args[5]):
                for cell in cells:
                    builder.store(
                        builder.fadd(builder.load(sums[cell]), builder.load(targets[cell], align=4)), sums[cell]
                    )
            for cell in cells:
                builder.store(builder.load(sums[cell]), targets[cell], align=4)

        return types.void(a, b, c, types.UniTuple(types.intp, 5), types.intp, types.boolean), generate

    return block


def _strip(vectors: int) -> Any:
    six, four, two = (_register_block(rows, vectors) for rows in (6, 4, 2))

    @device_function
    def strip(a: Array, b: Array, c: Array, places: Any, rows: int, depth: int, accumulate: bool) -> None:
        a_at, row_step, depth_step, b_at, c_at = places
        row = 0
        while row < rows:
            here, left = (a_at + row * row_step, row_step, depth_step, b_at, c_at + row * PANEL), rows - row
            if left > 8 or 4 < left <= 6:  # eight rows go as four and four
                six(a, b, c, here, depth, accumulate)
                row += 6
            elif left > 2:
                four(a, b, c, here, depth, accumulate)
                row += 4
            else:
                two(a, b, c, here, depth, accumulate)
                row += 2

    return strip


_HALF = max(PANEL // 2, LANES)
_narrow = _strip(1)
_half, _whole = (_strip(2), _strip(4)) if simd.AVX512 else (_narrow, _narrow)


@device_function
def multiply(a: Array, b: Array, c: Array, places: Any, rows: int, depth: int, columns: int, accumulate: bool) -> None:
    """c = a @ b, or c += a @ b, with `rows` rounded up to an even number and `columns` to whole vectors.

    `places` is (start of a, its step between rows, its step along the depth, start of b, start of c). The rows of b and
    c are `PANEL` apart.
    """
    a_at, row_step, depth_step, b_at, c_at = places
    if columns > PANEL - LANES:
        _whole(a, b, c, places, rows, depth, accumulate)
        return
    done = 0
    if columns > LANES:
        _half(a, b, c, places, rows, depth, accumulate)
        done = _HALF
    if columns > done:
        _narrow(a, b, c, (a_at, row_step, depth_step, b_at + done, c_at + done), rows, depth, accumulate)

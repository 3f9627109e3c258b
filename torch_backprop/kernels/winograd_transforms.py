"""The linear maps of Winograd's F(4x4, 3x3).

A 4x4 tile of a 3x3 convolution takes 144 multiplications directly, and 36 as

    y = A' [(G w G') * (B' x B)] A

where x is the 6x6 patch under the tile, ' is the transpose and * is elementwise. The formula is linear in w, so

    dw = G' [(A dy A') * (B' x B)] G.

The matrices evaluate and interpolate polynomials at 0, P, -P, Q, -Q and infinity. The usual P = 1, Q = 2 would double
the rounding error.
"""

import functools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torch_backprop.kernels import simd
from torch_backprop.kernels.simd import LANES, Array, Vector, device_function, inlined

P, Q = 0.625, 1.5
PP, QQ = P * P, Q * Q
_AT_0, _AT_P, _AT_Q = 1 / (PP * QQ), 1 / (2 * PP * (PP - QQ)), 1 / (2 * QQ * (QQ - PP))

Vectors = tuple[Vector, ...]


def _b_transposed(x0: Vector, x1: Vector, x2: Vector, x3: Vector, x4: Vector, x5: Vector) -> Vectors:
    even_p, odd_p, even_q, odd_q = x4 - QQ * x2, x3 - QQ * x1, x4 - PP * x2, x3 - PP * x1
    first, last = x4 - (PP + QQ) * x2 + PP * QQ * x0, x5 - (PP + QQ) * x3 + PP * QQ * x1
    return first, even_p + P * odd_p, even_p - P * odd_p, even_q + Q * odd_q, even_q - Q * odd_q, last


def _g(w0: Vector, w1: Vector, w2: Vector) -> Vectors:
    even_p, odd_p = _AT_P * w0 + _AT_P * PP * w2, _AT_P * P * w1
    even_q, odd_q = _AT_Q * w0 + _AT_Q * QQ * w2, _AT_Q * Q * w1
    return _AT_0 * w0, even_p + odd_p, even_p - odd_p, even_q + odd_q, even_q - odd_q, w2


def _g_transposed(m0: Vector, m1: Vector, m2: Vector, m3: Vector, m4: Vector, m5: Vector) -> Vectors:
    even_p, even_q = _AT_P * (m1 + m2), _AT_Q * (m3 + m4)
    return _AT_0 * m0 + even_p + even_q, _AT_P * P * (m1 - m2) + _AT_Q * Q * (m3 - m4), m5 + PP * even_p + QQ * even_q


def _a(y0: Vector, y1: Vector, y2: Vector, y3: Vector) -> Vectors:
    even_p, odd_p, even_q, odd_q = y0 + PP * y2, y1 + PP * y3, y0 + QQ * y2, y1 + QQ * y3
    return y0, even_p + P * odd_p, even_p - P * odd_p, even_q + Q * odd_q, even_q - Q * odd_q, y3


def _a_transposed(m0: Vector, m1: Vector, m2: Vector, m3: Vector, m4: Vector, m5: Vector) -> Vectors:
    even_p, odd_p, even_q, odd_q = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + even_p + even_q, P * odd_p + Q * odd_q, PP * even_p + QQ * even_q, m5 + P * PP * odd_p + Q * QQ * odd_q


def _on_both_sides(matrix: Any, inputs: int, outputs: int) -> Any:
    """Apply a matrix to the columns, then the rows, of a square of vectors at (start, row step, column step)."""
    times, place_type = inlined(matrix), types.UniTuple(types.intp, 3)
    recovers = outputs < inputs
    line_in, line_out = types.UniTuple(simd.FLOATS, inputs), types.UniTuple(simd.FLOATS, outputs)

    @intrinsic
    def unrolled(typer: Any, source: Any, source_place: Any, target: Any, target_place: Any, shift: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def cell(slot: int, row: int, column: int) -> Any:
                start, row_step, column_step = cgutils.unpack_tuple(builder, args[slot + 1])
                offset = builder.add(
                    builder.mul(row_step, simd.index(row)), builder.mul(column_step, simd.index(column))
                )
                return context, builder, signature.args[slot], args[slot], builder.add(start, offset), simd.index(LANES)

            def transform(vectors: list[Any]) -> Any:
                call = types.Dispatcher(times).get_call_type(context.typing_context, tuple(line_in), {})
                result = context.get_function(types.Dispatcher(times), call)(builder, vectors)
                return cgutils.unpack_tuple(builder, result, len(line_out))

            columns = [transform([simd.load_floats(*cell(0, i, j)) for i in range(inputs)]) for j in range(inputs)]
            totals = []
            for i in range(outputs):
                row = transform([column[i] for column in columns])
                row = [builder.fadd(vector, args[4]) for vector in row] if recovers else row
                for j, vector in enumerate(row):
                    simd.store_floats(*(*cell(2, i, j), vector))
                totals.append(functools.reduce(builder.fadd, row))
            return functools.reduce(builder.fadd, totals)

        return simd.FLOATS(source, place_type, target, place_type, shift), generate

    @device_function
    def transform_square(source: Array, source_place: Any, target: Array, target_place: Any) -> None:
        unrolled(source, source_place, target, target_place, 0)

    @device_function
    def recover_square(source: Array, source_place: Any, target: Array, target_place: Any, shift: Vector) -> Vector:
        """Also adds `shift`, and returns the sum of the results, which is finite only if they all are."""
        return unrolled(source, source_place, target, target_place, shift)

    return recover_square if recovers else transform_square


transform_patch = _on_both_sides(_b_transposed, 6, 6)
transform_filter = _on_both_sides(_g, 3, 6)
transform_gradient = _on_both_sides(_a, 4, 6)
recover_tile = _on_both_sides(_a_transposed, 6, 4)
recover_filter = _on_both_sides(_g_transposed, 6, 3)

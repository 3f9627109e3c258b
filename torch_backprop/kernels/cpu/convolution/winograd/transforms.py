"""The linear maps of Winograd convolution.

A 4x4 tile of a 3x3 convolution takes 144 multiplications directly, and a 2x2 tile of a 5x5 one 100. Both take 36 as

    y = A' [(G w G') * (B' x B)] A

where x is the 6x6 patch under the tile, ' is the transpose and * is elementwise. The formula is linear in w, so

    dw = G' [(A dy A') * (B' x B)] G.

A and G evaluate a polynomial at 0, P, -P, Q, -Q and infinity, and B interpolates. The usual P = 1, Q = 2 would double
the rounding error.

With stride 2, even and odd taps read even and odd pixels, so along each axis there are two filters of one or two taps.
Two taps are three with the first at zero, which needs five points for four outputs. One tap needs no transform. A tile
then takes 81 multiplications for 144, or with 4x4 filters, 100 for 256.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, Vector, device_function

P, Q = 0.625, 1.5
PP, QQ = P * P, Q * Q
_AT_P, _AT_Q = 1 / (2 * PP * (PP - QQ)), 1 / (2 * QQ * (QQ - PP))
_SCALES = (1 / (PP * QQ), _AT_P, _AT_P, _AT_Q, _AT_Q, 1.0)  # G's rows are A's times these


class _Term:
    """A vector in the code that is being generated."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _combined(self, name: str, other: Any) -> "_Term":
        return _Term(self.builder, getattr(self.builder, name)(self.value, other, flags=("contract",)))

    def __add__(self, other: "_Term") -> "_Term":
        return self._combined("fadd", other.value)

    def __sub__(self, other: "_Term") -> "_Term":
        return self._combined("fsub", other.value)

    def size(self) -> "_Term":
        return _Term(self.builder, simd.call_llvm(self.builder, f"fabs.v{LANES}f32", self.value.type, [self.value]))

    def __rmul__(self, factor: float) -> "_Term":
        return self if factor == 1 else self._combined("fmul", self.value.type([factor] * LANES))


Terms = Sequence[_Term]


def _total(terms: Any) -> _Term:
    return functools.reduce(operator.add, terms)


def _b_transposed(x: Terms) -> Terms:
    even_p, odd_p, even_q, odd_q = x[4] - QQ * x[2], x[3] - QQ * x[1], x[4] - PP * x[2], x[3] - PP * x[1]
    first, last = x[4] - (PP + QQ) * x[2] + PP * QQ * x[0], x[5] - (PP + QQ) * x[3] + PP * QQ * x[1]
    return first, even_p + P * odd_p, even_p - P * odd_p, even_q + Q * odd_q, even_q - Q * odd_q, last


def _a(y: Terms) -> Terms:
    values = [y[0]]
    for point in (P, Q):
        even, odd = (_total(point ** (2 * power) * each for power, each in enumerate(y[start::2])) for start in (0, 1))
        values += even + point * odd, even - point * odd
    return *values, y[-1]


def _a_transposed(m: Terms, count: int) -> Terms:
    pairs = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    ends = {0: [m[0]], count - 1: [m[5]]}
    return [_total([*ends.get(k, []), P**k * pairs[k % 2][0], Q**k * pairs[k % 2][1]]) for k in range(count)]


def _scaled(m: Terms) -> Terms:
    return [scale * each for scale, each in zip(_SCALES, m, strict=True)]


def _g(w: Terms) -> Terms:
    return _scaled(_a(w))


def _g_transposed(m: Terms, taps: int) -> Terms:
    return _a_transposed(_scaled(m), taps)


def _after_zero(terms: Terms) -> Terms:
    return _Term(terms[0].builder, terms[0].value.type([-0.0] * LANES)), *terms


class _Phase(NamedTuple):
    """The maps along one axis, for the even or the odd taps of a strided filter."""

    points: int
    patch: Callable[[Terms], Terms]
    filter: Callable[[Terms], Terms]
    gradient: Callable[[Terms], Terms]
    recover_tile: Callable[[Terms], Terms]
    recover_filter: Callable[[Terms], Terms]


_ONE_TAP = _Phase(4, *[tuple] * 5)
_TWO_TAPS = _Phase(
    5,
    lambda x: _b_transposed(_after_zero(x))[1:],
    lambda w: _g(_after_zero(w))[1:],
    lambda dy: _a(dy)[1:],
    lambda m: _a_transposed(_after_zero(m), 4),
    lambda m: _g_transposed(_after_zero(m), 3)[1:],
)


def _interleaved(even: Terms, odd: Terms) -> Terms:
    return [(even, odd)[place % 2][place // 2] for place in range(len(even) + len(odd))]


_PLACE = types.UniTuple(types.intp, 3)


def _cell(context: Any, builder: Any, kind: Any, array: Any, place: Any, row: int, column: int) -> Any:
    """A pointer to a whole vector."""
    start, row_step, column_step = cgutils.unpack_tuple(builder, place)
    offset = builder.add(builder.mul(row_step, simd.index(row)), builder.mul(column_step, simd.index(column)))
    pointer = simd.address(context, builder, kind, array, builder.add(start, offset), simd.index(LANES))
    return builder.bitcast(pointer, context.get_value_type(simd.FLOATS).as_pointer())


def _on_both_sides(matrix: Callable[[Terms], Terms], inputs: int, recovers: bool = False) -> Any:
    """Apply a matrix to the columns, then the rows, of a square of vectors at (start, row step, column step)."""

    @intrinsic
    def unrolled(typer: Any, source: Any, source_place: Any, target: Any, target_place: Any, shift: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def cell(slot: int, row: int, column: int) -> Any:
                return _cell(context, builder, signature.args[slot], args[slot], args[slot + 1], row, column)

            columns = [
                matrix([_Term(builder, builder.load(cell(0, i, j), align=4)) for i in range(inputs)])
                for j in range(inputs)
            ]
            totals = []
            for i, line in enumerate(zip(*columns, strict=True)):
                row = matrix(line)
                totals.append(_total([term.size() for term in row]))
                row = [term + _Term(builder, args[4]) for term in row] if recovers else row
                for j, term in enumerate(row):
                    builder.store(term.value, cell(2, i, j), align=4)
            return _total(totals).value

        return simd.FLOATS(source, _PLACE, target, _PLACE, shift), generate

    @device_function
    def transform_square(source: Array, source_place: Any, target: Array, target_place: Any) -> None:
        unrolled(source, source_place, target, target_place, 0)

    @device_function
    def recover_square(source: Array, source_place: Any, target: Array, target_place: Any, shift: Vector) -> Vector:
        """Also adds `shift`, and returns the sum of the results' sizes before that."""
        return unrolled(source, source_place, target, target_place, shift)

    return recover_square if recovers else transform_square


class Algorithm(NamedTuple):
    """Its sizes are along one axis. With stride 1, a transposed convolution needs no algorithm of its own."""

    taps: int
    stride: int = 1
    transposed: bool = False

    @property
    def points(self) -> int:
        return 6 if self.stride == 1 else 6 + self.taps

    @property
    def filter_points(self) -> int:
        """A single tap is the same at all its points, which come last."""
        return 6 if self.taps == 3 else self.points

    @property
    def tile(self) -> int:
        return 7 - self.taps if self.stride == 1 else 8 if self.transposed else 4

    @property
    def advance(self) -> int:
        """From one patch to the next."""
        return 4 if self.transposed else self.tile * self.stride

    @property
    def patch(self) -> int:
        return 2 + self.taps if self.transposed else self.points


class Transforms(NamedTuple):
    patch: Any
    filter: Any
    gradient: Any
    recover_tile: Any
    recover_filter: Any
    filter_noise: Any = None


def _strided(taps: int, transposed: bool) -> Transforms:
    even, odd = _TWO_TAPS, _ONE_TAP if taps == 3 else _TWO_TAPS

    def patch(x: Terms) -> Terms:
        first, second = (x[:5], x[taps - 3 :][: odd.points]) if transposed else (x[::2], x[1::2])
        return *even.patch(first), *odd.patch(second)

    def recover_tile(m: Terms) -> Terms:
        first, second = even.recover_tile(m[:5]), odd.recover_tile(m[5:])
        if transposed:  # each half of the filter gives half of the pixels
            return _interleaved(second, first) if taps == 3 else _interleaved(first, second)
        return [one + other for one, other in zip(first, second, strict=True)]

    return Transforms(
        patch,
        lambda w: (*even.filter(w[::2]), *odd.filter(w[1::2])),
        lambda dy: (*even.gradient(dy), *odd.gradient(dy)),
        recover_tile,
        lambda m: _interleaved(even.recover_filter(m[:5]), odd.recover_filter(m[5:])),
    )


def _largest_factors(taps: int, stride: int) -> list[float]:
    """For each point, the most that it is multiplied by as a filter is recovered."""
    powers = (1, 1, 1, *[Q ** (taps - 1 if stride == 1 else 2)] * 2, 1)
    factors = [abs(scale) * power for scale, power in zip(_SCALES, powers, strict=True)]
    return factors if stride == 1 else [*factors[1:], *([1.0] if taps == 3 else factors[1:])]


def _weighted_sizes(factors: list[float]) -> Any:
    """The sum of |m| over a square of vectors, each times the factors of its row and its column."""

    @intrinsic
    def weighted_sizes(typer: Any, source: Any, place: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def size(row: int, column: int) -> _Term:
                return _Term(
                    builder, builder.load(_cell(context, builder, source, args[0], args[1], row, column), align=4)
                ).size()

            lines = (_total(across * size(i, j) for j, across in enumerate(factors)) for i in range(len(factors)))
            return _total(down * line for down, line in zip(factors, lines, strict=True)).value

        return simd.FLOATS(source, _PLACE), generate

    return weighted_sizes


def transforms(algorithm: Algorithm) -> Transforms:
    taps, stride, transposed = algorithm
    if stride == 1:
        recoveries = (lambda m: _a_transposed(m, algorithm.tile)), (lambda m: _g_transposed(m, taps))
        maps = Transforms(_b_transposed, _g, _a, *recoveries)
    else:
        maps = _strided(taps, transposed)
    return Transforms(
        _on_both_sides(maps.patch, algorithm.patch),
        _on_both_sides(maps.filter, taps),
        _on_both_sides(maps.gradient, algorithm.tile),
        _on_both_sides(maps.recover_tile, algorithm.points, recovers=True),
        _on_both_sides(maps.recover_filter, algorithm.filter_points, recovers=True),
        _weighted_sizes(_largest_factors(taps, stride)),
    )

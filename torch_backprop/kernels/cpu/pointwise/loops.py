"""The loops that run a compiled formula over its operands, in one pass and with no temporaries."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torch_backprop.kernels.cpu.pointwise.producers import requested
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.launch import ceil_div, share
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, fill, inlined

# How an operand fills a vector.
MOVING, CONSTANT, BITS, POSITIONS, FLOAT, INTEGER = "mcbpfi"
_VECTOR_TYPES = {BITS: simd.MASK, POSITIONS: simd.INTS, INTEGER: simd.INTS}

_RUN = 32  # vectors added in float32 before they join a float64 total


class Grid(NamedTuple):
    outer: int
    middle: int
    inner: int


class Strided(NamedTuple):
    data: Any
    outer_step: int
    middle_step: int


def _load_bits(context: Any, builder: Any, kind: Any, words: Any, at: Any) -> Any:
    """A vector of bits from any position, which may lie across two words."""
    one, first = simd.index(1), builder.udiv(at, simd.index(LANES))
    more = builder.icmp_signed("<", builder.add(first, one), context.make_array(kind)(context, builder, words).nitems)
    low, high = (
        builder.zext(builder.load(simd.address(context, builder, kind, words, word, one)), at.type)
        for word in (first, builder.add(first, builder.zext(more, at.type)))
    )
    bits = builder.lshr(builder.or_(low, builder.shl(high, simd.index(LANES))), builder.urem(at, simd.index(LANES)))
    return builder.bitcast(builder.trunc(bits, context.get_data_type(kind.dtype)), context.get_value_type(simd.MASK))


def _fetcher(kinds: str) -> Any:
    vector_types = [_VECTOR_TYPES.get(kind, simd.FLOATS) for kind in kinds]

    @intrinsic
    def fetch(typer: Any, operands: Any, cell: Any, at: Any, count: Any) -> Any:
        """One vector of each operand. `cell` is the three loops' counters, and `at` the position in the result."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = args[0]
            (outer, middle, inner) = cgutils.unpack_tuple(builder, args[1])
            at = args[2]
            count = args[3]

            def vector(kind: str, operand_type: Any, operand: Any, vector_type: Any) -> Any:
                if kind in (MOVING, CONSTANT):
                    data, outer_step, middle_step = cgutils.unpack_tuple(builder, operand, 3)
                    row = builder.add(builder.mul(outer, outer_step), builder.mul(middle, middle_step))
                    if kind == MOVING:
                        return simd.load_floats(context, builder, operand_type[0], data, builder.add(row, inner), count)
                    return simd.load_repeated(context, builder, operand_type[0], data, row)
                if kind == BITS:
                    return _load_bits(context, builder, operand_type, operand, at)
                if kind == POSITIONS:
                    first = simd.converted(context, builder, at, types.intp, simd.INTS)
                    return builder.add(first, simd.lane_numbers(range(LANES)))
                return simd.converted(context, builder, operand, operand_type, vector_type)

            vectors = [
                vector(kind, operands[slot], builder.extract_value(values, slot), vector_types[slot])
                for slot, kind in enumerate(kinds)
            ]
            return context.make_tuple(builder, signature.return_type, vectors)

        return types.Tuple(vector_types)(operands, types.UniTuple(types.intp, 3), types.intp, types.intp), generate

    return fetch


@intrinsic
def _put(typer: Any, outs: Any, at: Any, count: Any, results: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at, count = args[1:3]
        for (out, out_type), (value, kind) in zip(
            simd.each_of(builder, outs, args[0]), simd.each_of(builder, results, args[3]), strict=True
        ):
            if kind == simd.MASK:
                word = simd.address(context, builder, out_type, out, builder.udiv(at, simd.index(LANES)), simd.index(1))
                bits = builder.and_(value, simd.lanes_below(builder, count))
                builder.store(builder.bitcast(bits, context.get_data_type(out_type.dtype)), word)
            else:
                floats = simd.converted(context, builder, value, kind, simd.FLOATS)
                simd.store_floats(context, builder, out_type, out, at, count, floats)

    return types.void(outs, types.intp, types.intp, results), generate


@intrinsic
def _zeros(typer: Any, like: Any) -> Any:
    kind = types.UniTuple(simd.FLOATS, len(like))
    return kind(like), lambda context, builder, signature, args: context.get_constant_null(kind)


@intrinsic
def _plus(typer: Any, sums: Any, results: Any, count: Any) -> Any:
    """Add the first `count` lanes of each result to its sum."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(simd.each_of(builder, sums, args[0]), simd.each_of(builder, results, args[1]), strict=True)
        lanes = simd.lanes_below(builder, args[2])
        added = [builder.select(lanes, builder.fadd(old, value), old) for (old, _), (value, _) in pairs]
        return context.make_tuple(builder, sums, added)

    return sums(sums, results, types.intp), generate


def _flusher(across_lanes: bool) -> Any:
    @intrinsic
    def flush(typer: Any, totals: Any, at: Any, size: Any, count: Any, sums: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            for result, (vector, _) in enumerate(simd.each_of(builder, sums, args[4])):
                start = builder.add(args[1], builder.mul(args[2], simd.index(result)))
                if across_lanes:
                    cell = simd.address(context, builder, totals, args[0], start, simd.index(1))
                    old = builder.load(cell)
                    builder.store(builder.fadd(old, builder.fpext(simd.sum_of_lanes(builder, vector), old.type)), cell)
                else:
                    place = context, builder, totals, args[0], start, args[3]
                    old = simd.load_lanes(*place)
                    simd.store_lanes(*place, builder.fadd(old, builder.fpext(vector, old.type)))

        return types.void(totals, *[types.intp] * 3, sums), generate

    return flush


# Both add a tuple of vectors to float64 totals that lie `size` apart.
_add_across_lanes, add_by_lane = _flusher(True), _flusher(False)


@inlined
def _my_cells(grid: Grid, part: int, parts: int) -> tuple[int, int, int, int]:
    """The rows, and the columns of them, that this thread sums."""
    rows = grid.outer * grid.middle
    if rows >= 4 * parts:
        top, bottom = share(rows, part, parts)
        return top, bottom, 0, grid.inner
    left, right = share(ceil_div(grid.inner, LANES), part, parts)
    return 0, rows, left * LANES, min(right * LANES, grid.inner)


@inlined
def _next_row(grid: Grid, outer: int, middle: int, rows: int) -> tuple[int, int]:
    return (outer, middle + rows) if middle + rows < grid.middle else (outer + 1, 0)


def loops(formula: Any, kinds: str) -> dict[str, Callable[..., None]]:
    """In the sums, `each` is a tuple as long as the results, and `size` is how many totals each result has."""
    fetch = _fetcher(kinds)

    @inlined
    def run(grid: Grid, operands: Any, outs: Any, at: int, stop: int, shift: int) -> None:
        """Element `at` goes to `at + shift`."""
        row, left = at // grid.inner, at % grid.inner
        outer, middle = row // grid.middle, row % grid.middle
        while at < stop:
            right, origin = min(grid.inner, left + stop - at), at - left
            for inner in range(left, right, LANES):
                vectors = fetch(operands, (outer, middle, inner), origin + inner, right - inner)
                _put(outs, origin + inner + shift, right - inner, formula(*vectors))
            at, left = origin + right, 0
            outer, middle = _next_row(grid, outer, middle, 1)

    def evaluate(part: int, parts: int, grid: Grid, operands: Any, outs: Any) -> None:
        elements = grid.outer * grid.middle * grid.inner
        first, last = share(ceil_div(elements, LANES), part, parts)
        run(grid, operands, outs, first * LANES, min(last * LANES, elements), 0)

    def produce(request: int, parts: int, grid: Grid, operands: Any, like: Array) -> None:
        (start, count, runs, step, out_step), out = requested(request, like)
        for number in range(runs):
            at = start + number * step
            run(grid, operands, (out,), at, at + count, number * out_step - at)

    def sum_rows(
        part: int, parts: int, grid: Grid, operands: Any, totals: Array, each: Any, size: int, steps: tuple[int, int]
    ) -> None:
        fill(totals, 0.0)
        top, bottom, left, right = _my_cells(grid, part, parts)
        outer, middle = top // grid.middle, top % grid.middle
        for row in range(top, bottom):
            for start in range(left, right, _RUN * LANES):
                sums = _zeros(each)
                for inner in range(start, min(start + _RUN * LANES, right), LANES):
                    vectors = fetch(operands, (outer, middle, inner), row * grid.inner + inner, right - inner)
                    sums = _plus(sums, formula(*vectors), right - inner)
                _add_across_lanes(totals, outer * steps[0] + middle * steps[1], size, 1, sums)
            outer, middle = _next_row(grid, outer, middle, 1)

    def sum_columns(
        part: int, parts: int, grid: Grid, operands: Any, totals: Array, each: Any, size: int, steps: tuple[int, int]
    ) -> None:
        fill(totals, 0.0)
        row, bottom, left, right = _my_cells(grid, part, parts)
        outer, middle = row // grid.middle, row % grid.middle
        while row < bottom:
            rows = 1 if steps[1] else min(_RUN // 4, grid.middle - middle, bottom - row)  # these share their totals
            for inner in range(left, right, LANES):
                sums = _zeros(each)
                for step in range(rows):
                    vectors = fetch(
                        operands, (outer, middle + step, inner), (row + step) * grid.inner + inner, right - inner
                    )
                    sums = _plus(sums, formula(*vectors), LANES)
                add_by_lane(totals, outer * steps[0] + middle * steps[1] + inner, size, right - inner, sums)
            row += rows
            outer, middle = _next_row(grid, outer, middle, rows)

    return {loop.__name__: loop for loop in (evaluate, produce, sum_rows, sum_columns)}

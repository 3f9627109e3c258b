"""Running a compiled formula over tensors, in one pass and with no temporaries.

Memory is seen as rows by columns. An operand is full-size, or has one value per row (a channel's mean in NCHW), or one
per column (the same in channels-last), or is a number.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core.errors import NumbaError
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.core.layout import Layout, layout_like
from torch_backprop.core.packing import Packed, padded_count
from torch_backprop.kernels import memory, simd
from torch_backprop.kernels.compiler import Vectorised
from torch_backprop.kernels.formulas import Positions
from torch_backprop.kernels.runtime import Kernel, PerThread, Written, ceil_div, parts_for, share
from torch_backprop.kernels.simd import LANES, Array, inlined

FULL, PER_ROW, PER_COLUMN, BITS, POSITIONS, FLOAT, INTEGER = "frcbpxi"

_SUM_RUN = 32  # vectors added in float32 before they join a float64 total


class Grid(NamedTuple):
    rows: int
    columns: int
    period: int  # per-row operands repeat after this many rows


def _fetcher(kinds: str) -> Any:
    """Code that loads one vector of each operand."""
    vector_types = [
        {BITS: simd.MASK, POSITIONS: simd.INTS, INTEGER: simd.INTS}.get(kind, simd.FLOATS) for kind in kinds
    ]

    @intrinsic
    def fetch(typer: Any, operands: Any, at: Any, channel: Any, column: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values, at, channel, column, count = args

            def element(array_type: Any, array: Any, index: Any) -> Any:
                return simd.address(context, builder, array_type, array, index, simd.index(1))

            def vector(kind: str, operand_type: Any, operand: Any, vector_type: Any) -> Any:
                if kind in (FULL, PER_COLUMN):
                    return simd.load_floats(
                        context, builder, operand_type, operand, at if kind == FULL else column, count
                    )
                if kind == PER_ROW:
                    return simd.broadcast(builder, builder.load(element(operand_type, operand, channel)))
                if kind == BITS:
                    bits = builder.load(element(operand_type, operand, builder.udiv(at, simd.index(LANES))))
                    return builder.bitcast(bits, context.get_value_type(simd.MASK))
                if kind == POSITIONS:
                    return builder.add(
                        simd.converted(context, builder, at, types.intp, simd.INTS), simd.lane_numbers(range(LANES))
                    )
                return simd.converted(context, builder, operand, operand_type, vector_type)

            vectors = [
                vector(kind, operands[slot], builder.extract_value(values, slot), vector_types[slot])
                for slot, kind in enumerate(kinds)
            ]
            return context.make_tuple(builder, signature.return_type, vectors)

        return types.Tuple(vector_types)(operands, *[types.intp] * 4), generate

    return fetch


@inlined
def _my_cells(grid: Grid, part: int, parts: int) -> tuple[int, int, int, int]:
    """This thread's first and last row, and first and last column."""
    if grid.rows >= 4 * parts:
        top, bottom = share(grid.rows, part, parts)
        return top, bottom, 0, grid.columns
    left, right = share(ceil_div(grid.columns, LANES), part, parts)
    return 0, grid.rows, left * LANES, min(right * LANES, grid.columns)


def _loops(formula: Any, fetch: Any) -> dict[str, Callable[..., None]]:
    def evaluate(part: int, parts: int, out: Array, grid: Grid, operands: Any) -> None:
        top, bottom, left, right = _my_cells(grid, part, parts)
        channel = top % grid.period
        for row in range(top, bottom):
            for column in range(left, right, LANES):
                at, count = row * grid.columns + column, right - column
                simd.store(out, at, count, formula(*fetch(operands, at, channel, column, count)))
            channel = channel + 1 if channel + 1 < grid.period else 0

    def test(part: int, parts: int, out: Array, grid: Grid, operands: Any) -> None:
        _, _, left, right = _my_cells(grid, part, parts)
        for at in range(left, right, LANES):
            mask = formula(*fetch(operands, at, 0, at, right - at))
            out[at >> 4] = simd.mask_bits(mask & simd.first_lanes(right - at))

    def sum_rows(part: int, parts: int, totals: Array, grid: Grid, operands: Any) -> None:
        top, bottom, left, right = _my_cells(grid, part, parts)
        channel = top % grid.period
        for row in range(top, bottom):
            for start in range(left, right, _SUM_RUN * LANES):
                total = simd.splat(0.0)
                for column in range(start, min(start + _SUM_RUN * LANES, right), LANES):
                    values = formula(*fetch(operands, row * grid.columns + column, channel, column, right - column))
                    total += simd.where(simd.first_lanes(right - column), values, 0.0)
                totals[channel] += simd.lane_sum(total)
            channel = channel + 1 if channel + 1 < grid.period else 0

    def sum_columns(part: int, parts: int, totals: Array, grid: Grid, operands: Any) -> None:
        top, bottom, left, right = _my_cells(grid, part, parts)
        for start in range(top, bottom, _SUM_RUN // 2):
            for column in range(left, right, LANES):
                total, channel = simd.splat(0.0), start % grid.period
                for row in range(start, min(start + _SUM_RUN // 2, bottom)):
                    total += formula(*fetch(operands, row * grid.columns + column, channel, column, right - column))
                    channel = channel + 1 if channel + 1 < grid.period else 0
                simd.add_to_doubles(totals, column, right - column, total)

    return {loop.__name__: loop for loop in (evaluate, test, sum_rows, sum_columns)}


_kernels: dict[tuple[Any, str, str], tuple[Vectorised, Kernel] | None] = {}


def _launch(formula: Callable[..., Any], loop: str, call: "_Call", parts: int, out: Any) -> bool:
    """False if the formula uses something that has no vector meaning, as an edited one may."""
    key = (formula, loop, call.kinds)
    try:
        entry = _kernels.get(key, ())
        if entry == () or (entry and not entry[0].is_current()):
            vectorised = Vectorised(formula)
            body = _loops(vectorised.function, _fetcher(call.kinds))[loop]
            entry = _kernels[key] = (
                vectorised,
                Kernel(body, f"{formula.__name__}.{loop}", f"{call.kinds} {vectorised.identity}"),
            )
        if entry:
            entry[1](parts, out, call.grid, call.operands)
    except NumbaError as error:
        entry = _kernels[key] = None
        warnings.warn(f"{formula.__name__} runs as written, because it does not compile: {error}", stacklevel=2)
    return entry is not None


class _Arrangement(NamedTuple):
    grid: Grid
    kinds: tuple[str, ...]
    layouts: tuple[Layout, ...]  # how each operand must lie in memory


@functools.lru_cache(maxsize=1024)
def _arrange(layout: Layout, shapes: tuple[tuple[int, ...], ...]) -> _Arrangement | None:
    """Split the dimensions into rows and columns so that each of these broadcast shapes varies along just one."""
    rank = len(layout.shape)
    if any(len(shape) > rank for shape in shapes):
        return None
    shapes = tuple((1,) * (rank - len(shape)) + shape for shape in shapes)
    if any(size not in (1, full) for shape in shapes for size, full in zip(shape, layout.shape, strict=True)):
        return None
    order = sorted((dim for dim in range(rank) if layout.shape[dim] > 1), key=lambda dim: -layout.strides[dim])
    varying = [[place for place, dim in enumerate(order) if shape[dim] > 1] for shape in shapes]
    partial = [places for places in varying if 0 < len(places) < len(order)]
    split = 0 if not partial else partial[0][0] if partial[0][-1] == len(order) - 1 else partial[0][-1] + 1
    by_row = [places for places in partial if places[-1] < split]
    if any(places[0] < split <= places[-1] for places in partial):
        return None
    first_row = min((places[0] for places in by_row), default=split)

    def spanning(dims: Sequence[int]) -> Layout:
        shape, strides, step = [1] * rank, [1] * rank, 1
        for dim in reversed(dims):
            shape[dim], strides[dim], step = layout.shape[dim], step, step * layout.shape[dim]
        return Layout(tuple(shape), tuple(strides))

    spans = {FULL: layout, PER_ROW: spanning(order[first_row:split]), PER_COLUMN: spanning(order[split:])}
    kinds = tuple(
        FULL if len(places) == len(order) else PER_ROW if not places or places[-1] < split else PER_COLUMN
        for places in varying
    )
    columns = spans[PER_COLUMN].elements
    grid = Grid(layout.elements // columns, columns, spans[PER_ROW].elements)
    return _Arrangement(grid, kinds, tuple(spans[kind] for kind in kinds))


class _Call(NamedTuple):
    layout: Layout
    grid: Grid
    kinds: str
    operands: tuple[Any, ...]
    result: tuple[str, Layout] | None  # for a sum


def _leading_layout(args: tuple[Any, ...]) -> Layout:
    """A packed mask cannot be rearranged, and an expanded gradient has no order of its own."""
    first = args[0].like if isinstance(args[0], Positions) else args[0]
    for arg in args:
        if isinstance(arg, Packed):
            return arg.layout
    if 0 in first.stride():
        for arg in args[1:]:
            if isinstance(arg, Tensor) and arg.shape == first.shape and 0 not in arg.stride():
                return layout_like(arg)
    return layout_like(first)


def _prepare(args: tuple[Any, ...], summed: tuple[int, ...] | None = None) -> _Call | None:
    layout = _leading_layout(args)
    shapes = [tuple(arg.shape) for arg in args if isinstance(arg, Tensor) and arg.dim()]
    if summed is not None:
        shapes.append(tuple(1 if dim in summed else size for dim, size in enumerate(layout.shape)))
    arrangement = _arrange(layout, tuple(shapes))
    if arrangement is None:
        return None
    places = zip(arrangement.kinds, arrangement.layouts, strict=True)
    kinds, operands = "", []
    for arg in args:
        if isinstance(arg, Packed):
            if arrangement.grid.rows > 1 or arg.bits > 1 or arg.layout != layout:
                return None
            kind, operand = BITS, arg.data.view(torch.int16)
        elif isinstance(arg, Positions):
            kind, operand = POSITIONS, 0
        elif isinstance(arg, Tensor) and arg.dim():
            if arg.dtype is not torch.float32:
                return None
            kind, place = next(places)
            operand = memory.conforming(arg, place)
        else:
            operand = arg.item() if isinstance(arg, Tensor) else arg
            kind, operand = (INTEGER, operand) if isinstance(operand, int) else (FLOAT, float(operand))
        kinds += kind
        operands.append(operand)
    return _Call(layout, arrangement.grid, kinds, tuple(operands), next(places, None))


def _parts(call: _Call) -> int:
    return parts_for(math.ceil(call.layout.elements / LANES), call.layout.elements)


def evaluate(formula: Callable[..., Any], args: tuple[Any, ...], out: Tensor | None) -> Tensor:
    call = _prepare(args)
    if call is None or (out is not None and not call.layout.matches(out)):
        return NotImplemented
    y = memory.empty(call.layout) if out is None else out
    return y if _launch(formula, "evaluate", call, _parts(call), y if out is None else Written(y)) else NotImplemented


def test(formula: Callable[..., Any], args: tuple[Any, ...]) -> Packed:
    call = _prepare(args)
    if call is None or call.grid.rows > 1:
        return NotImplemented
    bits = memory.flat(padded_count(call.layout.elements) // 8, torch.uint8)
    launched = _launch(formula, "test", call, _parts(call), bits.view(torch.int16))
    return Packed(bits, 1, call.layout, torch.bool) if launched else NotImplemented


def total(formula: Callable[..., Any], args: tuple[Any, ...], dims: tuple[int, ...]) -> Tensor:
    call = _prepare(args, dims)
    if call is None or call.result is None or call.result[0] == FULL:
        return NotImplemented
    (kind, place), parts = call.result, _parts(call)
    totals = torch.zeros(parts, place.elements, dtype=torch.float64, device="cpu")
    if not _launch(formula, "sum_rows" if kind == PER_ROW else "sum_columns", call, parts, PerThread(totals)):
        return NotImplemented
    sums = totals.sum(0).float().as_strided(*place)
    wider = [dim for dim in dims if place.shape[dim] > 1]  # another operand varied along these
    return sums.sum(wider, keepdim=True) if wider else sums

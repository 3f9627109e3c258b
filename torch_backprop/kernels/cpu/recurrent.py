"""The time loops of the recurrent layers, with each cell's formulas compiled into them.

Sequences do not interact, so each thread takes some of them through all of time, and never waits for another.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.kernels import FLOAT32, calibration, implements
from torch_backprop.kernels.cpu.matmul.microkernel import Matrix, multiply, pack, packed_size, scratch_matrix
from torch_backprop.kernels.cpu.runtime import allocation, choosing, simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.launch import Kernel, parts_for, share
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, inlined, load, store, store_each
from torch_backprop.kernels.cpu.runtime.vectorize import Vectorized, vectorize
from torch_backprop.layers.recurrent import through_time as formulas
from torch_backprop.layers.recurrent.cells import Cell
from torch_backprop.layers.recurrent.through_time import Direction


class Time(NamedTuple):
    steps: Any  # (first row, rows) of each step, in the order of the forward pass
    batch: int
    rows: int
    hidden: int


@intrinsic
def _added(typer: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(simd.each_of(builder, first, args[0]), simd.each_of(builder, second, args[1]), strict=True)
        return context.make_tuple(builder, first, [builder.fadd(one[0], other[0]) for one, other in pairs])

    return first(first, second), generate


@inlined
def _my_rows(time: Time, step: int, part: int, parts: int) -> tuple[int, int, int]:
    """The step's first row, and the first and last of this thread's sequences that are still running."""
    first, last = share(time.batch, part, parts)
    return time.steps[2 * step], first, max(min(last, time.steps[2 * step + 1]), first)


@functools.cache
def _kernels(sizes: tuple[int, int, int], adds: bool, *sources: Vectorized) -> dict[str, Kernel]:
    cell_gates, next_state, cell_backward = (source.function for source in sources)
    input_parts, saved_parts, _ = sizes
    load_inputs, load_gates, load_state = map(simd.load_each, sizes)

    def forward(part: int, parts: int, time: Time, arrays: Any, buffer: Array, from_h: Matrix) -> None:
        from_x, weight, bias, state, all_gates, outputs = arrays
        hidden, size, width = time.hidden, time.batch * time.hidden, input_parts * time.hidden
        packed = pack(Matrix(weight, 0, 1, hidden), hidden, width, buffer)
        for step in range(len(time.steps) // 2):
            start, first, last = _my_rows(time, step, part, parts)
            multiply(Matrix(state, first * hidden, hidden, 1), packed, from_h, last - first, hidden, width, False)
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, at = hidden - unit, (start + row) * hidden
                    recurrent = load_inputs(from_h.data, (row - first) * from_h.row_step + unit, hidden, count)
                    recurrent = _added(recurrent, load_inputs(bias, unit, hidden, count))
                    gates = cell_gates(load_inputs(from_x, at * input_parts + unit, hidden, count), recurrent)
                    after = next_state(gates, load_state(state, row * hidden + unit, size, count))
                    store_each(all_gates, at * saved_parts + unit, hidden, count, gates)
                    store_each(state, row * hidden + unit, size, count, after)
                    store(outputs, at + unit, count, after[0])

    def states(part: int, parts: int, time: Time, arrays: Any) -> None:
        all_gates, state, outputs, befores = arrays
        hidden, size = time.hidden, time.batch * time.hidden
        for step in range(len(time.steps) // 2):
            start, first, last = _my_rows(time, step, part, parts)
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, at = hidden - unit, (start + row) * hidden
                    before = load_state(state, row * hidden + unit, size, count)
                    after = next_state(load_gates(all_gates, at * saved_parts + unit, hidden, count), before)
                    store_each(befores, at + unit, time.rows * hidden, count, before)
                    store_each(state, row * hidden + unit, size, count, after)
                    store(outputs, at + unit, count, after[0])

    def backward(part: int, parts: int, time: Time, arrays: Any, buffer: Array, through_h: Matrix) -> None:
        doutputs, all_gates, befores, weight, dstate, dfrom_x, dfrom_h = arrays
        hidden, size, width = time.hidden, time.batch * time.hidden, input_parts * time.hidden
        packed = pack(Matrix(weight, 0, hidden, 1), width, hidden, buffer)
        for step in range(len(time.steps) // 2 - 1, -1, -1):
            start, first, last = _my_rows(time, step, part, parts)
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, at, mine = hidden - unit, (start + row) * hidden, row * hidden + unit
                    store(dstate, mine, count, load(dstate, mine, count) + load(doutputs, at + unit, count))
                    gates = load_gates(all_gates, at * saved_parts + unit, hidden, count)
                    before = load_state(befores, at + unit, time.rows * hidden, count)
                    dx_gates, dh_gates, dbefore = cell_backward(gates, before, load_state(dstate, mine, size, count))
                    store_each(dfrom_x, at * input_parts + unit, hidden, count, dx_gates)
                    if not adds:
                        store_each(dfrom_h, at * input_parts + unit, hidden, count, dh_gates)
                    store_each(dstate, mine, size, count, dbefore)
            dgates = Matrix(dfrom_h, (start + first) * width, width, 1)
            multiply(dgates, packed, through_h, last - first, width, hidden, False)
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, mine = hidden - unit, row * hidden + unit
                    dh = load(through_h.data, (row - first) * through_h.row_step + unit, LANES)
                    store(dstate, mine, count, load(dstate, mine, count) + dh)

    identity = f"{sizes} {adds} {[source.identity for source in sources]}"
    return {loop.__name__: Kernel(loop, identity=identity, frugal=False) for loop in (forward, states, backward)}


def _launch(name: str, direction: Direction, hidden: int, arrays: tuple[Tensor, ...], *matrix: int) -> None:
    """`matrix` is the shape of the one that each step multiplies by."""
    cell, batch, rows = direction.cell, direction.sizes[0], sum(direction.sizes)
    sources = vectorize(cell.gates), vectorize(cell.next_state), vectorize(cell.backward)
    kernel = _kernels((cell.input_parts, cell.saved_parts, cell.state_parts), cell.adds, *sources)[name]
    # A very large batch goes in more parts than there are threads, which keeps the scratch space small.
    threads = parts_for(batch, rows * hidden, grain=1 << 10)
    parts = threads * math.ceil(batch / threads / max(1024, 8 * hidden))
    scratch = (Scratch(packed_size(*matrix)), scratch_matrix(math.ceil(batch / parts), matrix[1])) if matrix else ()
    steps = torch.tensor([(step.start, step.stop - step.start) for step in direction.steps()], device="cpu")
    kernel(parts, Time(steps, batch, rows, hidden), tuple(map(Tensor.contiguous, arrays)), *scratch)


_implements = functools.partial(implements, device="cpu", dtypes=FLOAT32, least=1 << 13, compiles=(Cell,))


def typical(batch: int, hidden: int) -> tuple[int, int, int]:
    """The steps, the batch and the hidden size of a trial for such layers."""
    hidden = choosing.nearest(hidden, 64, 256, 512)
    return 8192 // max(hidden, 256), choosing.nearest(batch, 8, 64), hidden


def _suits(weight: Tensor, projection: Tensor | None, direction: Direction) -> bool:
    """As written, each step is a product on the library, and several ops."""
    cell, (steps, batch, hidden) = direction.cell, typical(direction.sizes[0], weight.shape[1])

    def prepare() -> calibration.Contenders:
        width, state = cell.input_parts * hidden, [choosing.noise(batch, hidden)] * cell.state_parts
        from_x, weight = choosing.noise(steps * batch, width), choosing.noise(width, hidden) / hidden
        given: Any = from_x, weight, None, None, Direction(cell, (batch,) * steps, False), *state
        return lambda: _forward(*given), lambda: formulas.sequence_forward.function(*given)

    name = f"{cell.__name__} kernel {batch} {hidden}"
    return projection is None and choosing.ours_wins(name, choosing.FAVOURED, prepare)


@_implements(formulas.sequence_forward)
def sequence_forward(
    from_x: Tensor, weight: Tensor, bias: Any, projection: Any, direction: Direction, *first: Any
) -> Any:
    suits = _suits(weight, projection, direction)
    return _forward(from_x, weight, bias, projection, direction, *first) if suits else NotImplemented


def _forward(from_x: Tensor, weight: Tensor, bias: Any, _: None, direction: Direction, *first: Tensor) -> Any:
    (rows, width), hidden, state = from_x.shape, weight.shape[1], torch.stack(first).contiguous()
    gates, outputs = allocation.dense(rows, direction.cell.saved_parts * hidden), allocation.dense(rows, hidden)
    bias = weight.new_zeros(width) if bias is None else bias
    _launch("forward", direction, hidden, (from_x, weight, bias, state, gates, outputs), hidden, width)
    return gates, outputs, *state


@_implements(formulas.sequence_states)
def sequence_states(gates: Tensor, direction: Direction, *first: Tensor) -> Any:
    rows, hidden = len(gates), first[-1].shape[1]
    if first[0].shape[1] != hidden:
        return NotImplemented
    outputs, befores = allocation.dense(rows, hidden), allocation.dense(len(first), rows, hidden)
    _launch("states", direction, hidden, (gates, torch.stack(first), outputs, befores))
    return outputs, befores


@_implements(formulas.sequence_backward)
def sequence_backward(
    doutputs: Tensor, gates: Tensor, befores: Tensor, weight: Tensor, projection: Any, direction: Direction, *dlast: Any
) -> Any:
    if not _suits(weight, projection, direction):
        return NotImplemented
    (width, hidden), dstate = weight.shape, torch.stack(dlast).contiguous()
    dfrom_x = allocation.dense(len(gates), width)
    dfrom_h = dfrom_x if direction.cell.adds else allocation.dense(len(gates), width)
    _launch("backward", direction, hidden, (doutputs, gates, befores, weight, dstate, dfrom_x, dfrom_h), width, hidden)
    return dfrom_x, dfrom_h, None, *dstate

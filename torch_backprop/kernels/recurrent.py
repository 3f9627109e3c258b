"""The time loops of the recurrent layers, with each cell's formulas compiled into them.

Sequences do not interact, so each thread takes some of them through all of time, and never waits for another.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.kernels import memory, simd
from torch_backprop.kernels.compiler import Vectorised
from torch_backprop.kernels.encoding import Scratch
from torch_backprop.kernels.microkernel import Matrix, multiply, pack, packed_size, scratch_matrix
from torch_backprop.kernels.runtime import Kernel, parts_for, share
from torch_backprop.kernels.simd import LANES, Array, inlined, load, store, store_each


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
def _kernels(cell: Any) -> tuple[list[Vectorised], dict[str, Kernel]]:
    sources = [Vectorised(formula) for formula in cell[:3]]
    record, advance, cell_backward = (source.function for source in sources)
    gates, recorded, adds = cell.gates, cell.recorded, cell.adds
    load_gates, load_record, load_state = (simd.load_each(count) for count in (gates, recorded, cell.states))

    def forward(
        part: int,
        parts: int,
        time: Time,
        from_x: Array,
        weight: Array,
        bias: Array,
        state: Array,
        records: Array,
        outputs: Array,
        room: Array,
        from_h: Matrix,
    ) -> None:
        hidden, size = time.hidden, time.batch * time.hidden
        packed = pack(Matrix(weight, 0, 1, hidden), hidden, gates * hidden, room)
        for step in range(len(time.steps) // 2):
            start, first, last = _my_rows(time, step, part, parts)
            multiply(
                Matrix(state, first * hidden, hidden, 1), packed, from_h, last - first, hidden, gates * hidden, False
            )
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, at = hidden - unit, (start + row) * hidden
                    recurrent = load_gates(from_h.data, (row - first) * from_h.row_step + unit, hidden, count)
                    kept = record(
                        load_gates(from_x, at * gates + unit, hidden, count),
                        _added(recurrent, load_gates(bias, unit, hidden, count)),
                    )
                    after = advance(kept, load_state(state, row * hidden + unit, size, count))
                    store_each(records, at * recorded + unit, hidden, count, kept)
                    store_each(state, row * hidden + unit, size, count, after)
                    store(outputs, at + unit, count, after[0])

    def recall(part: int, parts: int, time: Time, records: Array, state: Array, outputs: Array, befores: Array) -> None:
        hidden, size = time.hidden, time.batch * time.hidden
        for step in range(len(time.steps) // 2):
            start, first, last = _my_rows(time, step, part, parts)
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, at = hidden - unit, (start + row) * hidden
                    before = load_state(state, row * hidden + unit, size, count)
                    after = advance(load_record(records, at * recorded + unit, hidden, count), before)
                    store_each(befores, at + unit, time.rows * hidden, count, before)
                    store_each(state, row * hidden + unit, size, count, after)
                    store(outputs, at + unit, count, after[0])

    def backward(
        part: int,
        parts: int,
        time: Time,
        doutputs: Array,
        records: Array,
        befores: Array,
        weight: Array,
        dstate: Array,
        dfrom_x: Array,
        dfrom_h: Array,
        room: Array,
        through: Matrix,
    ) -> None:
        hidden, size = time.hidden, time.batch * time.hidden
        packed = pack(Matrix(weight, 0, hidden, 1), gates * hidden, hidden, room)
        for step in range(len(time.steps) // 2 - 1, -1, -1):
            start, first, last = _my_rows(time, step, part, parts)
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, at, mine = hidden - unit, (start + row) * hidden, row * hidden + unit
                    store(dstate, mine, count, load(dstate, mine, count) + load(doutputs, at + unit, count))
                    kept, before = (
                        load_record(records, at * recorded + unit, hidden, count),
                        load_state(befores, at + unit, time.rows * hidden, count),
                    )
                    dx_gates, dh_gates, dbefore = cell_backward(kept, before, load_state(dstate, mine, size, count))
                    store_each(dfrom_x, at * gates + unit, hidden, count, dx_gates)
                    if not adds:
                        store_each(dfrom_h, at * gates + unit, hidden, count, dh_gates)
                    store_each(dstate, mine, size, count, dbefore)
            multiply(
                Matrix(dfrom_h, (start + first) * gates * hidden, gates * hidden, 1),
                packed,
                through,
                last - first,
                gates * hidden,
                hidden,
                False,
            )
            for row in range(first, last):
                for unit in range(0, hidden, LANES):
                    count, mine = hidden - unit, row * hidden + unit
                    store(
                        dstate,
                        mine,
                        count,
                        load(dstate, mine, count) + load(through.data, (row - first) * through.row_step + unit, LANES),
                    )

    identity = f"{cell[3:]} {[source.identity for source in sources]}"
    return sources, {
        loop.__name__: Kernel(loop, identity=identity, frugal=False) for loop in (forward, recall, backward)
    }


def _parts(sweep: Any, hidden: int) -> int:
    """A very large batch goes in more parts than there are threads, which keeps the scratch space small."""
    threads = parts_for(sweep.sizes[0], sum(sweep.sizes) * hidden, grain=1 << 10)
    return threads * math.ceil(sweep.sizes[0] / threads / max(1024, 8 * hidden))


def _sequences(sweep: Any, hidden: int, width: int) -> Matrix:
    return scratch_matrix(math.ceil(sweep.sizes[0] / _parts(sweep, hidden)), width)


def _launch(name: str, sweep: Any, hidden: int, *arguments: Any) -> None:
    if not all(source.is_current() for source in _kernels(sweep.cell)[0]):
        _kernels.cache_clear()
    steps = torch.tensor([(step.start, step.stop - step.start) for step in sweep.steps()], device="cpu")
    time = Time(steps, sweep.sizes[0], sum(sweep.sizes), hidden)
    _kernels(sweep.cell)[1][name](_parts(sweep, hidden), time, *arguments)


def run_forward(
    from_x: Tensor, weight: Tensor, bias: Tensor | None, projection: Tensor | None, sweep: Any, *first: Tensor
) -> Any:
    if projection is not None:
        return NotImplemented
    (rows, width), hidden, state = from_x.shape, weight.shape[1], torch.stack(first).contiguous()
    records, outputs = memory.dense(rows, sweep.cell.recorded * hidden), memory.dense(rows, hidden)
    inputs = from_x.contiguous(), weight.contiguous(), weight.new_zeros(width) if bias is None else bias.contiguous()
    _launch(
        "forward",
        sweep,
        hidden,
        *inputs,
        state,
        records,
        outputs,
        Scratch(packed_size(hidden, width)),
        _sequences(sweep, hidden, width),
    )
    return records, outputs, *state


def recall(records: Tensor, sweep: Any, *first: Tensor) -> Any:
    rows, hidden = len(records), first[-1].shape[1]
    if first[0].shape[1] != hidden:
        return NotImplemented
    outputs, befores = memory.dense(rows, hidden), memory.dense(len(first) * rows, hidden)
    _launch("recall", sweep, hidden, records.contiguous(), torch.stack(first).contiguous(), outputs, befores)
    return outputs, befores.view(-1, rows, hidden)


def run_backward(
    doutputs: Tensor,
    records: Tensor,
    befores: Tensor,
    weight: Tensor,
    projection: Tensor | None,
    sweep: Any,
    *dlast: Tensor,
) -> Any:
    if projection is not None:
        return NotImplemented
    (width, hidden), dstate = weight.shape, torch.stack(dlast).contiguous()
    dfrom_x = memory.dense(len(records), width)
    dfrom_h = dfrom_x if sweep.cell.adds else memory.dense(len(records), width)
    inputs = [each.contiguous() for each in (doutputs, records, befores, weight)]
    _launch(
        "backward",
        sweep,
        hidden,
        *inputs,
        dstate,
        dfrom_x,
        dfrom_h,
        Scratch(packed_size(width, hidden)),
        _sequences(sweep, hidden, hidden),
    )
    return dfrom_x, dfrom_h, None, *dstate

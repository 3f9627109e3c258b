"""Backpropagation through time, for one direction of one layer.

A sequence is a matrix with the rows of time step 0, then those of step 1, and so on. In a packed batch later steps have
fewer rows: the sequences that have ended keep their state.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.kernels import accelerated
from torch_backprop.layers.cells import Cell, Parts
from torch_backprop.layers.linear import product


class Sweep(NamedTuple):
    cell: Cell
    sizes: tuple[int, ...]  # rows in each time step
    reverse: bool

    def steps(self) -> list[slice]:
        """Each step's rows, in the order of the forward pass."""
        spans = [slice(end - size, end) for size, end in zip(self.sizes, itertools.accumulate(self.sizes), strict=True)]
        return spans[::-1] if self.reverse else spans

    def joined(self, per_step: list[Tensor]) -> Tensor:
        return torch.cat(per_step[::-1] if self.reverse else per_step)


def active(state: Parts, step: slice) -> Parts:
    return tuple([part[: step.stop - step.start] for part in state])


def updated(state: Parts, new: Parts) -> Parts:
    return tuple(
        [
            rows if len(rows) == len(old) else torch.cat([rows, old[len(rows) :]])
            for old, rows in zip(state, new, strict=True)
        ]
    )


@accelerated
def run_forward(
    from_x: Tensor, weight: Tensor, bias: Tensor | None, projection: Tensor | None, sweep: Sweep, *state: Tensor
) -> tuple[Tensor, ...]:
    """The records, the outputs, and the final state. A projection narrows each output before it is fed back."""
    cell, records, outputs = sweep.cell, [], []
    for step in sweep.steps():
        before = active(state, step)
        from_h = product(before[0], weight.T, bias)
        record = cell.record(from_x[step].chunk(cell.gates, 1), from_h.chunk(cell.gates, 1))
        h, *rest = cell.advance(record, before)
        records.append(torch.cat(record, 1))
        outputs.append(h if projection is None else product(h, projection.T))
        state = updated(state, (outputs[-1], *rest))
    return sweep.joined(records), sweep.joined(outputs), *state


@accelerated
def recall(records: Tensor, sweep: Sweep, *state: Tensor) -> tuple[Tensor, Tensor]:
    """From the records: the outputs, before any projection, and the parts of the state before each step."""
    if state[0].shape != state[-1].shape:  # a projected h, which no record depends on
        state = (torch.zeros_like(state[-1]), *state[1:])
    outputs, befores = [], []
    for step in sweep.steps():
        before = active(state, step)
        after = sweep.cell.advance(records[step].chunk(sweep.cell.recorded, 1), before)
        outputs.append(after[0])
        befores.append(torch.stack(before, 1))
        state = updated(state, after)
    return sweep.joined(outputs), sweep.joined(befores).transpose(0, 1)


def previous_outputs(outputs: Tensor, first: Tensor, sweep: Sweep) -> Tensor:
    """The h that each row's step started from."""
    state: Parts = (first,)
    previous = []
    for step in sweep.steps():
        previous.append(active(state, step)[0])
        state = updated(state, (outputs[step],))
    return sweep.joined(previous)


@accelerated
def run_backward(
    doutputs: Tensor,
    records: Tensor,
    befores: Tensor,
    weight: Tensor,
    projection: Tensor | None,
    sweep: Sweep,
    *dstate: Tensor,
) -> tuple[Any, ...]:
    """Walk back through time. The gradients of `from_x`, of `from_h`, of the projection, and of the first state."""
    cell, dfrom_x, dfrom_h, dprojection = sweep.cell, [], [], None
    for step in reversed(sweep.steps()):
        record, before = records[step].chunk(cell.recorded, 1), befores[:, step].unbind()
        dh, *drest = active(dstate, step)
        dh = dh + doutputs.narrow(0, step.start, len(dh))  # h went both to the output and to the next step
        if projection is not None:
            dprojection = product(dh.T, cell.advance(record, before)[0]) + (0 if dprojection is None else dprojection)
            dh = product(dh, projection)
        dx_gates, dh_gates, dbefore = cell.backward(record, before, (dh, *drest))
        dfrom_x.append(torch.cat(dx_gates, 1))
        dfrom_h.append(dfrom_x[-1] if cell.adds else torch.cat(dh_gates, 1))
        dstate = updated(dstate, (product(dfrom_h[-1], weight) + dbefore[0], *dbefore[1:]))
    joined = sweep.joined(dfrom_x[::-1])
    return joined, joined if cell.adds else sweep.joined(dfrom_h[::-1]), dprojection, *dstate

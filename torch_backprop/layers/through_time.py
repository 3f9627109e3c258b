"""Backpropagation through time, for one direction of one layer.

A sequence is a matrix with the rows of time step 0, then those of step 1, and so on. In a packed batch later steps have
fewer rows: the sequences that have ended keep their state.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.kernels import accelerated, fusible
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


@fusible
def step_forward(cell: Cell, from_x: Tensor, from_h: Tensor, *before: Tensor) -> Parts:
    """The step's record, and the state after it."""
    record = cell.record(from_x.chunk(cell.gates, 1), from_h.chunk(cell.gates, 1))
    return torch.cat(record, 1), *cell.advance(record, before)


@fusible
def step_again(cell: Cell, record: Tensor, *before: Tensor) -> Parts:
    return cell.advance(record.chunk(cell.recorded, 1), before)


@fusible
def step_backward(cell: Cell, record: Tensor, before: Tensor, *dafter: Tensor) -> tuple[Any, ...]:
    """The gradients of `from_x`, of `from_h`, and of the state before."""
    dx_gates, dh_gates, dbefore = cell.backward(record.chunk(cell.recorded, 1), before.unbind(), dafter)
    dfrom_x = torch.cat(dx_gates, 1)
    return dfrom_x, dfrom_x if cell.adds else torch.cat(dh_gates, 1), *dbefore


@accelerated
def run_forward(
    from_x: Tensor, weight: Tensor, bias: Tensor | None, projection: Tensor | None, sweep: Sweep, *state: Tensor
) -> tuple[Tensor, ...]:
    """The records, the outputs, and the final state. A projection narrows each output before it is fed back."""
    cell, records, outputs = sweep.cell, [], []
    for step in sweep.steps():
        before = active(state, step)
        record, h, *rest = step_forward(cell, from_x[step], product(before[0], weight.T, bias), *before)
        records.append(record)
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
        after = step_again(sweep.cell, records[step], *before)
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
        record, before = records[step], befores[:, step]
        dh, *drest = active(dstate, step)
        dh = dh + doutputs.narrow(0, step.start, len(dh))  # h went both to the output and to the next step
        if projection is not None:
            wide = step_again(cell, record, *before.unbind())[0]
            dprojection = product(dh.T, wide) + (0 if dprojection is None else dprojection)
            dh = product(dh, projection)
        dx_gates, dh_gates, *dbefore = step_backward(cell, record, before, dh, *drest)
        dfrom_x.append(dx_gates)
        dfrom_h.append(dh_gates)
        dstate = updated(dstate, (product(dh_gates, weight) + dbefore[0], *dbefore[1:]))
    joined = sweep.joined(dfrom_x[::-1])
    return joined, joined if cell.adds else sweep.joined(dfrom_h[::-1]), dprojection, *dstate

"""Backpropagation through time, for one direction of one layer.

A sequence is a matrix with the rows of time step 0, then those of step 1, and so on. In a packed batch later steps have
fewer rows: the sequences that have ended keep their state.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.layers.cells import Cell, State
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


def active(state: State, step: slice) -> State:
    return tuple([part[: step.stop - step.start] for part in state])


def updated(state: State, new: State) -> State:
    return tuple(
        [
            rows if len(rows) == len(old) else torch.cat([rows, old[len(rows) :]])
            for old, rows in zip(state, new, strict=True)
        ]
    )


def run_forward(
    from_x: Tensor, weight: Tensor, bias: Tensor | None, projection: Tensor | None, sweep: Sweep, *state: Tensor
) -> tuple[Tensor, ...]:
    """The records, the outputs, and the final state. A projection narrows each output before it is fed back."""
    records, outputs = [], []
    for step in sweep.steps():
        before = active(state, step)
        records.append(sweep.cell.record(from_x[step], product(before[0], weight.T, bias)))
        h, *rest = sweep.cell.advance(records[-1], before)
        outputs.append(h if projection is None else product(h, projection.T))
        state = updated(state, (outputs[-1], *rest))
    return sweep.joined(records), sweep.joined(outputs), *state


def unroll(records: Tensor, sweep: Sweep, state: State) -> list[tuple[State, State]]:
    """The state before and after each step, from the records. Outputs are as they were before any projection."""
    history = []
    for step in sweep.steps():
        before = active(state, step)
        history.append((before, sweep.cell.advance(records[step], before)))
        after = history[-1][1]
        state = updated(state, after if after[0].shape[1] == state[0].shape[1] else (before[0], *after[1:]))
    return history


def recall_outputs(records: Tensor, sweep: Sweep, *state: Tensor) -> Tensor:
    return sweep.joined([after[0] for _, after in unroll(records, sweep, state)])


def previous_outputs(outputs: Tensor, first: Tensor, sweep: Sweep) -> Tensor:
    """The h that each row's step started from."""
    state, previous = (first,), []
    for step in sweep.steps():
        previous.append(active(state, step)[0])
        state = updated(state, (outputs[step],))
    return sweep.joined(previous)


def run_backward(
    doutputs: Tensor, records: Tensor, weight: Tensor, projection: Tensor | None, sweep: Sweep, *states: Tensor
) -> tuple[Tensor | None, ...]:
    """Walk back through time. `states` is the first state, then the gradient of the last.

    Returns the gradients of `from_x`, `from_h`, the projection and the first state.
    """
    first, dstate = states[: len(states) // 2], states[len(states) // 2 :]
    dfrom_x, dfrom_h, dprojection = [], [], None
    for step, (before, after) in reversed(list(zip(sweep.steps(), unroll(records, sweep, first), strict=True))):
        dh, *drest = active(dstate, step)
        dh = dh + doutputs[step]  # h went both to the output and to the next step
        if projection is not None:
            dprojection = product(dh.T, after[0]) + (0 if dprojection is None else dprojection)
            dh = product(dh, projection)
        gradients = sweep.cell.backward(records[step], before, after, (dh, *drest))
        dstate = updated(dstate, (product(gradients.from_h, weight) + gradients.state[0], *gradients.state[1:]))
        dfrom_x.append(gradients.from_x)
        dfrom_h.append(gradients.from_h)
    joined = sweep.joined(dfrom_x[::-1])
    return joined, joined if gradients.from_h is gradients.from_x else sweep.joined(dfrom_h[::-1]), dprojection, *dstate

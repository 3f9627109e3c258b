"""Backpropagation through time, for one direction of one layer.

Forward, each step turns its input and the state before into gates, and those into the next state. Backward walks the
steps in reverse. It carries the gradient of the state, to which each step's output adds its own.

A sequence is a matrix with the rows of time step 0, then those of step 1, and so on. In a packed batch later steps have
fewer rows: the sequences that have ended keep their state.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import formula
from torch_backprop.layers.linear import product
from torch_backprop.layers.recurrent.cells import Cell, Parts


@formula
def sequence_forward(
    from_x: Tensor, weight: Tensor, bias: Tensor | None, projection: Tensor | None, direction: Direction, *state: Tensor
) -> tuple[Tensor, ...]:
    """The gates, the outputs, and the final state. A projection narrows each output before it is fed back."""
    all_gates, outputs = [], []
    for step in direction.steps():
        before = active(state, step)
        gates, h, *rest = step_forward(direction.cell, from_x[step], product(before[0], weight.T, bias), *before)
        h = h if projection is None else product(h, projection.T)
        all_gates.append(gates)
        outputs.append(h)
        state = updated(state, (h, *rest))
    return direction.joined(all_gates), direction.joined(outputs), *state


@formula
def sequence_backward(
    doutputs: Tensor,
    gates: Tensor,
    befores: Tensor,
    weight: Tensor,
    projection: Any,
    direction: Direction,
    *dstate: Any,
) -> tuple[Any, ...]:
    """The gradients of `from_x`, of `from_h`, of the projection, and of the first state."""
    cell, dfrom_x, dfrom_h, dprojection = direction.cell, [], [], None
    for step in reversed(direction.steps()):
        dh, *drest = active(dstate, step)
        dh = dh + doutputs.narrow(0, step.start, len(dh))  # h went both to the output and to the next step
        if projection is not None:
            wide_h = step_state(cell, gates[step], *befores[:, step].unbind())[0]
            dprojection = product(dh.T, wide_h) + (0 if dprojection is None else dprojection)
            dh = product(dh, projection)
        dx_gates, dh_gates, dh_before, *drest = step_backward(cell, gates[step], befores[:, step], dh, *drest)
        dfrom_x.append(dx_gates)
        dfrom_h.append(dh_gates)
        dstate = updated(dstate, (product(dh_gates, weight) + dh_before, *drest))
    joined = direction.joined(dfrom_x[::-1])
    return joined, joined if cell.adds else direction.joined(dfrom_h[::-1]), dprojection, *dstate


@formula
def sequence_states(gates: Tensor, direction: Direction, *state: Tensor) -> tuple[Tensor, Tensor]:
    """From the saved gates: the outputs, before any projection, and the parts of the state before each step."""
    if state[0].shape != state[-1].shape:  # a projected h, on which no state depends once the gates are known
        state = (torch.zeros_like(state[-1]), *state[1:])
    outputs, befores = [], []
    for step in direction.steps():
        before = active(state, step)
        after = step_state(direction.cell, gates[step], *before)
        outputs.append(after[0])
        befores.append(torch.stack(before, 1))
        state = updated(state, after)
    return direction.joined(outputs), direction.joined(befores).transpose(0, 1)


def previous_outputs(outputs: Tensor, first: Tensor, direction: Direction) -> Tensor:
    """The h that each row's step started from."""
    state: Parts = (first,)
    previous = []
    for step in direction.steps():
        previous.append(active(state, step)[0])
        state = updated(state, (outputs[step],))
    return direction.joined(previous)


# One step of a cell, on matrices that hold its parts side by side.


def step_forward(cell: type[Cell], from_x: Tensor, from_h: Tensor, *before: Tensor) -> Parts:
    gates = cell.gates(from_x.chunk(cell.input_parts, 1), from_h.chunk(cell.input_parts, 1))
    return torch.cat(gates, 1), *cell.next_state(gates, before)


def step_state(cell: type[Cell], gates: Tensor, *before: Tensor) -> Parts:
    return cell.next_state(gates.chunk(cell.saved_parts, 1), before)


def step_backward(cell: type[Cell], gates: Tensor, before: Tensor, *dafter: Tensor) -> tuple[Any, ...]:
    dx_gates, dh_gates, dbefore = cell.backward(gates.chunk(cell.saved_parts, 1), before.unbind(), dafter)
    dfrom_x = torch.cat(dx_gates, 1)
    return dfrom_x, dfrom_x if cell.adds else torch.cat(dh_gates, 1), *dbefore


class Direction(NamedTuple):
    cell: type[Cell]
    sizes: tuple[int, ...]  # rows in each time step
    reverse: bool

    def steps(self) -> list[slice]:
        """Each step's rows, in the order of the forward pass."""
        spans = [slice(end - size, end) for size, end in zip(self.sizes, itertools.accumulate(self.sizes), strict=True)]
        return spans[::-1] if self.reverse else spans

    def joined(self, per_step: list[Tensor]) -> Tensor:
        return torch.cat(per_step[::-1] if self.reverse else per_step)


def active(state: Parts, step: slice) -> Parts:
    """The state of the sequences that are still running."""
    return tuple([part[: step.stop - step.start] for part in state])


def updated(state: Parts, new: Parts) -> Parts:
    pairs = zip(state, new, strict=True)
    return tuple([rows if len(rows) == len(old) else torch.cat([rows, old[len(rows) :]]) for old, rows in pairs])

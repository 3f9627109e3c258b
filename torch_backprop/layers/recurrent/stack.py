"""RNN, LSTM and GRU layers: stacked, bidirectional, projected and packed, in one Function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, differentiating
from torch_backprop.layers.arithmetic import sum_over
from torch_backprop.layers.dropout import dropped
from torch_backprop.layers.linear import product
from torch_backprop.layers.noise import skip
from torch_backprop.layers.recurrent.cells import Cell, Parts
from torch_backprop.layers.recurrent.through_time import (
    Direction,
    previous_outputs,
    sequence_backward,
    sequence_forward,
    sequence_states,
)


class RecurrentFunction(Function):
    """A recurrent net is a deep net whose layers, the time steps, share their weights.

    Backward walks the steps in reverse, carrying the gradient of the state. Each weight's gradient is the sum over all
    steps, which is one matrix product at the end.

    Saves x, the first state and each step's gates. States, and the inputs of upper layers, are rebuilt from the gates.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, h: Tensor, c: Any, key1: Any, key2: Any, stack: Stack, *flat: Any) -> Any:
        outputs, saved = stack_forward(x, (h,) if c is None else (h, c), (key1, key2), stack, grouped(flat))
        ctx.save_for_backward(x, h, c, key1, key2, *flat, *saved)
        ctx.stack, ctx.weight_count = stack, len(flat)
        return outputs

    @staticmethod
    def backward(ctx: Context, dy: Tensor, *dfinal: Tensor) -> tuple[Tensor | None, ...]:
        x, h, c, key1, key2, *rest = ctx.saved_tensors
        stack, first, key = ctx.stack, (h,) if c is None else (h, c), (key1, key2)
        weights, saved = grouped(rest[: ctx.weight_count]), rest[ctx.weight_count :]
        needs_dx, needs_dh, needs_dc = ctx.needs_input_grad[:3]
        needs = grouped(ctx.needs_input_grad[6:])
        if differentiating():
            _, saved = stack_forward(x, first, key, stack, weights)

        dweights, dfirst = {}, {}
        here = layer_states(stack.layers - 1, stack, first, saved)[1]
        for layer in reversed(range(stack.layers)):
            outputs_below, below = layer_states(layer - 1, stack, first, saved) if layer else (x, [])
            inputs = stack.dropped(outputs_below, layer, key)
            dinputs: Any = None
            for (n, direction), states, doutputs in zip(stack.layer(layer), here, dy.chunk(len(here), 1), strict=True):
                w, dlast = weights[n], [part[n] for part in dfinal]
                dfrom_x, dfrom_h, dprojection, *dfirst[n] = sequence_backward(
                    doutputs, states.gates, states.befores, w.hidden, w.projection, direction, *dlast
                )
                dweights[n] = weight_gradients(dfrom_x, dfrom_h, dprojection, inputs, states.previous_h, needs[n])
                if layer or needs_dx:
                    dinputs = product(dfrom_x, w.input) if dinputs is None else dinputs + product(dfrom_x, w.input)
                del dfrom_x, dfrom_h
            dy, here = stack.dropped(dinputs, layer, key), below

        dh = torch.stack([dfirst[n][0] for n in range(len(h))]) if needs_dh else None
        dc = torch.stack([dfirst[n][1] for n in range(len(h))]) if needs_dc else None
        return dy, dh, dc, None, None, None, *[gradient for n in range(len(h)) for gradient in dweights[n]]


def stack_forward(x: Tensor, first: Parts, key: Any, stack: Stack, weights: list[Weights]) -> tuple[Parts, list[Any]]:
    """(y, *final state), and for each direction of each layer, its gates and its outputs if they were projected."""
    saved, finals = [], []
    for layer in range(stack.layers):
        x, outputs = stack.dropped(x, layer, key), []
        for n, direction in stack.layer(layer):
            w, start = weights[n], [part[n] for part in first]
            from_x = product(x, w.input.T, w.input_bias)  # needs no earlier step, so all of time is one product
            gates, y, *final = sequence_forward(from_x, w.hidden, w.hidden_bias, w.projection, direction, *start)
            saved += [gates, None if w.projection is None else y]
            outputs.append(y)
            finals.append(final)
        x = side_by_side(outputs) if w.projection is None else torch.cat(outputs, 1)  # a saved y must not be returned
    return (x, *[torch.stack(parts) for parts in zip(*finals, strict=True)]), saved


def weight_gradients(dfrom_x: Tensor, dfrom_h: Tensor, dprojection: Any, x: Tensor, h: Tensor, needs: Any) -> Weights:
    """Those of two linear layers, over the rows of every step at once."""
    dinput_bias = sum_over(dfrom_x, (0,)) if needs.input_bias else None
    dhidden_bias = None
    if needs.hidden_bias:
        dhidden_bias = (
            dinput_bias.clone() if dinput_bias is not None and dfrom_h is dfrom_x else sum_over(dfrom_h, (0,))
        )
    dinput = product(dfrom_x.T, x) if needs.input else None
    dhidden = product(dfrom_h.T, h) if needs.hidden else None
    return Weights(dinput, dhidden, dinput_bias, dhidden_bias, dprojection if needs.projection else None)


class States(NamedTuple):
    """For each row of a sequence: its gates, and the state and the output of the step before."""

    gates: Tensor
    befores: Tensor
    previous_h: Tensor


def layer_states(layer: int, stack: Stack, first: Parts, saved: Sequence[Any]) -> tuple[Tensor, list[States]]:
    """Rebuild a layer's output, and the states in each direction."""
    outputs, states = [], []
    for n, direction in stack.layer(layer):
        gates, projected = saved[2 * n : 2 * n + 2]
        y, befores = sequence_states(gates, direction, *[part[n] for part in first])
        previous_h = befores[0] if projected is None else previous_outputs(projected, first[0][n], direction)
        outputs.append(y if projected is None else projected)
        states.append(States(gates, befores, previous_h))
    return side_by_side(outputs), states


def side_by_side(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


class Stack(NamedTuple):
    cell: type[Cell]
    sizes: tuple[int, ...]  # rows in each time step
    layers: int = 1
    directions: int = 1
    dropout: float = 0.0

    def layer(self, layer: int) -> list[tuple[int, Direction]]:
        """Its directions, each with its number among those of all layers."""
        sides = range(self.directions)
        return [(layer * self.directions + side, Direction(self.cell, self.sizes, side == 1)) for side in sides]

    def dropped(self, x: Tensor, layer: int, key: Sequence[Any]) -> Tensor:
        """Dropout on the way into any layer but the first."""
        return dropped(x, skip(key[0], layer * x.numel()), key[1], self.dropout) if self.dropout and layer else x


class Weights(NamedTuple):
    """Those of one direction of one layer."""

    input: Any
    hidden: Any
    input_bias: Any
    hidden_bias: Any
    projection: Any


def grouped(flat: Sequence[Any]) -> list[Weights]:
    return [Weights(*flat[start : start + 5]) for start in range(0, len(flat), 5)]

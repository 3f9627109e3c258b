"""RNN, LSTM and GRU: stacked, bidirectional, projected and packed, in one Function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_backprop.core import (
    Autocast,
    Context,
    Function,
    apply,
    autocasting,
    differentiating,
    reshaped,
    routed,
    twin,
    with_autocast,
)
from torch_backprop.layers.arguments import alike
from torch_backprop.layers.cells import GATED, LONG_SHORT_TERM, RELU, TANH, Cell
from torch_backprop.layers.dropout import keep_mask, masked, survivor_scale
from torch_backprop.layers.linear import product
from torch_backprop.layers.noise import new_key, skip
from torch_backprop.layers.sums import column_sums
from torch_backprop.layers.through_time import Sweep, previous_outputs, recall, run_backward, run_forward


class Stack(NamedTuple):
    cell: Cell
    sizes: tuple[int, ...]
    layers: int = 1
    directions: int = 1
    dropout: float = 0.0

    def sweeps(self, layer: int) -> list[tuple[int, Sweep]]:
        """A layer's directions, each with its number among all layers and directions."""
        return [
            (layer * self.directions + side, Sweep(self.cell, self.sizes, side == 1)) for side in range(self.directions)
        ]

    def dropped(self, x: Tensor, layer: int, key: Sequence[Any]) -> Tensor:
        """Dropout on the way into a layer."""
        if not (self.dropout and layer):
            return x
        x = x.contiguous()
        return masked(
            x, keep_mask(x, skip(key[0], layer * x.numel()), key[1], self.dropout), survivor_scale(self.dropout)
        )


class Weights(NamedTuple):
    """One direction of one layer."""

    input: Any
    hidden: Any
    input_bias: Any
    hidden_bias: Any
    projection: Any


def by_sweep(flat: Sequence[Any]) -> list[Weights]:
    return [Weights(*flat[start : start + 5]) for start in range(0, len(flat), 5)]


def side_by_side(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def run_stack(
    x: Tensor, first: Sequence[Tensor], key: Sequence[Any], stack: Stack, weights: list[Weights]
) -> tuple[tuple[Tensor, ...], list[Tensor | None]]:
    """(y, *final state), and what backward needs: each sweep's records, and its outputs if they were projected."""
    kept, finals = [], []
    for layer in range(stack.layers):
        x, outputs = stack.dropped(x, layer, key), []
        for number, sweep in stack.sweeps(layer):
            w = weights[number]
            from_x = product(x, w.input.T, w.input_bias)  # needs no earlier step, so all of time is one product
            records, y, *final = run_forward(
                from_x, w.hidden, w.hidden_bias, w.projection, sweep, *[part[number] for part in first]
            )
            kept += [records, None if w.projection is None else y]
            outputs.append(y)
            finals.append(final)
        x = side_by_side(outputs) if w.projection is None else torch.cat(outputs, 1)
    return (x, *[torch.stack(parts) for parts in zip(*finals, strict=True)]), kept


class RecurrentFunction(Function):
    """A recurrent net is a deep net whose layers, the time steps, share their weights.

    Backward walks the steps in reverse, carrying the gradient of the state. Each weight's gradient is the sum over all
    steps, which is one matrix product at the end.

    Saves x, the first state and each step's gates. States, and the inputs of upper layers, are rebuilt from the gates.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, h: Tensor, c: Tensor | None, key1: Any, key2: Any, stack: Stack, *flat: Any
    ) -> Any:
        outputs, kept = run_stack(x, (h,) if c is None else (h, c), (key1, key2), stack, by_sweep(flat))
        ctx.save_for_backward(x, h, c, key1, key2, *flat, *kept)
        ctx.stack = stack
        return outputs

    @staticmethod
    def backward(ctx: Context, dy: Tensor, *dfinal: Tensor) -> tuple[Tensor | None, ...]:
        x, h, c, key1, key2, *rest = ctx.saved_tensors
        stack, count, first, key = ctx.stack, len(h), (h,) if c is None else (h, c), (key1, key2)
        weights, kept, needs = by_sweep(rest[: 5 * count]), rest[5 * count :], by_sweep(ctx.needs_input_grad[6:])
        if differentiating():
            _, kept = run_stack(x, first, key, stack, weights)

        def history(layer: int) -> list[tuple[Tensor, Tensor, Tensor]]:
            """For each direction: its outputs, the h that each step started from, and all of that step's state."""
            found = []
            for number, sweep in stack.sweeps(layer):
                records, projected = kept[2 * number : 2 * number + 2]
                y, befores = recall(records, sweep, *[part[number] for part in first])
                found.append(
                    (y, befores[0], befores)
                    if projected is None
                    else (projected, previous_outputs(projected, h[number], sweep), befores)
                )
            return found

        dweights: list[Any] = [None] * count
        dfirst: list[Any] = [None] * count
        here = [(dy, h, state) for _, h, state in history(stack.layers - 1)]  # nothing reads the last layer's outputs
        for layer in reversed(range(stack.layers)):
            below = history(layer - 1) if layer else []
            inputs, dinputs = stack.dropped(side_by_side([y for y, _, _ in below] or [x]), layer, key), None
            for (number, sweep), (_, previous, befores), dy_side in zip(
                stack.sweeps(layer), here, dy.chunk(stack.directions, 1), strict=True
            ):
                w, need, dlast = weights[number], needs[number], [part[number] for part in dfinal]
                dfrom_x, dfrom_h, dprojection, *dfirst[number] = run_backward(
                    dy_side, kept[2 * number], befores, w.hidden, w.projection, sweep, *dlast
                )
                dbias: Any = column_sums(dfrom_x) if need.input_bias or need.hidden_bias else None
                dweights[number] = Weights(
                    product(dfrom_x.T, inputs) if need.input else None,
                    product(dfrom_h.T, previous) if need.hidden else None,
                    dbias if need.input_bias else None,
                    (dbias.clone() if stack.cell.adds else column_sums(dfrom_h)) if need.hidden_bias else None,
                    dprojection if need.projection else None,
                )
                if layer or ctx.needs_input_grad[0]:
                    dinputs = product(dfrom_x, w.input) if dinputs is None else dinputs + product(dfrom_x, w.input)
                del dfrom_x, dfrom_h
            dy, here = stack.dropped(dinputs, layer, key), below
        states = zip(zip(*dfirst, strict=True), ctx.needs_input_grad[1:3], strict=False)
        dh, *dc = [torch.stack(parts) if needed else None for parts, needed in states]
        return dy, dh, dc[0] if dc else None, None, None, None, *[gradient for each in dweights for gradient in each]


def _recur(x: Tensor, first: Sequence[Tensor], stack: Stack, weights: list[Weights]) -> Any:
    gates, count, batch = stack.cell.gates, stack.layers * stack.directions, stack.sizes[0]
    if (
        len(first) != stack.cell.states
        or list(stack.sizes) != sorted(stack.sizes, reverse=True)
        or min(stack.sizes) < 1
    ):
        return NotImplemented
    if len(weights) != count or x.dim() != 2 or len(x) != sum(stack.sizes) or any(part.dim() != 3 for part in first):
        return NotImplemented
    output, hidden = first[0].shape[2], first[-1].shape[2]
    if any(part.shape[:2] != (count, batch) for part in first) or not alike(x, *first):
        return NotImplemented
    for number, w in enumerate(weights):
        inputs, rows = x.shape[1] if number < stack.directions else output * stack.directions, gates * hidden
        shapes = (rows, inputs), (rows, output), (rows,), (rows,), (output, hidden)
        if not alike(x, *w) or any(
            each is not None and each.shape != shape for each, shape in zip(w, shapes, strict=True)
        ):
            return NotImplemented
        if (w.projection is None) != (output == hidden):
            return NotImplemented
    key = new_key(x.device) if stack.dropout and stack.layers > 1 else (None, None)
    return apply(
        RecurrentFunction,
        x,
        first[0],
        first[1] if len(first) > 1 else None,
        *key,
        stack,
        *[each for w in weights for each in w],
    )


def _recur_under_autocast(x: Tensor, first: Sequence[Tensor], stack: Stack, weights: list[Weights], fused: bool) -> Any:
    """PyTorch lowers the whole of its fused layers. In the others, on the CPU, a gated state keeps its precision."""
    if not autocasting(x):
        return _recur(x, first, stack, weights)
    lowered = fused or not x.is_cpu or stack.cell.gates == 1
    policy = Autocast.LOWER if lowered else Autocast.FLOAT32
    if not lowered:  # PyTorch keeps only casts of these, so the program may edit them
        x, first = x.clone(), [first[0].clone(), *first[1:]]
    result = with_autocast(
        policy, lambda x, first, *each: _recur(x, first, stack, [Weights(*w) for w in each]), x, x, first, *weights
    )
    if lowered or result is NotImplemented:
        return result
    low = torch.get_autocast_dtype("cpu")
    state = torch.promote_types(first[-1].dtype, low)
    output = state if weights[0].projection is None else low
    return result[0].to(output), result[1].to(output), *[c.to(state) for c in result[2:]]


def _sequence_functional(cell: Cell, stock: Any) -> Any:
    def functional(input: Tensor, *args: Any) -> Any:
        packed = not isinstance(args[2], bool)
        state, flat, has_biases, layers, dropout, training, bidirectional = args[1:] if packed else args[:-1]
        first, directions = (state,) if isinstance(state, Tensor) else tuple(state), 1 + bidirectional
        if packed:
            x, sizes = input, tuple(args[0].tolist())
        elif input.dim() == 3:
            x = input.transpose(0, 1) if args[-1] else input
            x, sizes = x.flatten(0, 1), (x.shape[1],) * len(x)
        else:
            return NotImplemented
        width, weights = len(flat) // (layers * directions), []
        for start in range(0, len(flat), width):
            given = flat[start : start + width]
            biases = given[2:4] if has_biases else (None, None)
            weights.append(Weights(given[0], given[1], biases[0], biases[1], given[-1] if width % 2 else None))
        fused = cell.states == 2 and not packed and width % 2 == 0
        stack = Stack(cell, sizes, layers, directions, dropout if training else 0.0)
        result = _recur_under_autocast(x, first, stack, weights, fused)
        if packed or result is NotImplemented:
            return result
        y = reshaped(result[0], (len(sizes), sizes[0], -1))  # a view would lose its hooks to an edit in place
        return y.transpose(0, 1) if args[-1] else y, *result[1:]

    return twin(stock, autocast=None)(functional)


def _cell_functional(cell: Cell, stock: Any) -> Any:
    def functional(
        input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Any:
        first = [part.unsqueeze(0) for part in ((hx,) if isinstance(hx, Tensor) else hx)]
        if input.dim() != 2 or len(first) != cell.states:
            return NotImplemented
        result = _recur_under_autocast(
            input, first, Stack(cell, (len(input),)), [Weights(w_ih, w_hh, b_ih, b_hh, None)], False
        )
        if result is NotImplemented:
            return result
        return result[0] if len(first) == 1 else (result[0], reshaped(result[2], result[2].shape[1:]))

    return twin(stock, autocast=None)(functional)


rnn_tanh = _sequence_functional(TANH, torch.rnn_tanh)
rnn_relu = _sequence_functional(RELU, torch.rnn_relu)
lstm = _sequence_functional(LONG_SHORT_TERM, torch.lstm)
gru = _sequence_functional(GATED, torch.gru)
rnn_tanh_cell = _cell_functional(TANH, torch.rnn_tanh_cell)
rnn_relu_cell = _cell_functional(RELU, torch.rnn_relu_cell)
lstm_cell = _cell_functional(LONG_SHORT_TERM, torch.lstm_cell)
gru_cell = _cell_functional(GATED, torch.gru_cell)


# PyTorch's modules only check shapes, sort packed batches and make the first state. They then call the functions above.


class RNN(nn.RNN):
    forward = routed(nn.RNN)


class LSTM(nn.LSTM):
    forward = routed(nn.LSTM)


class GRU(nn.GRU):
    forward = routed(nn.GRU)


class RNNCell(nn.RNNCell):
    forward = routed(nn.RNNCell)


class LSTMCell(nn.LSTMCell):
    forward = routed(nn.LSTMCell)


class GRUCell(nn.GRUCell):
    forward = routed(nn.GRUCell)

"""RNN, LSTM and GRU, over a sequence or for one step. PyTorch's modules call these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.core.application import stand_in
from torch_backprop.core.layout import reshaped
from torch_backprop.core.twins import autocasting, with_autocast
from torch_backprop.layers.noise import new_key
from torch_backprop.layers.recurrent import cells
from torch_backprop.layers.recurrent.stack import RecurrentFunction, Stack, Weights
from torch_backprop.twins.arguments import alike


def _recur(x: Tensor, first: Sequence[Tensor], stack: Stack, weights: list[Weights]) -> Any:
    gates, count, batch = stack.cell.input_parts, stack.layers * stack.directions, stack.sizes[0]
    if (
        len(first) != stack.cell.state_parts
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
    fused = fused and x.dtype is not torch.float16
    lowered = fused or not x.is_cpu or stack.cell.input_parts == 1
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


def _sequence_functional(cell: type[cells.Cell], stock: Any, module: type[nn.Module]) -> Any:
    def functional(input: Tensor, *args: Any) -> Any:
        return stand_in(RecurrentFunction, own, input, stock, *args)

    def own(input: Tensor, _: Any, *args: Any) -> Any:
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
        fused = cell.state_parts == 2 and not packed and width % 2 == 0
        stack = Stack(cell, sizes, layers, directions, dropout if training else 0.0)
        result = _recur_under_autocast(x, first, stack, weights, fused)
        if packed or result is NotImplemented:
            return result
        y = reshaped(result[0], (len(sizes), sizes[0], -1))  # a view would lose its hooks to an edit in place
        return y.transpose(0, 1) if args[-1] else y, *result[1:]

    return twin(stock, RecurrentFunction, module, autocast=None)(functional)


def _cell_functional(cell: type[cells.Cell], stock: Any, module: type[nn.Module]) -> Any:
    def functional(
        input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Any:
        return stand_in(RecurrentFunction, own, input, stock, hx, w_ih, w_hh, b_ih, b_hh)

    def own(input: Tensor, _: Any, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Any:
        first = [part.unsqueeze(0) for part in ((hx,) if isinstance(hx, Tensor) else hx)]
        if input.dim() != 2 or len(first) != cell.state_parts:
            return NotImplemented
        result = _recur_under_autocast(
            input, first, Stack(cell, (len(input),)), [Weights(w_ih, w_hh, b_ih, b_hh, None)], False
        )
        if result is NotImplemented:
            return result
        return result[0] if len(first) == 1 else (result[0], reshaped(result[2], result[2].shape[1:]))

    return twin(stock, RecurrentFunction, module, autocast=None)(functional)


rnn_tanh = _sequence_functional(cells.TanhCell, torch.rnn_tanh, nn.RNN)
rnn_relu = _sequence_functional(cells.ReLUCell, torch.rnn_relu, nn.RNN)
lstm = _sequence_functional(cells.LSTMCell, torch.lstm, nn.LSTM)
gru = _sequence_functional(cells.GRUCell, torch.gru, nn.GRU)
rnn_tanh_cell = _cell_functional(cells.TanhCell, torch.rnn_tanh_cell, nn.RNNCell)
rnn_relu_cell = _cell_functional(cells.ReLUCell, torch.rnn_relu_cell, nn.RNNCell)
lstm_cell = _cell_functional(cells.LSTMCell, torch.lstm_cell, nn.LSTMCell)
gru_cell = _cell_functional(cells.GRUCell, torch.gru_cell, nn.GRUCell)

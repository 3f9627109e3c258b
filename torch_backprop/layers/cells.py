"""One time step of each recurrent layer. Every argument is a tuple with one tensor for each gate or part of the state.

`from_x` and `from_h` are the input and the previous output, each after its linear layer. `record` turns them into the
step's gates, from which `advance` makes the next state with no matrix product. Only gates are saved: backward advances
through them again to get the states back.

`backward` gives the gradients of `from_x`, of `from_h`, and of the previous state apart from its path through `from_h`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Parts = tuple[Tensor, ...]
Gradients = tuple[Parts, Parts, tuple[Any, ...]]


class Cell(NamedTuple):
    record: Callable[[Parts, Parts], Parts]
    advance: Callable[[Parts, Parts], Parts]
    backward: Callable[[Parts, Parts, Parts], Gradients]
    gates: int = 1
    recorded: int = 1
    states: int = 1
    adds: bool = True  # it uses only from_x + from_h, so the two have one gradient


# The plain RNN: h = f(from_x + from_h), where f is tanh or ReLU.


def tanh_record(from_x: Parts, from_h: Parts) -> Parts:
    return (torch.tanh(from_x[0] + from_h[0]),)


def relu_record(from_x: Parts, from_h: Parts) -> Parts:
    total = from_x[0] + from_h[0]
    return (torch.where(total <= 0, 0.0, total),)


def plain_advance(record: Parts, before: Parts) -> Parts:
    return record


def tanh_backward(record: Parts, before: Parts, dafter: Parts) -> Gradients:
    dsum = (dafter[0] * (1 - record[0] * record[0]),)
    return dsum, dsum, (0.0,)


def relu_backward(record: Parts, before: Parts, dafter: Parts) -> Gradients:
    dsum = (torch.where(record[0] <= 0, 0.0, dafter[0]),)
    return dsum, dsum, (0.0,)


# The LSTM: c = f c_before + i g, and h = o tanh(c).


def lstm_record(from_x: Parts, from_h: Parts) -> Parts:
    (xi, xf, xg, xo), (hi, hf, hg, ho) = from_x, from_h
    return torch.sigmoid(xi + hi), torch.sigmoid(xf + hf), torch.tanh(xg + hg), torch.sigmoid(xo + ho)


def lstm_advance(record: Parts, before: Parts) -> Parts:
    i, f, g, o = record
    c = f * before[1] + i * g
    return o * torch.tanh(c), c


def lstm_backward(record: Parts, before: Parts, dafter: Parts) -> Gradients:
    """The gradient of c passes to the step before with only a factor of f, which is why it does not vanish."""
    (i, f, g, o), (_, c_before), (dh, dc) = record, before, dafter
    squashed = torch.tanh(f * c_before + i * g)
    dc = dc + dh * o * (1 - squashed * squashed)
    dsum = dc * g * i * (1 - i), dc * c_before * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)
    return dsum, dsum, (0.0, dc * f)


# The GRU: h = (1 - z) n + z h_before, where n = tanh(from_x + r from_h).


def gru_record(from_x: Parts, from_h: Parts) -> Parts:
    (xr, xz, xn), (hr, hz, hn) = from_x, from_h
    r = torch.sigmoid(xr + hr)
    return r, torch.sigmoid(xz + hz), torch.tanh(xn + r * hn), hn


def gru_advance(record: Parts, before: Parts) -> Parts:
    _, z, n, _ = record
    return (n + z * (before[0] - n),)


def gru_backward(record: Parts, before: Parts, dafter: Parts) -> Gradients:
    (r, z, n, hn), (h_before,), (dh,) = record, before, dafter
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hn * r * (1 - r), dh * (h_before - n) * z * (1 - z)
    return (dr, dz, dn), (dr, dz, dn * r), (dh * z,)


TANH = Cell(tanh_record, plain_advance, tanh_backward)
RELU = Cell(relu_record, plain_advance, relu_backward)
LONG_SHORT_TERM = Cell(lstm_record, lstm_advance, lstm_backward, gates=4, recorded=4, states=2)
GATED = Cell(gru_record, gru_advance, gru_backward, gates=3, recorded=4, adds=False)

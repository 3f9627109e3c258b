"""One time step of each recurrent layer.

`from_x` and `from_h` are the input and the previous output, each after its linear layer. A step turns them into a
record, from which `advance` makes the next state with no matrix product. Only records are saved: backward advances
through them again to get the states back.
"""

from typing import NamedTuple

import torch
from torch import Tensor

State = tuple[Tensor, ...]  # (h,), or (h, c) for the LSTM


class Gradients(NamedTuple):
    from_x: Tensor
    from_h: Tensor
    state: tuple[Tensor | float, ...]  # of the previous state, apart from its path through `from_h`


class Plain(NamedTuple):
    """h = f(from_x + from_h), where f is tanh or ReLU. The record is h."""

    relu: bool

    def record(self, from_x: Tensor, from_h: Tensor) -> Tensor:
        return (from_x + from_h).clamp_min(0) if self.relu else (from_x + from_h).tanh()

    def advance(self, record: Tensor, state: State) -> State:
        return (record,)

    def backward(self, record: Tensor, before: State, after: State, dafter: State) -> Gradients:
        dsum = torch.where(record <= 0, 0.0, dafter[0]) if self.relu else dafter[0] * (1 - record * record)
        return Gradients(dsum, dsum, (0.0,))


def lstm_gates(i: Tensor, f: Tensor, g: Tensor, o: Tensor) -> tuple[Tensor, ...]:
    return torch.sigmoid(i), torch.sigmoid(f), torch.tanh(g), torch.sigmoid(o)


def lstm_state(i: Tensor, f: Tensor, g: Tensor, o: Tensor, c_before: Tensor) -> tuple[Tensor, ...]:
    c = f * c_before + i * g
    return o * torch.tanh(c), c


def lstm_backward(
    i: Tensor, f: Tensor, g: Tensor, o: Tensor, c_before: Tensor, c: Tensor, dh: Tensor, dc: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the four gates before their activations, and of the previous c."""
    squashed = torch.tanh(c)
    dc = dc + dh * o * (1 - squashed * squashed)
    return dc * g * i * (1 - i), dc * c_before * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o), dc * f


class LongShortTerm(NamedTuple):
    """c = f c_before + i g and h = o tanh(c), with gates i, f, o from a sigmoid and g from tanh. The record is the gates.

    The gradient of c passes to the step before with only a factor of f, which is why it does not vanish.
    """

    gates: int = 4

    def record(self, from_x: Tensor, from_h: Tensor) -> Tensor:
        return torch.cat(lstm_gates(*(from_x + from_h).chunk(4, 1)), 1)

    def advance(self, record: Tensor, state: State) -> State:
        return lstm_state(*record.chunk(4, 1), state[1])

    def backward(self, record: Tensor, before: State, after: State, dafter: State) -> Gradients:
        *dgates, dc = lstm_backward(*record.chunk(4, 1), before[1], after[1], *dafter)
        dsum = torch.cat(dgates, 1)
        return Gradients(dsum, dsum, (0.0, dc))


class Gated(NamedTuple):
    """The GRU: h = (1 - z) n + z h_before, where n = tanh(from_x + r from_h), with gates r and z from a sigmoid.

    The record is r, z, n and the part of `from_h` that r multiplies.
    """

    gates: int = 3

    def record(self, from_x: Tensor, from_h: Tensor) -> Tensor:
        (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, 1), from_h.chunk(3, 1)
        r = (xr + hr).sigmoid()
        return torch.cat([r, (xz + hz).sigmoid(), (xn + r * hn).tanh(), hn], 1)

    def advance(self, record: Tensor, state: State) -> State:
        _, z, n, _ = record.chunk(4, 1)
        return (n + z * (state[0] - n),)

    def backward(self, record: Tensor, before: State, after: State, dafter: State) -> Gradients:
        (r, z, n, hn), (dh,) = record.chunk(4, 1), dafter
        dn = dh * (1 - z) * (1 - n * n)
        dr, dz = dn * hn * r * (1 - r), dh * (before[0] - n) * z * (1 - z)
        return Gradients(torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1), (dh * z,))


Cell = Plain | LongShortTerm | Gated

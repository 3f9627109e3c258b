"""One time step of each recurrent layer.

`from_x` and `from_h` are the input and the previous output, each after its linear layer, with one part for each gate.
Only the gates are saved, since each state follows from them and the state before with no matrix product. `backward`
gives the gradients of `from_x`, of `from_h`, and of the state before, apart from its path through `from_h`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Parts = tuple[Tensor, ...]
Gradients = tuple[Parts, Parts, tuple[Any, ...]]


class Cell:
    input_parts = saved_parts = state_parts = 1
    adds = True  # it uses only from_x + from_h, so the two have one gradient

    gates: Callable[[Parts, Parts], Parts]
    next_state: Callable[[Parts, Parts], Parts]
    backward: Callable[[Parts, Parts, Parts], Gradients]


class LSTMCell(Cell):
    """c = f c_before + i g, and h = o tanh(c)."""

    input_parts, saved_parts, state_parts = 4, 4, 2

    @staticmethod
    def gates(from_x: Parts, from_h: Parts) -> Parts:
        (xi, xf, xg, xo), (hi, hf, hg, ho) = from_x, from_h
        return torch.sigmoid(xi + hi), torch.sigmoid(xf + hf), torch.tanh(xg + hg), torch.sigmoid(xo + ho)

    @staticmethod
    def next_state(gates: Parts, before: Parts) -> Parts:
        (i, f, g, o), (_, c_before) = gates, before
        c = f * c_before + i * g
        return o * torch.tanh(c), c

    @staticmethod
    def backward(gates: Parts, before: Parts, dafter: Parts) -> Gradients:
        """The gradient of c passes to the step before with only a factor of f, which is why it does not vanish."""
        (i, f, g, o), (_, c_before), (dh, dc) = gates, before, dafter
        tanh_c = torch.tanh(f * c_before + i * g)
        dc = dc + dh * o * (1 - tanh_c * tanh_c)
        di, df, dg, do = dc * g, dc * c_before, dc * i, dh * tanh_c
        dsum = di * i * (1 - i), df * f * (1 - f), dg * (1 - g * g), do * o * (1 - o)
        return dsum, dsum, (0.0, dc * f)


class GRUCell(Cell):
    """h = (1 - z) n + z h_before, where n = tanh(from_x + r from_h)."""

    input_parts, saved_parts, adds = 3, 4, False

    @staticmethod
    def gates(from_x: Parts, from_h: Parts) -> Parts:
        (xr, xz, xn), (hr, hz, hn) = from_x, from_h
        r = torch.sigmoid(xr + hr)
        return r, torch.sigmoid(xz + hz), torch.tanh(xn + r * hn), hn

    @staticmethod
    def next_state(gates: Parts, before: Parts) -> Parts:
        _, z, n, _ = gates
        return (n + z * (before[0] - n),)

    @staticmethod
    def backward(gates: Parts, before: Parts, dafter: Parts) -> Gradients:
        (r, z, n, hn), (h_before,), (dh,) = gates, before, dafter
        dn = dh * (1 - z) * (1 - n * n)
        dr, dz = dn * hn * r * (1 - r), dh * (h_before - n) * z * (1 - z)
        return (dr, dz, dn), (dr, dz, dn * r), (dh * z,)


class TanhCell(Cell):
    """h = tanh(from_x + from_h)."""

    @staticmethod
    def gates(from_x: Parts, from_h: Parts) -> Parts:
        return (torch.tanh(from_x[0] + from_h[0]),)

    @staticmethod
    def next_state(gates: Parts, before: Parts) -> Parts:
        return gates

    @staticmethod
    def backward(gates: Parts, before: Parts, dafter: Parts) -> Gradients:
        dsum = (dafter[0] * (1 - gates[0] * gates[0]),)
        return dsum, dsum, (0.0,)


class ReLUCell(TanhCell):
    """h = max(from_x + from_h, 0)."""

    @staticmethod
    def gates(from_x: Parts, from_h: Parts) -> Parts:
        total = from_x[0] + from_h[0]
        return (torch.where(total <= 0, 0.0, total),)

    @staticmethod
    def backward(gates: Parts, before: Parts, dafter: Parts) -> Gradients:
        dsum = (torch.where(gates[0] <= 0, 0.0, dafter[0]),)
        return dsum, dsum, (0.0,)

"""Padding. `amounts` runs from the last dimension backwards, as (before, after) pairs, and a negative amount crops."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function
from torch_backprop.layers.resampling.weighted_sum import ResampleFunction


class ConstantPadFunction(Function):
    """y is x with a border of `value`. The border depends on nothing, so dx is dy without it. Saves nothing."""

    family = "constantpad"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, amounts: tuple[int, ...], value: float) -> Tensor:
        ctx.amounts = amounts
        return torch.constant_pad_nd(x, amounts, value)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return torch.constant_pad_nd(dy, [-amount for amount in ctx.amounts]), None, None


class Border(NamedTuple):
    """Which cell of the input each cell of the output copies, along one dimension."""

    size: int
    before: int
    after: int
    mode: str
    taps: int = 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.before + self.size + self.after

    def kept(self) -> int:
        return min(self.before, 0) + self.size + min(self.after, 0)

    def fits(self) -> bool:
        widest = max(self.before, self.after)
        return (
            self.kept() > 0
            and {"reflect": widest < self.size, "replicate": True, "circular": widest <= self.kept()}[self.mode]
        )

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        cells, last = outputs[:, None] - self.before, self.size - 1
        if self.mode == "reflect":
            cells = last - (last - cells.abs()).abs()
        elif self.mode == "replicate":
            cells = cells.clamp(0, last)
        else:  # what is left after cropping wraps round
            first = max(-self.before, 0)
            cells = first + (cells - first) % self.kept()
        return cells, torch.ones_like(cells, dtype=dtype)


class CopyPadFunction(ResampleFunction):
    """y is x with a border copied from x, by reflection, replication or wrapping round.

    The adjoint of a copy is a sum: each cell of dx adds up dy over all the copies of that cell. Saves only shapes.
    """

    replayable = True

"""Layers whose every output pixel is a fixed weighted sum of input pixels: average pools, interpolation and padding.

The weights factor by dimension, so each dimension is handled on its own. x is (N, C, *space).
"""

from typing import Protocol

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula, widen
from torch_backprop.core.layout import arranged, memory_format


class ResampleFunction(Function):
    """y = A x for a fixed sparse matrix A, so dx = A' dy. Saves only shapes."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, axes: "tuple[Resampler, ...]", form: torch.memory_format) -> Tensor:
        ctx.axes, ctx.form = axes, memory_format(x)
        return resample(x, axes, form)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return resample_adjoint(dy, ctx.axes, ctx.form), None, None


class Resampler(Protocol):
    """A linear map from `size` cells to `count` cells."""

    @property
    def size(self) -> int: ...

    @property
    def count(self) -> int: ...

    @property
    def taps(self) -> int: ...

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The cells that these outputs read, and their weights, both (outputs, taps). Cell `size` is a zero."""


def shrinking_first(axes: tuple[Resampler, ...]) -> list[tuple[int, Resampler]]:
    """Each axis with its dimension. In this order nothing on the way is larger than both x and y."""
    numbered = list(enumerate(axes, start=2))
    return [each for shrinks in (True, False) for each in numbered if (each[1].count < each[1].size) == shrinks]


def gather_cells(x: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
    """Along the last dimension, each output is the weighted sum of its cells."""
    size = x.shape[-1]
    return (torch.where(cells < size, x[..., cells.clamp(max=size - 1)], 0.0) * weights).sum(-1)


def scatter_cells(dx: Tensor, dy: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
    """The adjoint: adds to each cell of `dx` its weight's share of each dy that read it."""
    return dx.index_add_(-1, cells.flatten(), (dy[..., None] * weights).reshape(*dy.shape[:-1], -1))


@formula
def resample(x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    y = widen(x)
    for dim, axis in shrinking_first(axes):
        table = axis.table(torch.arange(axis.count, device=x.device), y.dtype)
        y = gather_cells(y.movedim(dim, -1), *table).movedim(-1, dim)
    return arranged(y, form, x.dtype)


@formula
def resample_adjoint(dy: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    dx = widen(dy)
    for dim, axis in reversed(shrinking_first(axes)):
        lines, table = dx.movedim(dim, -1), axis.table(torch.arange(axis.count, device=dy.device), dx.dtype)
        dx = scatter_cells(lines.new_zeros(*lines.shape[:-1], axis.size + 1), lines, *table)[..., :-1].movedim(-1, dim)
    return arranged(dx, form, dy.dtype)

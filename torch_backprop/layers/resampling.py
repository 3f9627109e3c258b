"""Layers whose every output pixel is a fixed weighted sum of input pixels: average pools, interpolation and padding.

The weights factor by dimension, so each dimension is handled on its own. x is (N, C, *space).
"""

from typing import Protocol

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, arranged, in_blocks, memory_format
from torch_backprop.kernels import accelerated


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


@accelerated
def resample(x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    order, dtype, wide = shrinking_first(axes), x.dtype, torch.promote_types(x.dtype, torch.float32)
    for dim, axis in order:
        x = x.movedim(dim, -1)
        y = x.new_empty(*x.shape[:-1], axis.count, dtype=dtype if dim == order[-1][0] else wide)
        for outputs in in_blocks(axis.count, x.numel() // axis.size * axis.taps, x):
            cells, weights = axis.table(outputs, wide)
            read = torch.where(cells < axis.size, x[..., cells.clamp(max=axis.size - 1)], 0.0)
            y[..., outputs] = (read * weights).sum(-1).to(y.dtype)
        x = y.movedim(-1, dim)
    return arranged(x, form)


@accelerated
def resample_adjoint(dy: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    dtype = dy.dtype
    for dim, axis in reversed(shrinking_first(axes)):
        dy = dy.movedim(dim, -1)
        lines = dy.new_zeros(*dy.shape[:-1], axis.size + 1, dtype=torch.promote_types(dtype, torch.float32))
        for outputs in in_blocks(axis.count, dy.numel() // axis.count * axis.taps, dy):
            cells, weights = axis.table(outputs, lines.dtype)
            lines.index_add_(-1, cells.flatten(), (dy[..., outputs, None] * weights).reshape(*dy.shape[:-1], -1))
        dy = lines[..., :-1].movedim(-1, dim)
    return arranged(dy, form, dtype)


class ResampleFunction(Function):
    """y = A x for a fixed sparse matrix A, so dx = A' dy. Saves only shapes."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
        ctx.axes, ctx.form = axes, memory_format(x)
        return resample(x, axes, form)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return resample_adjoint(dy, ctx.axes, ctx.form), None, None

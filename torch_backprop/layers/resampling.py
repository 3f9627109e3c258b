"""Layers whose every output pixel is a fixed weighted sum of input pixels: average pools, interpolation and padding.

The weights factor by dimension, so each dimension is handled on its own. x is (N, C, *space).
"""

from typing import Protocol

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, arranged, memory_format
from torch_backprop.kernels import accelerated


class Resampler(Protocol):
    """A linear map from `size` cells to `count` cells."""

    @property
    def size(self) -> int: ...

    @property
    def count(self) -> int: ...

    def table(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The cells that each output reads, and their weights, both (count, taps). Cell `size` is a zero."""


@accelerated
def resample(x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    for dim, axis in enumerate(axes, start=2):
        cells, weights = axis.table(x.device, x.dtype)
        lines = torch.constant_pad_nd(x.movedim(dim, -1), (0, 1))
        x = (lines[..., cells] * weights).sum(-1).movedim(-1, dim)
    return arranged(x, form)


@accelerated
def resample_adjoint(dy: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    for dim, axis in enumerate(axes, start=2):
        cells, weights = axis.table(dy.device, dy.dtype)
        shares = dy.movedim(dim, -1).unsqueeze(-1) * weights
        lines = shares.new_zeros(*shares.shape[:-2], axis.size + 1)
        dy = lines.index_add(-1, cells.flatten(), shares.reshape(*shares.shape[:-2], -1))[..., :-1].movedim(-1, dim)
    return arranged(dy, form)


class ResampleFunction(Function):
    """y = A x for a fixed sparse matrix A, so dx = A' dy. Saves only shapes."""

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
        ctx.axes, ctx.form = axes, memory_format(x)
        return resample(x, axes, form)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return resample_adjoint(dy, ctx.axes, ctx.form), None, None

"""Resampling a block of outputs at a time. The formula makes a temporary for every tap of every output."""

import torch
from torch import Tensor

from torch_backprop.core.layout import arranged
from torch_backprop.core.paths import in_blocks
from torch_backprop.kernels import implements
from torch_backprop.layers.resampling.weighted_sum import (
    Resampler,
    gather_cells,
    resample,
    resample_adjoint,
    scatter_cells,
    shrinking_first,
)


@implements(resample, differentiable=True)
def resample_in_blocks(x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    order, dtype, wide = shrinking_first(axes), x.dtype, torch.promote_types(x.dtype, torch.float32)
    for dim, axis in order:
        x = x.movedim(dim, -1)
        y = x.new_empty(*x.shape[:-1], axis.count, dtype=dtype if dim == order[-1][0] else wide)
        for outputs in in_blocks(axis.count, x.numel() // axis.size * axis.taps, x):
            y[..., outputs] = gather_cells(x, *axis.table(outputs, wide)).to(y.dtype)
        x = y.movedim(-1, dim)
    return arranged(x, form)


@implements(resample_adjoint, differentiable=True)
def adjoint_in_blocks(dy: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    dtype = dy.dtype
    for dim, axis in reversed(shrinking_first(axes)):
        dy = dy.movedim(dim, -1)
        dx = dy.new_zeros(*dy.shape[:-1], axis.size + 1, dtype=torch.promote_types(dtype, torch.float32))
        for outputs in in_blocks(axis.count, dy.numel() // axis.count * axis.taps, dy):
            scatter_cells(dx, dy[..., outputs], *axis.table(outputs, dx.dtype))
        dy = dx[..., :-1].movedim(-1, dim)
    return arranged(dy, form, dtype)

"""PyTorch's own pools, and for where they cannot run, max pooling a block of windows at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import private
from torch_backprop.core.layout import memory_format, zeros_for
from torch_backprop.core.paths import in_blocks
from torch_backprop.kernels import implements
from torch_backprop.layers.pooling.average import Averaging
from torch_backprop.layers.pooling.maximum import as_images, max_pool, max_pool_backward, window_maxima
from torch_backprop.layers.pooling.windows import Axis, Windows
from torch_backprop.layers.resampling.weighted_sum import Resampler, resample, resample_adjoint


def _sliding_options(axes: Sequence[Axis]) -> tuple[Any, ...]:
    """Size, stride, padding, dilation and ceil_mode."""
    taps, stride, padding, dilation = zip(*[axis[2:] for axis in axes], strict=True)
    ends = [(axis.count - 1) * axis.stride + axis.dilation * (axis.taps - 1) - 2 * axis.padding for axis in axes]
    return taps, stride, padding, dilation, any(end >= axis.size for end, axis in zip(ends, axes, strict=True))


def _averaging(tensor: Tensor, axes: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]] | None:
    """The name and the options of PyTorch's op, if these axes are those of an average pool that it can run."""
    if type(axes[0]) is not Averaging or (len(axes) == 3 and tensor.itemsize < 4):
        return None
    if not axes[-1].axis.stride:
        return f"_adaptive_avg_pool{len(axes)}d", ()
    taps, stride, padding, _, ceil_mode = _sliding_options([each.axis for each in axes])
    return f"avg_pool{len(axes)}d", (taps, stride, padding, ceil_mode, axes[0].count_padding, axes[0].divisor)


@implements(resample)
def avg_pool(x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    if (op := _averaging(x, axes)) is None:
        return NotImplemented
    y = private.aten(op[0])(x, *(op[1] or ([axis.count for axis in axes],)))
    return y.contiguous(memory_format=form)


@implements(resample_adjoint)
def avg_pool_backward(dy: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    if (op := _averaging(dy, axes)) is None:
        return NotImplemented
    shape = (*dy.shape[:2], *[axis.size for axis in axes])
    unread = torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=form)
    return private.aten(f"{op[0]}_backward")(dy, unread, *op[1]).contiguous(memory_format=form)


def stock_max_pool(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    axes = windows.axes
    if axes[-1].stride:
        return private.aten(f"max_pool{len(axes)}d_with_indices")(x, *_sliding_options(axes))
    return private.aten(f"adaptive_max_pool{len(axes)}d")(x, windows.counts)


@implements(max_pool)
def max_pool_with_indices(x: Tensor, windows: Windows) -> Any:
    """PyTorch numbers each winner within its plane, and we within its window."""
    axes, form = windows.axes, memory_format(x)
    if len(axes) == 3 and x.itemsize < 4:  # its 3-d pools lack half precision on the CPU
        return NotImplemented
    y, cells = stock_max_pool(x, windows)
    offsets = torch.empty_like(y, dtype=windows.offset_dtype, memory_format=form)
    cells, flat = cells.flatten(2), offsets.flatten(2)
    for numbers in in_blocks(cells.shape[2], 4 * len(x) * x.shape[1], x):
        flat[:, :, numbers] = windows.offsets(numbers, cells[:, :, numbers]).to(offsets.dtype)
    return y.contiguous(memory_format=form), offsets


@implements(max_pool, differentiable=True)
def max_pool_in_blocks(x: Tensor, windows: Windows) -> tuple[Tensor, ...]:
    pixels, blocks = x.flatten(2), in_blocks(math.prod(windows.counts), len(x) * x.shape[1] * windows.taps, x)
    pieces = zip(*[window_maxima(pixels, numbers, windows) for numbers in blocks], strict=True)
    return tuple(as_images(torch.cat(each, 2), windows.counts, memory_format(x)) for each in pieces)


@implements(max_pool_backward, differentiable=True)
def max_pool_backward_in_blocks(dy: Tensor, offsets: Tensor, windows: Windows, form: torch.memory_format) -> Tensor:
    dx = zeros_for((*dy.shape[:2], math.prod(windows.sizes)), dy, offsets)
    dy, offsets = dy.reshape(*dy.shape[:2], -1), offsets.flatten(2)
    for numbers in in_blocks(offsets.shape[2], 4 * len(dy) * dy.shape[1], offsets):
        dx.scatter_add_(2, windows.cells(numbers, offsets[:, :, numbers].long())[0], dy[:, :, numbers])
    return as_images(dx, windows.sizes, form)

"""Tuned library primitives that stand in for a formula wherever PyTorch can run them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from torch_backprop.core import in_blocks, memory_format, paths, private

_POOLED_ELEMENTS = 1 << 13  # below this the formulas are quick enough


def weight_gradient(dy: Tensor, x: Tensor, shape: tuple[int, ...], geometry: Any) -> Tensor:
    """On cuDNN, or on oneDNN. That has no float64, where the formula is better but for many taps or wide padding."""
    if x.is_cpu and x.dtype is torch.float64 and math.prod(shape[2:]) <= 512:
        padded = [size + 2 * padding for size, padding in zip(x.shape[2:], geometry.padding, strict=True)]
        if math.prod(padded) <= 4 * math.prod(x.shape[2:]):
            return NotImplemented
    primitive = (conv1d_weight, conv2d_weight, conv3d_weight)[len(shape) - 3]
    return primitive(x, shape, dy, geometry.stride, geometry.padding, geometry.dilation, geometry.groups)


def _pools(tensor: Tensor, axes: Any) -> bool:
    """On the CPU, PyTorch's 3-d pools lack half precision."""
    large = max(tensor.numel(), math.prod([axis.size for axis in axes])) >= _POOLED_ELEMENTS if paths.eager() else False
    return large and paths.plain(tensor) and (len(axes) == 2 or tensor.itemsize >= 4)


def _sliding_options(axes: Any) -> tuple[Any, ...]:
    """Size, stride, padding, dilation and ceil_mode."""
    taps, stride, padding, dilation = zip(*[axis[2:] for axis in axes], strict=True)
    ends = [(axis.count - 1) * axis.stride + axis.dilation * (axis.taps - 1) - 2 * axis.padding for axis in axes]
    return taps, stride, padding, dilation, any(end >= axis.size for end, axis in zip(ends, axes, strict=True))


def _averaging(tensor: Tensor, axes: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The name and the options of PyTorch's op, if these axes are those of an average pool."""
    if not (hasattr(axes[0], "divisor") and _pools(tensor, axes)):
        return None
    if not axes[-1].axis.stride:
        return f"_adaptive_avg_pool{len(axes)}d", ()
    taps, stride, padding, _, ceil_mode = _sliding_options([each.axis for each in axes])
    return f"avg_pool{len(axes)}d", (taps, stride, padding, ceil_mode, axes[0].count_padding, axes[0].divisor)


def resample(x: Tensor, axes: Any, form: torch.memory_format) -> Tensor:
    if (op := _averaging(x, axes)) is None:
        return NotImplemented
    y = private.aten(op[0])(x, *(op[1] or ([axis.count for axis in axes],)))
    return y.contiguous(memory_format=form)


def resample_adjoint(dy: Tensor, axes: Any, form: torch.memory_format) -> Tensor:
    if (op := _averaging(dy, axes)) is None:
        return NotImplemented
    shape = (*dy.shape[:2], *[axis.size for axis in axes])
    unread = torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=form)
    return private.aten(f"{op[0]}_backward")(dy, unread, *op[1]).contiguous(memory_format=form)


def window_maxima(x: Tensor, windows: Any) -> Any:
    """PyTorch numbers each winner within its plane, and we within its window."""
    axes, form = windows.axes, memory_format(x)
    if not _pools(x, axes):
        return NotImplemented
    if axes[-1].stride:
        y, cells = private.aten(f"max_pool{len(axes)}d_with_indices")(x, *_sliding_options(axes))
    else:
        y, cells = private.aten(f"adaptive_max_pool{len(axes)}d")(x, windows.counts)
    offsets = torch.empty_like(y, dtype=windows.offset_dtype, memory_format=form)
    cells, flat = cells.flatten(2), offsets.flatten(2)
    for window in in_blocks(cells.shape[2], 4 * len(x) * x.shape[1], x):
        flat[:, :, window] = windows.offsets(window, cells[:, :, window]).to(offsets.dtype)
    return y.contiguous(memory_format=form), offsets

"""Convolution in one, two or three dimensions.

x is (N, inputs, *space), weight is (outputs, inputs / groups, *taps), and y is (N, outputs, *space').
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, remembered, routed, twin
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import alike, is_integer, per_dimension
from torch_backprop.layers.padding import pad
from torch_backprop.layers.sums import all_but_channels, itself


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def travel(self, x_shape: Sequence[int], weight_shape: Sequence[int]) -> list[int]:
        """How far the filter can slide along each dimension of the padded input."""
        axes = zip(x_shape[2:], weight_shape[2:], self.padding, self.dilation, strict=True)
        return [size + 2 * padding - dilation * (taps - 1) - 1 for size, taps, padding, dilation in axes]

    def output_shape(self, x_shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, ...]:
        steps = zip(self.travel(x_shape, weight_shape), self.stride, strict=True)
        return (x_shape[0], weight_shape[0], *[travel // stride + 1 for travel, stride in steps])


@accelerated
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, padding, dilation, groups = geometry
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


@accelerated
def convolve_transposed(
    y: Tensor, weight: Tensor, bias: Tensor | None, x_shape: Sequence[int], geometry: Geometry
) -> Tensor:
    """The adjoint of `convolve`: each output goes back through the filter to the cells that it read."""
    stride, padding, dilation, groups = geometry
    unread = [travel % step for travel, step in zip(geometry.travel(x_shape, weight.shape), stride, strict=True)]
    return torch.convolution(y, weight, bias, stride, padding, dilation, True, unread, groups)


@accelerated
def weight_gradient(dy: Tensor, x: Tensor, weight_shape: Sequence[int], geometry: Geometry) -> Tensor:
    """One tap of the filter is a linear layer on the pixels that it visits, so its gradient is dy' x over those."""
    stride, padding, dilation, groups = geometry
    x = torch.constant_pad_nd(x, [side for both in reversed(padding) for side in (both, both)])

    def by_group(images: Tensor) -> Tensor:  # (groups, channels in the group, N * pixels)
        return images.transpose(0, 1).reshape(groups, images.shape[1] // groups, -1)

    outputs, per_tap = by_group(dy), []
    for tap in itertools.product(*[range(taps) for taps in weight_shape[2:]]):
        visited = x
        for axis, offset in enumerate(tap):
            start, count = offset * dilation[axis], dy.shape[2 + axis]
            visited = visited[(slice(None),) * (2 + axis) + (slice(start, start + count * stride[axis], stride[axis]),)]
        per_tap.append(outputs @ by_group(visited).transpose(1, 2))
    return torch.stack(per_tap, -1).reshape(weight_shape)


def bias_gradient(dy: Tensor) -> Tensor:
    return itself.sum(dy, dims=all_but_channels(dy), keepdim=False)


class ConvFunction(Function):
    """y[n, o, p] = bias[o] + the sum over inputs i and taps t of weight[o, i, t] x[n, i, stride p + dilation t].

    Convolution is linear in x and in weight, so each gradient is an adjoint: dx is the transposed convolution of dy,
    and dweight is the correlation of x with dy.

    Saves x for dweight, and weight for dx.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        needs_dx, needs_dweight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        ctx.x_shape, ctx.weight_shape, ctx.geometry = x.shape, weight.shape, geometry
        return convolve(x, weight, bias, geometry)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        dweight = weight_gradient(dy, x, ctx.weight_shape, ctx.geometry) if needs_dweight else None
        del x  # it may have been replayed, and dx needs as much room
        dx = convolve_transposed(dy, weight, None, ctx.x_shape, ctx.geometry) if needs_dx else None
        return dx, dweight, bias_gradient(dy) if needs_dbias else None, None


@remembered
def geometry_of(
    x_shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Geometry | None:
    """None if these do not make a convolution."""
    dims = len(weight_shape) - 2
    stride, padding, dilation = (
        per_dimension(stride, dims, 1),
        per_dimension(padding, dims, 0),
        per_dimension(dilation, dims, 1),
    )
    if not (stride and padding and dilation and is_integer(groups) and groups > 0 and 0 not in weight_shape):
        return None
    geometry = Geometry(stride, padding, dilation, groups)
    channels_fit = weight_shape[0] % groups == 0 and x_shape[1] == weight_shape[1] * groups
    return geometry if channels_fit and min(geometry.travel(x_shape, weight_shape)) >= 0 else None


def _conv(dims: int, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Tensor:
        x = input.unsqueeze(0) if input.dim() == dims + 1 else input
        if not (alike(x, weight, bias) and weight is not None and x.dim() == weight.dim() == dims + 2):
            return NotImplemented
        if padding == "same" and per_dimension(stride, dims, 1) == (1,) * dims and per_dimension(dilation, dims, 1):
            reach = [
                gap * (taps - 1) for gap, taps in zip(per_dimension(dilation, dims, 1), weight.shape[2:], strict=True)
            ]
            padding = [total // 2 for total in reach]
            if any(total % 2 for total in reach):  # an even filter needs one more cell at the end
                x = pad(x, [side for total in reversed(reach) for side in (0, total % 2)])
        geometry = geometry_of(x.shape, weight.shape, stride, 0 if padding == "valid" else padding, dilation, groups)
        if geometry is None or (bias is not None and bias.shape != weight.shape[:1]):
            return NotImplemented
        y = apply(ConvFunction, x, weight, bias, geometry)
        return y.squeeze(0) if input.dim() == dims + 1 else y

    return twin(stock, Autocast.LOWER)(conv)


conv1d, conv2d, conv3d = _conv(1, F.conv1d), _conv(2, F.conv2d), _conv(3, F.conv3d)


class Conv1d(nn.Conv1d):
    forward = routed(nn.Conv1d)


class Conv2d(nn.Conv2d):
    forward = routed(nn.Conv2d)


class Conv3d(nn.Conv3d):
    forward = routed(nn.Conv3d)

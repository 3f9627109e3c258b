"""Convolution in one, two or three dimensions.

x is (N, inputs, *space), weight is (outputs, inputs / groups, *taps), and y is (N, outputs, *space'). For a transposed
convolution, weight is (inputs, outputs / groups, *taps).
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula
from torch_backprop.layers.arithmetic import all_but_channels, sum_over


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


class ConvFunction(Function):
    """y[n, o, p] = bias[o] + the sum over inputs i and taps t of weight[o, i, t] x[n, i, stride p + dilation t].

    Convolution is linear in x and in weight, so each gradient is an adjoint: dx is the transposed convolution of dy,
    and dweight is the correlation of x with dy.

    Saves x for dweight, and weight for dx.
    """

    family = "conv"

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
        del x  # frees its memory for dx, if nothing else holds it
        dx = convolve_transposed(dy, weight, None, ctx.x_shape, ctx.geometry) if needs_dx else None
        return dx, dweight, bias_gradient(dy) if needs_dbias else None, None


@formula
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, padding, dilation, groups = geometry
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


@formula
def convolve_transposed(
    y: Tensor, weight: Tensor, bias: Tensor | None, x_shape: Sequence[int], geometry: Geometry
) -> Tensor:
    """The adjoint of `convolve`: each output goes back through the filter to the cells that it read."""
    stride, padding, dilation, groups = geometry
    unread = [travel % step for travel, step in zip(geometry.travel(x_shape, weight.shape), stride, strict=True)]
    return torch.convolution(y, weight, bias, stride, padding, dilation, True, unread, groups)


@formula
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
    return sum_over(dy, all_but_channels(dy))


class ConvTransposeFunction(Function):
    """Convolution with its two passes swapped: forward is convolution's dx, and dx is a convolution of dy.

    dweight is convolution's, with x and dy in each other's places. Saves x for dweight, and weight for dx.
    """

    family = "convtranspose"

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, y_shape: tuple[int, ...], geometry: Geometry
    ) -> Tensor:
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        ctx.weight_shape, ctx.geometry = weight.shape, geometry
        return convolve_transposed(x, weight, bias, y_shape, geometry)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        dweight = weight_gradient(x, dy, ctx.weight_shape, ctx.geometry) if needs_dweight else None
        dx = convolve(dy, weight, None, ctx.geometry) if needs_dx else None
        return dx, dweight, bias_gradient(dy) if needs_dbias else None, None, None

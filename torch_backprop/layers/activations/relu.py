"""ReLU and its relatives, which are made of straight pieces.

Backward needs only to know which piece each element was on: one bit, where PyTorch keeps a whole tensor.
"""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, Positions, pointwise
from torch_backprop.layers.arithmetic import all_but_channels
from torch_backprop.layers.noise import random_bits


@pointwise
def relu(x: Tensor) -> tuple[Tensor, Tensor]:
    off = x <= 0
    return torch.where(off, 0.0, x), off


@pointwise
def relu_backward(dy: Tensor, off: Tensor) -> Tensor:
    return torch.where(off, 0.0, dy)  # selects, because 0 * inf would be NaN


class ReLUFunction(Function):
    """y = max(x, 0). The gradient stops where x <= 0, and passes elsewhere, NaN included. Saves one bit an element."""

    family = "relu"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y, off = relu(x)
        ctx.save_for_backward(off)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (off,) = ctx.saved_tensors
        return relu_backward(dy, off)


@pointwise
def threshold_forward(x: Tensor, threshold: float, value: float) -> tuple[Tensor, Tensor]:
    off = x <= threshold
    return torch.where(off, value, x), off


@pointwise
def threshold_backward(dy: Tensor, off: Tensor) -> Tensor:
    return torch.where(off, 0.0, dy)


class ThresholdFunction(Function):
    """y = x above the threshold, and a constant elsewhere, where the gradient stops. Saves one bit an element."""

    family = "threshold"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, threshold: float, value: float) -> Tensor:
        y, mask = threshold_forward(x, threshold, value)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        return threshold_backward(dy, mask), None, None


@pointwise
def leaky_relu(x: Tensor, slope: Tensor | float) -> tuple[Tensor, Tensor]:
    on = x > 0
    return torch.where(on, x, slope * x), on


@pointwise
def leaky_relu_backward(dy: Tensor, on: Tensor, slope: Tensor | float) -> Tensor:
    return torch.where(on, dy, slope * dy)


class LeakyReLUFunction(Function):
    """y = x where x > 0, and slope x elsewhere. dy/dx is 1 or the slope. Saves one bit an element."""

    family = "leakyrelu"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, slope: float) -> Tensor:
        ctx.slope = slope
        y, mask = leaky_relu(x, slope)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        return leaky_relu_backward(dy, mask, ctx.slope), None


@pointwise
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, slope * x)


@pointwise
def prelu_backward(dy: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, dy, slope * dy)


@pointwise
def prelu_slope_backward(dy: Tensor, x: Tensor) -> Tensor:
    return torch.where(x > 0, 0.0, dy * x)


def per_channel(slope: Tensor, x: Tensor) -> Tensor:
    return slope.reshape([slope.numel() if dim == 1 else 1 for dim in range(x.dim())])


class PReLUFunction(Function):
    """Leaky ReLU with a learned slope for each channel. dslope is the sum of dy x where x <= 0. Saves x."""

    family = "prelu"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return prelu(x, per_channel(slope, x))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, slope = ctx.saved_tensors
        needs_dx, needs_dslope = ctx.needs_input_grad
        dims = all_but_channels(x) if slope.numel() > 1 else tuple(range(x.dim()))
        dslope = prelu_slope_backward.sum(dy, x, dims=dims).reshape(slope.shape) if needs_dslope else None
        return prelu_backward(dy, x, per_channel(slope, x)) if needs_dx else None, dslope


@pointwise
def random_slopes(position: Tensor, key1: Tensor, key2: Tensor, lower: float, upper: float) -> Tensor:
    return lower + (upper - lower) / 2**24 * (random_bits(position, key1, key2) >> 8)


class RReLUFunction(Function):
    """Leaky ReLU with a random slope for each element. Saves one bit an element, and the key that gives the slopes."""

    family = "rrelu"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, key1: Tensor, key2: Tensor, lower: float, upper: float) -> Tensor:
        ctx.lower, ctx.upper = lower, upper
        slopes = random_slopes(Positions(x.contiguous()), key1, key2, lower, upper)
        y, on = leaky_relu(x, slopes)
        ctx.save_for_backward(on, key1, key2)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        on, key1, key2 = ctx.saved_tensors
        slopes = random_slopes(Positions(dy.contiguous()), key1, key2, ctx.lower, ctx.upper)
        return leaky_relu_backward(dy, on, slopes), None, None, None, None

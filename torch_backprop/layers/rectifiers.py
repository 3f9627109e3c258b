"""ReLU and its relatives, which are made of straight pieces.

Backward needs only to know which piece each element was on: one bit, where PyTorch keeps a whole tensor.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, destination, save_packed, saved_packed, twin
from torch_backprop.kernels import Positions, pointwise
from torch_backprop.layers.arguments import alike
from torch_backprop.layers.noise import new_key, scrambled
from torch_backprop.layers.sums import all_but_channels


@pointwise
def rectified(x: Tensor) -> tuple[Tensor, Tensor]:
    off = x <= 0
    return torch.where(off, 0.0, x), off


@pointwise
def blocked(dy: Tensor, off: Tensor) -> Tensor:
    return torch.where(off, 0.0, dy)  # selects, because 0 * inf would be NaN


class ReLUFunction(Function):
    """y = max(x, 0). The gradient stops where x <= 0, and passes elsewhere, NaN included. Saves one bit an element."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y, mask = rectified(x, out=destination(ctx))
        save_packed(ctx, mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return blocked(dy, saved_packed(ctx))


@twin(F.relu)
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(ReLUFunction, input, inplace=inplace)


class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


@pointwise
def thresholded(x: Tensor, threshold: float, value: float) -> tuple[Tensor, Tensor]:
    off = x <= threshold
    return torch.where(off, value, x), off


class ThresholdFunction(Function):
    """y = x above the threshold, and a constant elsewhere, where the gradient stops. Saves one bit an element."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, threshold: float, value: float) -> Tensor:
        y, mask = thresholded(x, threshold, value, out=destination(ctx))
        save_packed(ctx, mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return blocked(dy, saved_packed(ctx)), None, None


@twin(F.threshold)
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return apply(ThresholdFunction, input, float(threshold), float(value), inplace=inplace)


class Threshold(nn.Threshold):
    def forward(self, input: Tensor) -> Tensor:
        return threshold(input, self.threshold, self.value, self.inplace)


@pointwise
def leaky(x: Tensor, slope: Tensor | float) -> tuple[Tensor, Tensor]:
    on = x > 0
    return torch.where(on, x, slope * x), on


@pointwise
def leaky_backward(dy: Tensor, on: Tensor, slope: Tensor | float) -> Tensor:
    return torch.where(on, dy, slope * dy)


class LeakyReLUFunction(Function):
    """y = x where x > 0, and slope x elsewhere. dy/dx is 1 or the slope. Saves one bit an element."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, slope: float) -> Tensor:
        y, mask = leaky(x, slope, out=destination(ctx))
        save_packed(ctx, mask)
        ctx.slope = slope
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return leaky_backward(dy, saved_packed(ctx), ctx.slope), None


@twin(F.leaky_relu)
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return apply(LeakyReLUFunction, input, float(negative_slope), inplace=inplace)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


@pointwise
def learned_leak(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, slope * x)


@pointwise
def learned_leak_backward(dy: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, dy, slope * dy)


@pointwise
def slope_backward(dy: Tensor, x: Tensor) -> Tensor:
    return torch.where(x > 0, 0.0, dy * x)


def per_channel(slope: Tensor, x: Tensor) -> Tensor:
    return slope.reshape([slope.numel() if dim == 1 else 1 for dim in range(x.dim())])


class PReLUFunction(Function):
    """Leaky ReLU with a learned slope for each channel. dslope is the sum of dy x where x <= 0. Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return learned_leak(x, per_channel(slope, x), out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, slope = ctx.saved_tensors
        needs_dx, needs_dslope = ctx.needs_input_grad
        dims = all_but_channels(x) if slope.numel() > 1 else tuple(range(x.dim()))
        dslope = slope_backward.sum(dy, x, dims=dims).reshape(slope.shape) if needs_dslope else None
        return learned_leak_backward(dy, x, per_channel(slope, x)) if needs_dx else None, dslope


@twin(F.prelu, Autocast.LOWER)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    channels = input.shape[1] if input.dim() > 1 else 1
    valid = alike(input, weight) and weight.dim() <= 1 and weight.numel() in (1, channels)
    return apply(PReLUFunction, input, weight) if valid else NotImplemented


class PReLU(nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)


@pointwise
def random_slopes(position: Tensor, key1: Tensor, key2: Tensor, lower: float, upper: float) -> Tensor:
    return lower + (upper - lower) / 2**24 * (scrambled(position, key1, key2) >> 8)


class RReLUFunction(Function):
    """Leaky ReLU with a random slope for each element. Saves one bit an element, and the key that gives the slopes."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, key1: Tensor, key2: Tensor, lower: float, upper: float) -> Tensor:
        y, on = leaky(x, random_slopes(Positions(x.contiguous()), key1, key2, lower, upper), out=destination(ctx))
        save_packed(ctx, on, key1, key2)
        ctx.lower, ctx.upper = lower, upper
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        on, key1, key2 = saved_packed(ctx)
        slopes = random_slopes(Positions(dy.contiguous()), key1, key2, ctx.lower, ctx.upper)
        return leaky_backward(dy, on, slopes), None, None, None, None


@twin(F.rrelu)
def rrelu(
    input: Tensor, lower: float = 1.0 / 8, upper: float = 1.0 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if not -math.inf < lower <= upper < math.inf:
        return NotImplemented
    x = input if inplace else input.contiguous()  # as PyTorch's result is
    if not training:
        return apply(LeakyReLUFunction, x, (lower + upper) / 2, inplace=inplace)
    return apply(RReLUFunction, x, *new_key(input.device), float(lower), float(upper), inplace=inplace)


class RReLU(nn.RReLU):
    def forward(self, input: Tensor) -> Tensor:
        return rrelu(input, self.lower, self.upper, self.training, self.inplace)

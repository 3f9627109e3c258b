"""The hard activations, which are built on clamping."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise, private
from torch_backprop.layers.activations.relu import threshold_backward

PASSES_AT_THE_BOUND = private.clamp_passes_at_its_bound()


def clamp_min(x: Tensor, floor: float) -> Tensor:
    return torch.where(x < floor, floor, x)


def passes_clamp(x: Tensor, floor: float) -> Tensor:
    """Where the gradient of max(x, floor) passes. At the kink itself, either choice is a subgradient."""
    return (x > floor) | ((x == floor) & PASSES_AT_THE_BOUND)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return torch.where(x < low, low, torch.where(x > high, high, x))


@pointwise
def hardtanh(x: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return clamp(x, low, high), ~((x > low) & (x < high))


class HardtanhFunction(Function):
    """y = x clamped to [low, high]. The gradient passes strictly between them. Saves one bit an element."""

    family = "hardtanh"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, low: float, high: float) -> Tensor:
        y, mask = hardtanh(x, low, high)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        return threshold_backward(dy, mask), None, None


@pointwise
def hardsigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return clamp(x + 3, 0.0, 6.0) / 6, (x > -3) & (x < 3)


@pointwise
def hardsigmoid_backward(dy: Tensor, rising: Tensor) -> Tensor:
    return torch.where(rising, dy / 6, 0.0)


class HardsigmoidFunction(Function):
    """y rises in a straight line from 0 at x = -3 to 1 at x = 3, with slope 1/6. Saves one bit an element."""

    family = "hardsigmoid"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y, mask = hardsigmoid(x)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (mask,) = ctx.saved_tensors
        return hardsigmoid_backward(dy, mask)


@pointwise
def hardswish(x: Tensor) -> Tensor:
    return x * clamp(x + 3, 0.0, 6.0) / 6


@pointwise
def hardswish_backward(dy: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= -3, 0.0, torch.where(x < 3, dy * (x / 3 + 0.5), dy))


class HardswishFunction(Function):
    """y = x hardsigmoid(x). dy/dx is 0 up to x = -3, then x / 3 + 1/2, and 1 from x = 3. Saves x."""

    family = "hardswish"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return hardswish(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return hardswish_backward(dy, x)

"""Activations that flatten the middle of the line."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise
from torch_backprop.layers.activations.relu import threshold_backward


@pointwise
def shrink(x: Tensor, radius: float, pull: float) -> tuple[Tensor, Tensor]:
    moved = torch.where(x > 0, x - pull, x + pull)
    return torch.where(torch.abs(x) <= radius, 0.0, moved), ~(torch.abs(x) > radius)


class ShrinkFunction(Function):
    """y = 0 within `radius` of 0, where the gradient stops. Beyond, it is x moved `pull` closer to 0, with slope 1.

    Hardshrink has no pull, and Softshrink pulls by the radius. Saves one bit an element.
    """

    family = "shrink"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, radius: float, pull: float) -> Tensor:
        y, mask = shrink(x, radius, pull)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        return threshold_backward(dy, mask), None, None


@pointwise
def tanhshrink(x: Tensor) -> Tensor:
    return x - torch.tanh(x)


@pointwise
def tanhshrink_backward(dy: Tensor, x: Tensor) -> Tensor:
    return dy * torch.tanh(x) * torch.tanh(x)


class TanhshrinkFunction(Function):
    """y = x - tanh(x), and dy/dx = tanh(x)^2. Saves x."""

    family = "tanhshrink"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return tanhshrink(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return tanhshrink_backward(dy, x)

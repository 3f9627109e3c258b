"""Losses on the difference d = x - target. The target's gradient is always minus that of x."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise
from torch_backprop.losses.reduction import reduce_backward, reduce_formula


@pointwise
def squared_error(x: Tensor, target: Tensor) -> Tensor:
    return (x - target) * (x - target)


@pointwise
def squared_error_backward(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return 2 * (x - target) * dlosses


class MSEFunction(Function):
    """loss = d^2, with no factor of 1/2, so dx = 2 d. Saves x and target."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.reduction = reduction
        return reduce_formula(squared_error, reduction, x, target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dx = squared_error_backward(x, target, reduce_backward(dloss, ctx.reduction, x.numel()))
        return dx, -dx if ctx.needs_input_grad[1] else None, None


@pointwise
def absolute_error(x: Tensor, target: Tensor) -> Tensor:
    return torch.abs(x - target)


@pointwise
def absolute_error_backward(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return torch.where(x > target, dlosses, torch.where(x < target, -dlosses, 0.0))


class L1Function(Function):
    """loss = |d|, so dx = sign(d), which is 0 at the kink. Saves x and target."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.reduction = reduction
        return reduce_formula(absolute_error, reduction, x, target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dx = absolute_error_backward(x, target, reduce_backward(dloss, ctx.reduction, x.numel()))
        return dx, -dx if ctx.needs_input_grad[1] else None, None


@pointwise
def huber(x: Tensor, target: Tensor, delta: float, scale: float) -> Tensor:
    size = torch.abs(x - target)
    return scale * torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


@pointwise
def huber_backward(x: Tensor, target: Tensor, delta: float, scale: float, dlosses: Tensor) -> Tensor:
    d = x - target
    return scale * torch.where(d <= -delta, -delta, torch.where(d >= delta, delta, d)) * dlosses


class HuberFunction(Function):
    """loss = d^2 / 2 within `delta` of 0, and carries on in a straight line beyond, so dx is d clamped to that range.

    Smooth L1 is the same loss with scale = 1 / delta. Saves x and target.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, delta: float, scale: float, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.delta, ctx.scale, ctx.reduction = delta, scale, reduction
        return reduce_formula(huber, reduction, x, target, delta, scale)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dx = huber_backward(x, target, ctx.delta, ctx.scale, reduce_backward(dloss, ctx.reduction, x.numel()))
        return dx, -dx if ctx.needs_input_grad[1] else None, None, None, None

"""Losses on the difference d = x - target. The target's gradient is always minus that of x."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, private, twin, with_autocast
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arithmetic import add, multiply
from torch_backprop.layers.clipping import clamp
from torch_backprop.losses.reduction import REDUCTIONS, chosen, in_common, reduced, reduced_formula, unreduced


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
        return reduced_formula(squared_error, reduction, x, target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dx = squared_error_backward(x, target, unreduced(dloss, ctx.reduction, x.numel()))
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
        return reduced_formula(absolute_error, reduction, x, target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dx = absolute_error_backward(x, target, unreduced(dloss, ctx.reduction, x.numel()))
        return dx, -dx if ctx.needs_input_grad[1] else None, None


@pointwise
def robust_error(x: Tensor, target: Tensor, delta: float, scale: float) -> Tensor:
    size = torch.abs(x - target)
    return scale * torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


@pointwise
def robust_error_backward(x: Tensor, target: Tensor, delta: float, scale: float, dlosses: Tensor) -> Tensor:
    return scale * clamp(x - target, -delta, delta) * dlosses


class HuberFunction(Function):
    """loss = d^2 / 2 within `delta` of 0, and carries on in a straight line beyond, so dx is d clamped to that range.

    Smooth L1 is the same loss with scale = 1 / delta. Saves x and target.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, delta: float, scale: float, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.delta, ctx.scale, ctx.reduction = delta, scale, reduction
        return reduced_formula(robust_error, reduction, x, target, delta, scale)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dx = robust_error_backward(x, target, ctx.delta, ctx.scale, unreduced(dloss, ctx.reduction, x.numel()))
        return dx, -dx if ctx.needs_input_grad[1] else None, None, None, None


def _loss(op: type[Function], x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, *options: float) -> Any:
    if reduction not in REDUCTIONS or (weight is not None and weight.shape != x.shape) or not target.numel():
        return NotImplemented
    if x.shape != target.shape:  # nearly always a mistake
        warnings.warn(
            f"Using a target size ({target.shape}) that is different to the input size ({x.shape}). "
            "This will likely lead to incorrect results due to broadcasting. Please ensure they have the same size.",
            stacklevel=4,
        )
    if weight is None:
        return with_autocast(Autocast.FLOAT32, apply, x, op, *in_common(x, target), *options, reduction)
    if op is MSEFunction:  # as in PyTorch, only the difference is saved, so x may be edited afterwards
        x, target = add(x, target, alpha=-1), target.new_zeros(())
    losses = multiply(apply(op, *in_common(x, target), *options, "none"), weight)
    return reduced(losses, reduction, None if options else weight.sum())  # Huber's mean ignores the weights' total


@twin(F.mse_loss, autocast=None)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _loss(MSEFunction, input, target, weight, chosen(size_average, reduce, reduction))


class MSELoss(nn.MSELoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


@twin(F.l1_loss, autocast=None)
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _loss(L1Function, input, target, weight, chosen(size_average, reduce, reduction))


class L1Loss(nn.L1Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


@twin(F.smooth_l1_loss, autocast=None)
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if beta == 0:
        return _loss(L1Function, input, target, None, reduction)
    return _loss(HuberFunction, input, target, None, reduction, float(beta), 1 / beta) if beta > 0 else NotImplemented


class SmoothL1Loss(nn.SmoothL1Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


@twin(F.huber_loss, Autocast.FLOAT32)
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    wider = target.is_floating_point() and target.itemsize > input.itemsize  # PyTorch does not promote this result
    if not delta > 0 or (wider and (target.dtype is torch.float64 or not private.autocast_active())):
        return NotImplemented
    return _loss(HuberFunction, input, target, weight, reduction, float(delta), 1.0)


class HuberLoss(nn.HuberLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return huber_loss(input, target, self.reduction, self.delta)

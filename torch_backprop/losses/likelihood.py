"""Negative log-likelihoods of the target under a predicted distribution."""

import math

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, differentiating, pointwise
from torch_backprop.layers.activations.hard import clamp_min
from torch_backprop.losses.reduction import reduce_backward, reduce_formula

LOG_TWO_PI = math.log(2 * math.pi)


def log_factorial(target: Tensor, full: float) -> Tensor:
    """Stirling's approximation, if `full` is 1, for targets above 1."""
    safe = clamp_min(target, 1.0)
    return torch.where(target > 1, full * ((safe + 0.5) * torch.log(safe) - safe + 0.5 * LOG_TWO_PI), 0.0)


@pointwise
def poisson_from_log_rate(x: Tensor, target: Tensor, full: float) -> Tensor:
    return torch.exp(x) - target * x + log_factorial(target, full)


@pointwise
def poisson_from_rate(x: Tensor, target: Tensor, full: float, eps: float) -> Tensor:
    return x - target * torch.log(x + eps) + log_factorial(target, full)


@pointwise
def poisson_from_log_rate_backward(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return dlosses * (torch.exp(x) - target)


@pointwise
def poisson_from_rate_backward(x: Tensor, target: Tensor, dlosses: Tensor, eps: float) -> Tensor:
    return dlosses * (1 - target / (x + eps))


class PoissonNLLFunction(Function):
    """loss = rate - target log(rate), plus log(target!) if `full`, where x is the rate or its log.

    For the log, dx = rate - target. For the rate, dx = 1 - target / rate. Saves x and target.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, target: Tensor, is_log: bool, full: bool, eps: float, reduction: str
    ) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.is_log, ctx.full, ctx.eps, ctx.reduction = is_log, full, eps, reduction
        if is_log:
            return reduce_formula(poisson_from_log_rate, reduction, x, target, float(full))
        return reduce_formula(poisson_from_rate, reduction, x, target, float(full), eps)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dlosses, dx, dtarget = reduce_backward(dloss, ctx.reduction, x.numel()), None, None
        if ctx.needs_input_grad[0] and ctx.is_log:
            dx = poisson_from_log_rate_backward(x, target, dlosses)
        elif ctx.needs_input_grad[0]:
            dx = poisson_from_rate_backward(x, target, dlosses, ctx.eps)
        if ctx.needs_input_grad[1]:
            safe = clamp_min(target, 1.0)
            stirling = torch.where(target > 1, safe.log() + 0.5 / safe, 0.0) if ctx.full else 0.0
            dtarget = dlosses * (stirling - (x if ctx.is_log else (x + ctx.eps).log()))
        return dx, dtarget, None, None, None, None


@pointwise
def gaussian(x: Tensor, target: Tensor, variance: Tensor, eps: float, constant: float) -> Tensor:
    variance = clamp_min(variance, eps)
    return 0.5 * (torch.log(variance) + (x - target) * (x - target) / variance + constant)


@pointwise
def gaussian_backward(
    x: Tensor, target: Tensor, variance: Tensor, eps: float, dlosses: Tensor
) -> tuple[Tensor, Tensor]:
    precision = 1 / clamp_min(variance, eps)
    dx = (x - target) * precision
    return dlosses * dx, dlosses * 0.5 * (precision - dx * dx)


class GaussianNLLFunction(Function):
    """loss = (log(variance) + d^2 / variance) / 2, where d = x - target and the variance is at least eps.

    dx = d / variance = -dtarget, and dvariance = (1 / variance - dx^2) / 2, which passes the floor. Saves all three.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, target: Tensor, variance: Tensor, full: bool, eps: float, reduction: str
    ) -> Tensor:
        ctx.save_for_backward(x, target, variance)
        ctx.eps, ctx.reduction = eps, reduction
        return reduce_formula(gaussian, reduction, x, target, variance, eps, LOG_TWO_PI if full else 0.0, leader=2)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, variance = ctx.saved_tensors
        if differentiating():  # second derivatives pass the floor too
            variance = variance.detach().clamp_min(ctx.eps) + (variance - variance.detach())
        floor = -math.inf if differentiating() else ctx.eps
        dx, dvariance = gaussian_backward(x, target, variance, floor, reduce_backward(dloss, ctx.reduction, x.numel()))
        return dx, -dx if ctx.needs_input_grad[1] else None, dvariance, None, None, None

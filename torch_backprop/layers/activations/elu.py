"""Smooth rectifiers: straight for large x, and levelling off exponentially below 0."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@pointwise
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, x, torch.log1p(torch.exp(beta * x)) / beta)


@pointwise
def softplus_backward(dy: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, dy, dy * torch.sigmoid(beta * x))


class SoftplusFunction(Function):
    """y = log(1 + exp(beta x)) / beta, or x itself past the threshold. dy/dx = sigmoid(beta x). Saves x."""

    family = "softplus"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, beta: float, threshold: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.beta, ctx.threshold = beta, threshold
        return softplus(x, beta, threshold)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return softplus_backward(dy, x, ctx.beta, ctx.threshold), None, None


@pointwise
def elu(x: Tensor, alpha: float, rate: float, scale: float) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * torch.expm1(rate * x))


@pointwise
def elu_backward(dy: Tensor, x: Tensor, alpha: float, rate: float, scale: float) -> Tensor:
    below = torch.where(x >= 0, 0.0, x)  # an overflow in the unused branch would make the second derivative NaN
    return scale * torch.where(x > 0, dy, dy * (alpha * rate) * torch.exp(rate * below))


class ELUFunction(Function):
    """y = scale x above 0, and scale alpha (exp(rate x) - 1) elsewhere, where dy/dx = scale alpha rate exp(rate x).

    ELU sets alpha, CELU also sets rate = 1 / alpha, and SELU fixes alpha and scale. Saves x.
    """

    family = "elu"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, alpha: float, rate: float, scale: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.alpha, ctx.rate, ctx.scale = alpha, rate, scale
        return elu(x, alpha, rate, scale)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return elu_backward(dy, x, ctx.alpha, ctx.rate, ctx.scale), None, None, None

"""Smooth rectifiers: straight for large x, and levelling off exponentially below 0."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, destination, twin
from torch_backprop.kernels import pointwise

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@pointwise
def softened(x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, x, torch.log1p(torch.exp(beta * x)) / beta)


@pointwise
def softened_backward(dy: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, dy, dy * torch.sigmoid(beta * x))


class SoftplusFunction(Function):
    """y = log(1 + exp(beta x)) / beta, or x itself past the threshold. dy/dx = sigmoid(beta x). Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, beta: float, threshold: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.beta, ctx.threshold = beta, threshold
        return softened(x, beta, threshold, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return softened_backward(dy, x, ctx.beta, ctx.threshold), None, None


@twin(F.softplus, Autocast.FLOAT32_OFF_CPU)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return apply(SoftplusFunction, input, float(beta), float(threshold))


class Softplus(nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta, self.threshold)


@pointwise
def levelled(x: Tensor, alpha: float, rate: float, scale: float) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * torch.expm1(rate * x))


@pointwise
def levelled_backward(dy: Tensor, x: Tensor, alpha: float, rate: float, scale: float) -> Tensor:
    below = torch.where(x >= 0, 0.0, x)  # an overflow in the unused branch would make the second derivative NaN
    return scale * torch.where(x > 0, dy, dy * (alpha * rate) * torch.exp(rate * below))


class ELUFunction(Function):
    """y = scale x above 0, and scale alpha (exp(rate x) - 1) elsewhere, where dy/dx = scale alpha rate exp(rate x).

    ELU sets alpha, CELU also sets rate = 1 / alpha, and SELU fixes alpha and scale. Saves x.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, alpha: float, rate: float, scale: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.alpha, ctx.rate, ctx.scale = alpha, rate, scale
        return levelled(x, alpha, rate, scale, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return levelled_backward(dy, x, ctx.alpha, ctx.rate, ctx.scale), None, None, None


@twin(F.elu)
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return apply(ELUFunction, input, float(alpha), 1.0, 1.0, inplace=inplace)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        return elu(input, self.alpha, self.inplace)


@twin(F.celu)
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return apply(ELUFunction, input, float(alpha), 1 / alpha, 1.0, inplace=inplace) if alpha else NotImplemented


class CELU(nn.CELU):
    def forward(self, input: Tensor) -> Tensor:
        return celu(input, self.alpha, self.inplace)


@twin(F.selu)
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(ELUFunction, input, SELU_ALPHA, 1.0, SELU_SCALE, inplace=inplace)


class SELU(nn.SELU):
    def forward(self, input: Tensor) -> Tensor:
        return selu(input, self.inplace)

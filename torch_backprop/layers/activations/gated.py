"""Activations of the form x gate(x). By the product rule, dy/dx = gate(x) + x gate'(x)."""

import math

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, differentiating, pointwise

SQRT_HALF, NORMAL_PEAK, CUBIC = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi), 0.044715


@pointwise
def silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


@pointwise
def silu_backward(dy: Tensor, x: Tensor) -> Tensor:
    gate = torch.sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


class SiLUFunction(Function):
    """y = x s, where s = sigmoid(x). dy/dx = s + x s (1 - s). Saves x."""

    family = "silu"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return silu(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return silu_backward(dy, x)


@pointwise
def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.erf(SQRT_HALF * x))


@pointwise
def gelu_backward(dy: Tensor, x: Tensor) -> Tensor:
    u = SQRT_HALF * x
    return dy * (0.5 * (1 + torch.erf(u)) + x * NORMAL_PEAK * torch.exp(-u * u))


class GELUFunction(Function):
    """y = x Phi(x), where Phi is the normal distribution function. dy/dx = Phi(x) + x Phi'(x). Saves x."""

    family = "gelu"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return gelu(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return gelu_backward(dy, x)


@pointwise
def gelu_tanh(x: Tensor) -> Tensor:
    return x * torch.sigmoid(4 * NORMAL_PEAK * (x + CUBIC * x * x * x))


@pointwise
def gelu_tanh_backward(dy: Tensor, x: Tensor) -> Tensor:
    u = 4 * NORMAL_PEAK * (x + CUBIC * x * x * x)
    tail = torch.sigmoid(torch.where(x > 0, -u, u))  # the smaller of s and 1 - s, which keeps its precision
    return dy * (torch.where(x > 0, 1 - tail, tail) + x * tail * (1 - tail) * 4 * NORMAL_PEAK * (1 + 3 * CUBIC * x * x))


class TanhGELUFunction(Function):
    """GELU with Phi(x) taken as (1 + tanh(u)) / 2, which is s = sigmoid(2 u), for u = sqrt(2 / pi) (x + 0.044715 x^3).

    dy/dx = s + x s (1 - s) 2 du/dx. Saves x.
    """

    family = "gelu"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return gelu_tanh(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return gelu_tanh_backward(dy, x.clamp(-20, 20) if differentiating() else x)  # x^3 would overflow


def tanh_of_softplus(x: Tensor) -> Tensor:
    e = torch.exp(torch.where(x > 20, 20.0, x))  # the result is 1 by then
    return e * (e + 2) / (e * (e + 2) + 2)


@pointwise
def mish(x: Tensor) -> Tensor:
    return x * tanh_of_softplus(x)


@pointwise
def mish_backward(dy: Tensor, x: Tensor) -> Tensor:
    gate = tanh_of_softplus(x)
    return dy * (gate + x * (1 - gate * gate) * torch.sigmoid(x))


class MishFunction(Function):
    """y = x t, where t = tanh(softplus(x)). dy/dx = t + x (1 - t^2) sigmoid(x). Saves x."""

    family = "mish"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return mish(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return mish_backward(dy, x)


@pointwise
def glu(a: Tensor, b: Tensor) -> Tensor:
    return a * torch.sigmoid(b)


@pointwise
def glu_backward(halves: Tensor, half: Tensor, dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Both gradients at once, in the shape of `halves`. `half` is 0 for a's, and 1 for b's."""
    gate = torch.sigmoid(b)
    return dy * gate * torch.where(half == 0, 1.0, a * (1 - gate))


class GLUFunction(Function):
    """y = a s, where a and b are the two halves of x and s = sigmoid(b). da = dy s and db = dy a s (1 - s). Saves x."""

    family = "glu"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.dim = dim
        return glu(*x.chunk(2, dim))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dim = ctx.dim % x.dim()
        halves = x.unflatten(dim, (2, -1))
        half = torch.arange(2, dtype=x.dtype, device=x.device).view(2, *[1] * (x.dim() - dim))
        return glu_backward(halves, half, dy.unsqueeze(dim), *halves.chunk(2, dim)).reshape(x.shape), None

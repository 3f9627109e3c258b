"""Activations of the form x gate(x). By the product rule, dy/dx = gate(x) + x gate'(x)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, destination, differentiating, twin
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arguments import is_dim

SQRT_HALF, NORMAL_PEAK, CUBIC = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi), 0.044715


@pointwise
def swish(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


@pointwise
def swish_backward(dy: Tensor, x: Tensor) -> Tensor:
    gate = torch.sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


class SiLUFunction(Function):
    """y = x s, where s = sigmoid(x). dy/dx = s + x s (1 - s). Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return swish(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return swish_backward(dy, x)


@twin(F.silu)
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(SiLUFunction, input, inplace=inplace)


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


@pointwise
def normal_gated(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.erf(SQRT_HALF * x))


@pointwise
def normal_gated_backward(dy: Tensor, x: Tensor) -> Tensor:
    return dy * (0.5 * (1 + torch.erf(SQRT_HALF * x)) + x * NORMAL_PEAK * torch.exp(-0.5 * x * x))


class GELUFunction(Function):
    """y = x Phi(x), where Phi is the normal distribution function. dy/dx = Phi(x) + x Phi'(x). Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return normal_gated(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return normal_gated_backward(dy, x)


@pointwise
def cubic_gated(x: Tensor) -> Tensor:
    return x * torch.sigmoid(4 * NORMAL_PEAK * (x + CUBIC * x * x * x))


@pointwise
def cubic_gated_backward(dy: Tensor, x: Tensor) -> Tensor:
    u = 4 * NORMAL_PEAK * (x + CUBIC * x * x * x)
    tail = torch.sigmoid(torch.where(x > 0, -u, u))  # the smaller of s and 1 - s, which keeps its precision
    return dy * (torch.where(x > 0, 1 - tail, tail) + x * tail * (1 - tail) * 4 * NORMAL_PEAK * (1 + 3 * CUBIC * x * x))


class TanhGELUFunction(Function):
    """GELU with Phi(x) taken as (1 + tanh(u)) / 2, which is s = sigmoid(2 u), for u = sqrt(2 / pi) (x + 0.044715 x^3).

    dy/dx = s + x s (1 - s) 2 du/dx. Saves x.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return cubic_gated(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return cubic_gated_backward(dy, x.clamp(-20, 20) if differentiating() else x)  # x^3 would overflow


@twin(F.gelu)
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return apply(TanhGELUFunction, input)
    return apply(GELUFunction, input) if approximate == "none" else NotImplemented


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, approximate=self.approximate)


def tanh_of_softplus(x: Tensor) -> Tensor:
    e = torch.exp(torch.where(x > 20, 20.0, x))  # the result is 1 by then
    return e * (e + 2) / (e * (e + 2) + 2)


@pointwise
def softplus_gated(x: Tensor) -> Tensor:
    return x * tanh_of_softplus(x)


@pointwise
def softplus_gated_backward(dy: Tensor, x: Tensor) -> Tensor:
    gate = tanh_of_softplus(x)
    return dy * (gate + x * (1 - gate * gate) * torch.sigmoid(x))


class MishFunction(Function):
    """y = x t, where t = tanh(softplus(x)). dy/dx = t + x (1 - t^2) sigmoid(x). Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return softplus_gated(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return softplus_gated_backward(dy, x)


@twin(F.mish)
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(MishFunction, input, inplace=inplace)


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        return mish(input, self.inplace)


@pointwise
def gated(a: Tensor, b: Tensor) -> Tensor:
    return a * torch.sigmoid(b)


@pointwise
def gated_backward(halves: Tensor, half: Tensor, dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Both gradients at once, in the shape of `halves`. `half` is 0 for a's, and 1 for b's."""
    gate = torch.sigmoid(b)
    return dy * gate * torch.where(half == 0, 1.0, a * (1 - gate))


class GLUFunction(Function):
    """y = a s, where a and b are the two halves of x and s = sigmoid(b). da = dy s and db = dy a s (1 - s). Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.dim = dim
        return gated(*x.chunk(2, dim))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dim = ctx.dim % x.dim()
        halves = x.unflatten(dim, (2, -1))
        half = torch.arange(2, dtype=x.dtype, device=x.device).view(2, *[1] * (x.dim() - dim))
        return gated_backward(halves, half, dy.unsqueeze(dim), *halves.chunk(2, dim)).reshape(x.shape), None


@twin(F.glu)
def glu(input: Tensor, dim: int = -1) -> Tensor:
    valid = input.dim() > 0 and is_dim(dim, input) and input.shape[dim] % 2 == 0
    return apply(GLUFunction, input, dim) if valid else NotImplemented


class GLU(nn.GLU):
    def forward(self, input: Tensor) -> Tensor:
        return glu(input, self.dim)

"""Layers built on the norm of a vector: distances, scaling to unit length, and local response normalisation."""

import math

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise
from torch_backprop.layers.activations.hard import passes_clamp


def vector_norm(x: Tensor, p: float, dims: tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(x, p, dims, keepdim=True)


def vector_norm_gradient(x: Tensor, size: Tensor, p: float, dims: tuple[int, ...]) -> Tensor:
    """d|x|/dx = sign(x) (|x_i| / |x|)^(p - 1), and 0 at the kink x = 0. Ties for a maximum share its gradient."""
    if p == 0:
        return torch.zeros_like(x)
    if math.isinf(p):
        winners = x.abs() == size
        return x.sign() * winners / winners.sum(dims, keepdim=True)
    if p == 1:
        return x.sign()
    ratio = x / torch.where(size == 0, 1.0, size)
    return ratio if p == 2 else x.sign() * torch.where(x == 0, 1.0, ratio.abs()) ** (p - 1)


@pointwise
def squared_difference(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return (a - b + eps) * (a - b + eps)


@pointwise
def scaled_difference(a: Tensor, b: Tensor, eps: float, scale: Tensor) -> Tensor:
    return (a - b + eps) * scale


class DistanceFunction(Function):
    """y = |a - b + eps| along the last dimension, in the p-norm. da = dy d|.|, and db = -da. Saves a and b."""

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, p: float, eps: float) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.p, ctx.eps = p, eps
        if p == 2:
            squared = squared_difference.sum(a, b, eps, dims=(a.dim() - 1,), keepdim=False)
            return squared.sqrt().to(a.dtype).contiguous()
        return torch.linalg.vector_norm(a - b + eps, p, -1)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        if ctx.p == 2:  # the usual case, with no temporary as large as a
            squared = squared_difference.sum(a, b, ctx.eps, dims=(a.dim() - 1,))
            scale = dy.unsqueeze(-1) * torch.where(squared == 0, 1.0, squared).rsqrt()
            db = scaled_difference(a, b, ctx.eps, -scale) if ctx.needs_input_grad[1] else None
            return scaled_difference(a, b, ctx.eps, scale) if ctx.needs_input_grad[0] else None, db, None, None
        difference = a - b + ctx.eps
        da = dy.unsqueeze(-1) * vector_norm_gradient(difference, vector_norm(difference, ctx.p, (-1,)), ctx.p, (-1,))
        return da, -da if ctx.needs_input_grad[1] else None, None, None


class NormalizeFunction(Function):
    """y = x / n, where n = max(|x|, eps). dx = (dy - sum(dy y) d|x|/dx) / n.

    Below eps the second term drops out. Saves x.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, p: float, dims: tuple[int, ...], eps: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.p, ctx.dims, ctx.eps = p, dims, eps
        return x / vector_norm(x, p, dims).clamp_min(eps)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        size = vector_norm(x, ctx.p, ctx.dims)
        divisor = size.clamp_min(ctx.eps)
        along_y = torch.where(passes_clamp(size, ctx.eps), (dy * x).sum(ctx.dims, keepdim=True) / divisor, 0.0)
        return (dy - along_y * vector_norm_gradient(x, size, ctx.p, ctx.dims)) / divisor, None, None, None


def sum_of_neighbours(x: Tensor, before: int, after: int) -> Tensor:
    """Each channel plus those around it."""
    padded = torch.constant_pad_nd(x, [0, 0] * (x.dim() - 2) + [before, after])
    first, *others = [padded.narrow(1, shift, x.shape[1]) for shift in range(before + after + 1)]
    return sum(others, first)


class LocalResponseNormFunction(Function):
    """y = x s^-beta, where s = k + alpha mean(x^2) over a window of `size` channels.

    Each x also enters the s of every window that holds it:
    dx = dy s^-beta - 2 beta (alpha / size) x sum(dy y / s) over those windows. Saves x.
    """

    family = "localresponsenorm"
    replayable = needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.options = size, alpha, beta, k
        return x * (k + alpha / size * sum_of_neighbours(x * x, size // 2, (size - 1) // 2)) ** -beta

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        size, alpha, beta, k = ctx.options
        s = k + alpha / size * sum_of_neighbours(x * x, size // 2, (size - 1) // 2)
        direct = dy * s**-beta
        through_s = sum_of_neighbours(direct * x / s, (size - 1) // 2, size // 2)
        return direct - 2 * beta * alpha / size * x * through_s, None, None, None, None

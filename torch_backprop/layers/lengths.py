"""Layers built on the length of a vector: distances, scaling to unit length, and local response normalisation."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin, with_autocast
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arguments import is_dim, is_integer
from torch_backprop.layers.clipping import is_past


def length(x: Tensor, p: float, dims: tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(x, p, dims, keepdim=True)


def length_gradient(x: Tensor, size: Tensor, p: float, dims: tuple[int, ...]) -> Tensor:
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
def squared_gap(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return (a - b + eps) * (a - b + eps)


@pointwise
def scaled_gap(a: Tensor, b: Tensor, eps: float, scale: Tensor) -> Tensor:
    return (a - b + eps) * scale


class DistanceFunction(Function):
    """y = |a - b + eps| along the last dimension, in the p-norm. da = dy d|.|, and db = -da. Saves a and b."""

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, p: float, eps: float) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.p, ctx.eps = p, eps
        if p == 2:
            return squared_gap.sum(a, b, eps, dims=(a.dim() - 1,), keepdim=False).sqrt().to(a.dtype).contiguous()
        return torch.linalg.vector_norm(a - b + eps, p, -1)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        if ctx.p == 2:  # the usual case, with no temporary as large as a
            squared = squared_gap.sum(a, b, ctx.eps, dims=(a.dim() - 1,))
            scale = dy.unsqueeze(-1) * torch.where(squared == 0, 1.0, squared).rsqrt()
            db = scaled_gap(a, b, ctx.eps, -scale) if ctx.needs_input_grad[1] else None
            return scaled_gap(a, b, ctx.eps, scale) if ctx.needs_input_grad[0] else None, db, None, None
        gap = a - b + ctx.eps
        da = dy.unsqueeze(-1) * length_gradient(gap, length(gap, ctx.p, (-1,)), ctx.p, (-1,))
        return da, -da if ctx.needs_input_grad[1] else None, None, None


@twin(F.pairwise_distance)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    if not (isinstance(x2, Tensor) and x2.dtype is x1.dtype and x1.dim() and x2.numel()):
        return NotImplemented
    distances = apply(DistanceFunction, *torch.broadcast_tensors(x1, x2), p, eps)
    return distances.unsqueeze(-1) if keepdim else distances


class PairwiseDistance(nn.PairwiseDistance):
    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)


class NormalizeFunction(Function):
    """y = x / n, where n = max(|x|, eps). dx = (dy - sum(dy y) d|x|/dx) / n.

    Below eps the second term drops out. Saves x.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, p: float, dims: tuple[int, ...], eps: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.p, ctx.dims, ctx.eps = p, dims, eps
        return x / length(x, p, dims).clamp_min(eps)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        size = length(x, ctx.p, ctx.dims)
        divisor = size.clamp_min(ctx.eps)
        along_y = torch.where(is_past(size, ctx.eps), (dy * x).sum(ctx.dims, keepdim=True) / divisor, 0.0)
        return (dy - along_y * length_gradient(x, size, ctx.p, ctx.dims)) / divisor, None, None, None


@twin(F.normalize, Autocast.FLOAT32_OFF_CPU)
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    dims = tuple(dim) if isinstance(dim, (tuple, list)) else (dim,)
    if out is not None or not (isinstance(p, (int, float)) and dims and all(is_dim(each, input) for each in dims)):
        return NotImplemented
    return apply(NormalizeFunction, input, p, dims, eps)


def sum_of_neighbours(x: Tensor, before: int, after: int) -> Tensor:
    """Each channel plus those around it."""
    padded = torch.constant_pad_nd(x, [0, 0] * (x.dim() - 2) + [before, after])
    return sum(
        (padded.narrow(1, shift, x.shape[1]) for shift in range(1, before + after + 1)), padded.narrow(1, 0, x.shape[1])
    )


class LocalResponseNormFunction(Function):
    """y = x s^-beta, where s = k + alpha mean(x^2) over a window of `size` channels.

    Each x also enters the s of every window that holds it:
    dx = dy s^-beta - 2 beta (alpha / size) x sum(dy y / s) over those windows. Saves x.
    """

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


@twin(F.local_response_norm, autocast=None)
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    if input.dim() < 3 or not (is_integer(size) and size > 0):
        return NotImplemented
    policy = Autocast.FLOAT32_OFF_CPU if input.dim() == 3 else Autocast.FLOAT32
    return with_autocast(policy, apply, input, LocalResponseNormFunction, input, size, alpha, beta, k)


class LocalResponseNorm(nn.LocalResponseNorm):
    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)

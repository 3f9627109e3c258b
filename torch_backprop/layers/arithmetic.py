"""The nodes of a computation graph: add and multiply, with broadcasting. `b` may also be a number.

Wherever forward copies a value, as broadcasting does, backward adds up the gradients of the copies.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula, pointwise


def unbroadcast(dy: Tensor, shape: Sequence[int]) -> Tensor:
    return dy if dy.shape == shape else dy.sum_to_size(shape)


def _shape(value: Tensor | float) -> tuple[int, ...]:
    return value.shape if isinstance(value, Tensor) else ()


@formula
def scaled_sum(a: Tensor, b: Tensor | float, alpha: float) -> Tensor:
    return torch.add(a, b, alpha=alpha)


class AddFunction(Function):
    """y = a + alpha b. Both inputs get the gradient, summed wherever they were broadcast. Saves nothing."""

    family = "add"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor | float, alpha: float) -> Tensor:
        ctx.a_shape, ctx.b_shape, ctx.alpha = a.shape, _shape(b), alpha
        return scaled_sum(a, b, alpha)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        needs_da, needs_db, _ = ctx.needs_input_grad
        da = unbroadcast(dy, ctx.a_shape) if needs_da else None
        db = unbroadcast(dy if ctx.alpha == 1 else dy * ctx.alpha, ctx.b_shape) if needs_db else None
        return da, db, None


@formula
def elementwise_product(a: Tensor, b: Tensor | float) -> Tensor:
    return torch.mul(a, b)


@pointwise
def multiply_backward(dy: Tensor, other: Tensor | float) -> Tensor:
    return dy * other


def product_gradient(dy: Tensor, other: Tensor | float, shape: tuple[int, ...]) -> Tensor:
    """dy times the other factor, summed wherever this one was broadcast."""
    extra = dy.dim() - len(shape)
    dims = [dim for dim in range(dy.dim()) if dim < extra or shape[dim - extra] != dy.shape[dim]]
    return multiply_backward.sum(dy, other, dims=dims).reshape(shape) if dims else multiply_backward(dy, other)


class MultiplyFunction(Function):
    """y = a b. Each input gets dy times the other: da = dy b and db = dy a. Saves each for the other's gradient."""

    family = "multiply"
    replayable = True

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor | float) -> Tensor:
        needs_da, needs_db = ctx.needs_input_grad
        ctx.a_shape, ctx.b_shape, ctx.factor = a.shape, _shape(b), None if isinstance(b, Tensor) else b
        ctx.save_for_backward(a if needs_db else None, b if needs_da and isinstance(b, Tensor) else None)
        return elementwise_product(a, b)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_da, needs_db = ctx.needs_input_grad
        da = product_gradient(dy, ctx.factor if b is None else b, ctx.a_shape) if needs_da else None
        return da, product_gradient(dy, a, ctx.b_shape) if needs_db else None


@pointwise
def identity(x: Tensor) -> Tensor:
    return x


def sum_over(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    """`x.sum(dims)`, but more precise, and with no dims for no sum."""
    return identity.sum(x, dims=dims, keepdim=keepdim)


def all_but_channels(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.dim()))

"""The nodes of a computation graph: add and multiply, with broadcasting. `b` may also be a number."""

import torch
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, destination, hand_over, twin
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arguments import expands_to
from torch_backprop.layers.sums import unbroadcast


def _shape(value: Tensor | float) -> tuple[int, ...]:
    return value.shape if isinstance(value, Tensor) else ()


class AddFunction(Function):
    """y = a + alpha b. Both inputs get the gradient, summed wherever they were broadcast. Saves nothing."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor | float, alpha: float) -> Tensor:
        ctx.a_shape, ctx.b_shape, ctx.alpha = a.shape, _shape(b), alpha
        return torch.add(a, b, alpha=alpha, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        needs_da, needs_db, _ = ctx.needs_input_grad
        da = unbroadcast(dy, ctx.a_shape) if needs_da else None
        db = unbroadcast(dy if ctx.alpha == 1 else dy * ctx.alpha, ctx.b_shape) if needs_db else None
        if da is db is dy:
            hand_over(dy)
        return da, db, None


@pointwise
def times(dy: Tensor, other: Tensor | float) -> Tensor:
    return dy * other


def product_gradient(dy: Tensor, other: Tensor | float, shape: tuple[int, ...]) -> Tensor:
    """dy times the other factor, summed wherever this one was broadcast."""
    extra = dy.dim() - len(shape)
    dims = [dim for dim in range(dy.dim()) if dim < extra or shape[dim - extra] != dy.shape[dim]]
    return times.sum(dy, other, dims=dims).reshape(shape) if dims else times(dy, other)


class MultiplyFunction(Function):
    """y = a b. Each input gets dy times the other: da = dy b and db = dy a. Saves each for the other's gradient."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor | float) -> Tensor:
        needs_da, needs_db = ctx.needs_input_grad
        ctx.a_shape, ctx.b_shape, ctx.factor = a.shape, _shape(b), None if isinstance(b, Tensor) else b
        ctx.save_for_backward(a if needs_db else None, b if needs_da and isinstance(b, Tensor) else None)
        return torch.mul(a, b, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_da, needs_db = ctx.needs_input_grad
        da = product_gradient(dy, ctx.factor if b is None else b, ctx.a_shape) if needs_da else None
        return da, product_gradient(dy, a, ctx.b_shape) if needs_db else None


def _is_operand(value: object) -> bool:
    return isinstance(value, (Tensor, int, float))


def _fits_in(other: Tensor | float, x: Tensor) -> bool:
    return expands_to(other, x) if isinstance(other, Tensor) else _is_operand(other)


@twin(torch.add)
def add(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    return (
        apply(AddFunction, input, other, alpha)
        if _is_operand(other) and not isinstance(alpha, Tensor)
        else NotImplemented
    )


@twin(Tensor.add_)
def add_(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    covered = _fits_in(other, input) and not isinstance(alpha, Tensor)
    return apply(AddFunction, input, other, alpha, inplace=True) if covered else NotImplemented


@twin(torch.mul)
def multiply(input: Tensor, other: Tensor | float) -> Tensor:
    return apply(MultiplyFunction, input, other) if _is_operand(other) else NotImplemented


@twin(Tensor.mul_)
def multiply_(input: Tensor, other: Tensor | float) -> Tensor:
    return apply(MultiplyFunction, input, other, inplace=True) if _fits_in(other, input) else NotImplemented


class Add(nn.Module):
    def forward(self, a: Tensor, b: Tensor | float) -> Tensor:
        return add(a, b)


class Multiply(nn.Module):
    def forward(self, a: Tensor, b: Tensor | float) -> Tensor:
        return multiply(a, b)

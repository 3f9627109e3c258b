"""Matrix products. For a linear layer x is (..., inputs), weight is (outputs, inputs), and y is (..., outputs)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula
from torch_backprop.core.layout import reshaped
from torch_backprop.layers.arithmetic import sum_over, unbroadcast


@formula
def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return a @ b if bias is None else torch.addmm(bias, a, b)


def rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


class LinearFunction(Function):
    """y = x weight' + bias, for each row of x.

    dx = dy weight: each input collects the gradient of every output that it fed.
    dweight = dy' x: each weight met one input and one output in every row.
    dbias is the sum of dy over the rows.

    Saves x for dweight, and weight for dx.
    """

    family = "linear"

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_dx, needs_dweight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        y = product(rows(x), weight.T, bias)
        return y if x.dim() == 2 else reshaped(y, (*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad
        batch, dy = dy.shape[:-1], rows(dy)
        dweight = product(dy.T, rows(x)) if needs_dweight else None
        del x  # frees its memory for dx, if nothing else holds it
        dx = product(dy, weight) if needs_dx else None
        dx = reshaped(dx, (*batch, weight.shape[1])) if dx is not None and len(batch) != 1 else dx
        return dx, dweight, sum_over(dy, (0,)) if needs_dbias else None


def is_one_matrix(shape: Sequence[int]) -> bool:
    return math.prod(shape[:-2]) == 1


@formula
def stacked_product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() > a.dim() or not is_one_matrix(b.shape):
        return stacked_product(a, b)
    return reshaped(product(rows(a), b.reshape(b.shape[-2:])), (*a.shape[:-1], b.shape[-1]))


def summed_product(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    """a b, summed down to this shape. Where one matrix served the whole batch, the sum over that joins the product."""
    if is_one_matrix(shape) and a.shape[:-2] == b.shape[:-2]:
        return product(rows(a.mT).T, rows(b)).reshape(shape)
    return unbroadcast(batched_product(a, b), shape)


class MatmulFunction(Function):
    """y = a b for batches of matrices. da = dy b' and db = a' dy. Saves each for the other's gradient."""

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        needs_da, needs_db = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_db else None, b if needs_da else None)
        ctx.a_shape, ctx.b_shape = a.shape, b.shape
        return batched_product(a, b)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_da, needs_db = ctx.needs_input_grad
        da = summed_product(dy, b.mT, ctx.a_shape) if needs_da else None
        return da, summed_product(a.mT, dy, ctx.b_shape) if needs_db else None


def outer_products(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(2) * b.unsqueeze(1)).reshape(len(a), -1)


@formula
def bilinear_forward(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(outer_products(a, b), weight.flatten(1).T, bias)


@formula
def bilinear_backward(dy: Tensor, a: Tensor, b: Tensor, weight: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    needs_da, needs_db, needs_dweight = needs
    mixed: Any = product(dy, weight.flatten(1)).view(-1, *weight.shape[1:]) if needs_da or needs_db else None
    da = (mixed @ b.unsqueeze(2)).squeeze(2) if needs_da else None
    db = (a.unsqueeze(1) @ mixed).squeeze(1) if needs_db else None
    return da, db, product(dy.T, outer_products(a, b)).view(weight.shape) if needs_dweight else None


class BilinearFunction(Function):
    """y_o = a' weight_o b + bias_o for each row: a linear layer on the outer product of a and b.

    With M = sum_o dy_o weight_o, da = M b and db = M' a. dweight_o is the sum over rows of dy_o a b'. Saves a, b and
    weight.
    """

    family = "bilinear"

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b, weight)
        return reshaped(bilinear_forward(rows(a), rows(b), weight, bias), (*a.shape[:-1], len(weight)))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b, weight = ctx.saved_tensors
        da, db, dweight = bilinear_backward(rows(dy), rows(a), rows(b), weight, ctx.needs_input_grad[:3])
        dbias = rows(dy).sum(0) if ctx.needs_input_grad[3] else None
        return None if da is None else da.reshape(a.shape), None if db is None else db.reshape(b.shape), dweight, dbias

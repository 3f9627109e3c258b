"""Matrix products. For a linear layer x is (..., inputs), weight is (outputs, inputs), and y is (..., outputs)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, reshaped, twin
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import alike
from torch_backprop.layers.shape import in_rows
from torch_backprop.layers.sums import column_sums, unbroadcast


@accelerated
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
        del x  # it may have been replayed, and dx needs as much room
        dx = product(dy, weight) if needs_dx else None
        dx = reshaped(dx, (*batch, weight.shape[1])) if dx is not None and len(batch) != 1 else dx
        return dx, dweight, column_sums(dy) if needs_dbias else None


@twin(F.linear, Autocast.LOWER)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (alike(input, weight, bias) and weight.dim() == 2 and weight.numel() and input.dim()):
        return NotImplemented
    if input.shape[-1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    return apply(LinearFunction, in_rows(input) if weight.requires_grad else input, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def is_one_matrix(shape: Sequence[int]) -> bool:
    return math.prod(shape[:-2]) == 1


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() > a.dim() or not is_one_matrix(b.shape):
        return a @ b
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


@twin(torch.matmul, Autocast.LOWER)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if not (isinstance(other, Tensor) and alike(input, other) and min(input.dim(), other.dim()) >= 2 and other.numel()):
        return NotImplemented
    return apply(MatmulFunction, input, other) if input.shape[-1] == other.shape[-2] else NotImplemented


def outer_rows(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(2) * b.unsqueeze(1)).reshape(len(a), -1)


class BilinearFunction(Function):
    """y_o = a' weight_o b + bias_o for each row: a linear layer on the outer product of a and b.

    With M = sum_o dy_o weight_o, da = M b and db = M' a. dweight_o is the sum over rows of dy_o a b'. Saves a, b and
    weight.
    """

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b, weight)
        pieces = zip(_in_pieces(a, weight), _in_pieces(b, weight), strict=True)
        y = torch.cat([product(outer_rows(*pair), weight.flatten(1).T, bias) for pair in pieces])
        return reshaped(y, (*a.shape[:-1], len(weight)))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b, weight = ctx.saved_tensors
        needs_da, needs_db, needs_dweight, needs_dbias = ctx.needs_input_grad
        da, db = [], []
        dweight: Any = 0
        for a_rows, b_rows, dy_rows in zip(*[_in_pieces(each, weight) for each in (a, b, dy)], strict=True):
            if needs_da or needs_db:
                mixed = product(dy_rows, weight.flatten(1)).view(-1, *weight.shape[1:])
                da.append(mixed @ b_rows.unsqueeze(2))
                db.append(a_rows.unsqueeze(1) @ mixed)
            if needs_dweight:
                dweight = dweight + product(dy_rows.T, outer_rows(a_rows, b_rows)).view(weight.shape)
        return (
            torch.cat(da).view(a.shape) if needs_da else None,
            torch.cat(db).view(b.shape) if needs_db else None,
            dweight if needs_dweight else None,
            rows(dy).sum(0) if needs_dbias else None,
        )


def _in_pieces(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Few enough rows at a time that their outer products stay small."""
    return rows(x).split(max(max(1 << 20, weight.numel() // 2) // (weight.shape[1] * weight.shape[2]), 1))


@twin(F.bilinear)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        alike(input1, input2, weight, bias)
        and weight.dim() == 3
        and weight.numel()
        and input1.dim() == input2.dim() > 0
    ):
        return NotImplemented
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != (input1.shape[-1], input2.shape[-1]):
        return NotImplemented
    return (
        apply(BilinearFunction, input1, input2, weight, bias)
        if bias is None or bias.shape == weight.shape[:1]
        else NotImplemented
    )


class Bilinear(nn.Bilinear):
    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return bilinear(input1, input2, self.weight, self.bias)

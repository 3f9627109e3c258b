"""The fully connected layer. x is (..., inputs), weight is (outputs, inputs), and y is (..., outputs)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, reshaped, twin
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import alike


@accelerated
def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return a @ b if bias is None else torch.addmm(bias, a, b)


def rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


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
        dx = product(dy, weight).view(*batch, weight.shape[1]) if needs_dx else None
        return dx, dweight, dy.sum(0) if needs_dbias else None


@twin(F.linear, Autocast.LOWER)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (alike(input, weight, bias) and weight.dim() == 2 and weight.numel() and input.dim()):
        return NotImplemented
    if input.shape[-1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    return apply(LinearFunction, input, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

"""Losses on the difference between a prediction and its target."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin, with_autocast
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arithmetic import multiply
from torch_backprop.losses.reduction import REDUCTIONS, chosen, reduced, unreduced


@pointwise
def squared_error(x: Tensor, target: Tensor) -> Tensor:
    return (x - target) * (x - target)


@pointwise
def squared_error_backward(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return 2 * (x - target) * dlosses


class MSEFunction(Function):
    """loss = (x - target)^2, with no factor of 1/2. dx = 2 (x - target), and dtarget = -dx. Saves both."""

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.reduction = reduction
        return reduced(squared_error(x, target), reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        dx = squared_error_backward(x, target, unreduced(dloss, ctx.reduction, x.numel()))
        return dx, -dx if ctx.needs_input_grad[1] else None, None


def broadcast_pair(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one shape and dtype. Broadcasting here is nearly always a mistake, so it warns, as PyTorch does."""
    if x.shape != target.shape:
        warnings.warn(
            f"Using a target size ({target.shape}) that is different to the input size ({x.shape}). "
            "This will likely lead to incorrect results due to broadcasting. Please ensure they have the same size.",
            stacklevel=4,
        )
        x, target = torch.broadcast_tensors(x, target)
    dtype = torch.promote_types(x.dtype, target.dtype)
    return x.to(dtype), target.to(dtype)


@twin(F.mse_loss, autocast=None)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or (weight is not None and weight.shape != input.shape):
        return NotImplemented
    x, target = broadcast_pair(input, target)
    if weight is None:
        return with_autocast(Autocast.FLOAT32, apply, x, MSEFunction, x, target, reduction)
    return reduced(multiply(apply(MSEFunction, x, target, "none"), weight), reduction, weight.sum())


class MSELoss(nn.MSELoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)

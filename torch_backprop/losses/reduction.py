"""Turning one loss per element into the mean, the sum, or leaving them be."""

from typing import Any

from torch import Tensor

from torch_backprop.core import pointwise, widen
from torch_backprop.core.layout import laid_out_like


def reduce_losses(
    losses: Tensor, reduction: str, count: Tensor | int | None = None, like: Tensor | None = None
) -> Tensor:
    if reduction == "none":
        return losses if like is None else laid_out_like(losses, like)
    return losses.sum() if reduction == "sum" else losses.sum() / (losses.numel() if count is None else count)


def reduce_formula(formula: pointwise, reduction: str, *args: Any, leader: int = 0) -> Tensor:
    """`reduce_losses(formula(*args), reduction)`, without storing each element's loss.

    Unreduced losses lie in memory as argument number `leader` does.
    """
    x = args[0]
    if reduction == "none" or x.dim() == 0:
        return laid_out_like(formula(*args), args[leader])
    divisor = x.numel() if reduction == "mean" else 1
    return formula.sum(*args, dims=range(x.dim()), keepdim=False, divisor=divisor).to(x.dtype)


def reduce_backward(dloss: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    """The gradient that reaches each element's loss. It broadcasts to their shape."""
    return widen(dloss) / count if reduction == "mean" else dloss

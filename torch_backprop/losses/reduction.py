"""Turning one loss per element into the mean, the sum, or leaving them be."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import laid_out_like, widen
from torch_backprop.kernels import pointwise

REDUCTIONS = ("mean", "sum", "none")


def reduced(losses: Tensor, reduction: str, count: Tensor | int | None = None, like: Tensor | None = None) -> Tensor:
    if reduction == "none":
        return losses if like is None else laid_out_like(losses, like)
    return losses.sum() if reduction == "sum" else losses.sum() / (losses.numel() if count is None else count)


def reduced_formula(formula: pointwise, reduction: str, *args: Any, leader: int = 0) -> Tensor:
    """`reduced(formula(*args), reduction)`, without storing each element's loss.

    Unreduced losses lie in memory as argument number `leader` does.
    """
    x = args[0]
    if reduction == "none" or x.dim() == 0:
        return laid_out_like(formula(*args), args[leader])
    divisor = x.numel() if reduction == "mean" else 1
    return formula.sum(*args, dims=range(x.dim()), keepdim=False, divisor=divisor).to(x.dtype)


def unreduced(dloss: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    """The gradient that reaches each element's loss. It broadcasts to their shape."""
    return widen(dloss) / count if reduction == "mean" else dloss


def chosen(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The reduction, which PyTorch's two deprecated flags override."""
    if size_average is None and reduce is None:
        return reduction
    reduction = (
        "none" if reduce is not None and not reduce else "mean" if size_average is None or size_average else "sum"
    )
    warnings.warn(
        f"size_average and reduce args will be deprecated, please use reduction='{reduction}' instead.", stacklevel=4
    )
    return reduction


def in_common(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors in one shape and one dtype."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype) if tensor.dim() or not tensors[0].dim() else dtype
    return tuple(torch.broadcast_tensors(*[tensor.to(dtype) for tensor in tensors]))

"""Turning one loss per element into the mean, the sum, or leaving them be."""

import warnings

from torch import Tensor

REDUCTIONS = ("mean", "sum", "none")


def reduced(losses: Tensor, reduction: str, count: Tensor | int | None = None) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (losses.numel() if count is None else count)


def unreduced(dloss: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    """The gradient that reaches each element's loss. It broadcasts to their shape."""
    return dloss / count if reduction == "mean" else dloss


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

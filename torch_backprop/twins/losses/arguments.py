"""What the losses' functionals share."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths

REDUCTIONS = ("mean", "sum", "none")


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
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


def broadcast_and_promote(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors in one shape and one dtype."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype) if tensor.dim() or not tensors[0].dim() else dtype
    return tuple(torch.broadcast_tensors(*[tensor.to(dtype) for tensor in tensors]))


def like_input(losses: Any, x: Tensor) -> Any:
    """Some of PyTorch's losses write into `empty_like(x)`. That shows where x is expanded."""
    expanded = losses is not NotImplemented and paths.eager() and losses.shape == x.shape and 0 in x.stride()
    return torch.empty_like(x, dtype=losses.dtype).copy_(losses) if expanded else losses

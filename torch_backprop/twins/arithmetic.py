"""Adding, multiplying, flattening and concatenating."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_backprop.core import apply, twin
from torch_backprop.core.layout import is_viewable
from torch_backprop.layers.arithmetic import AddFunction, MultiplyFunction
from torch_backprop.layers.shape import ConcatenateFunction, FlattenFunction
from torch_backprop.twins.arguments import expands_to, is_dim


def _is_operand(value: object) -> bool:
    return isinstance(value, (Tensor, int, float))


def _fits_in(other: Tensor | float, x: Tensor) -> bool:
    return expands_to(other, x) if isinstance(other, Tensor) else _is_operand(other)


@twin(torch.add, AddFunction)
def add(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    return (
        apply(AddFunction, input, other, alpha)
        if _is_operand(other) and not isinstance(alpha, Tensor)
        else NotImplemented
    )


@twin(Tensor.add_, AddFunction)
def add_(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    covered = _fits_in(other, input) and not isinstance(alpha, Tensor)
    return apply(AddFunction, input, other, alpha, inplace=True) if covered else NotImplemented


@twin(torch.mul, MultiplyFunction)
def multiply(input: Tensor, other: Tensor | float) -> Tensor:
    return apply(MultiplyFunction, input, other) if _is_operand(other) else NotImplemented


@twin(Tensor.mul_, MultiplyFunction)
def multiply_(input: Tensor, other: Tensor | float) -> Tensor:
    return apply(MultiplyFunction, input, other, inplace=True) if _fits_in(other, input) else NotImplemented


@twin(torch.flatten, FlattenFunction, nn.Flatten)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Where the strides allow a view it stays PyTorch's, because a Function cannot alias its input as a view does."""
    if input.is_contiguous() or not (is_dim(start_dim, input) and is_dim(end_dim, input)):
        return NotImplemented
    start, end = start_dim % input.dim(), end_dim % input.dim()
    if is_viewable(input, start, end + 1):
        return NotImplemented
    return apply(FlattenFunction, input, (*input.shape[:start], -1, *input.shape[end + 1 :]))


def in_rows(x: Tensor) -> Tensor:
    """`x`, or a copy whose rows are evenly spaced. A linear layer needs one, and like PyTorch's it saves that one."""
    return x if x.is_contiguous() or is_viewable(x, 0, x.dim() - 1) else apply(FlattenFunction, x, tuple(x.shape))


@twin(torch.cat, ConcatenateFunction, autocast=None)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not (isinstance(tensors, (tuple, list)) and tensors[0].dim() and is_dim(dim, tensors[0])):
        return NotImplemented
    if not all(isinstance(piece, Tensor) and piece.dim() == tensors[0].dim() for piece in tensors):
        return NotImplemented
    return apply(ConcatenateFunction, dim, *tensors)

"""Checks that functionals share. A failed check hands the call to PyTorch, which raises its own error."""

import numbers
from typing import Any

from torch import SymInt, Tensor

from torch_backprop.core.paths import readable


def per_dimension(value: Any, dims: int, least: int) -> tuple[int, ...]:
    """An integer or a sequence of them, as one for each dimension. Empty unless all are at least `least`."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    values = values * dims if len(values) == 1 else values
    for each in values:
        if type(each) is not int and not isinstance(each, SymInt):  # such as NumPy's
            return per_dimension([int(each) for each in values], dims, least) if all(map(is_integer, values)) else ()
        if each < least:
            return ()
    return values if len(values) == dims else ()


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, (SymInt, numbers.Integral)) and not isinstance(value, bool))


def is_dim(dim: Any, x: Tensor) -> bool:
    rank = max(x.dim(), 1)
    return is_integer(dim) and -rank <= dim < rank


def alike(x: Tensor, *others: Any) -> bool:
    """Is each of the others None, or a tensor with the dtype and device of `x`?"""
    for other in others:
        if other is not None and not (
            isinstance(other, Tensor) and other.dtype is x.dtype and other.device == x.device
        ):
            return False
    return True


def expands_to(tensor: Tensor | None, x: Tensor) -> bool:
    """Is `tensor` None, or does it broadcast to the shape of `x`?"""
    if tensor is None or tensor.shape == x.shape:
        return True
    if tensor.dim() > x.dim():
        return False
    return not [dim for dim in range(-tensor.dim(), 0) if tensor.shape[dim] != 1 and tensor.shape[dim] != x.shape[dim]]


def within(values: Tensor, low: float, high: float) -> bool:
    """False if some value is known to lie outside [low, high]. Looking would stall a GPU, which checks for itself."""
    if not (readable(values) and values.numel()):
        return True
    least, most = (values.detach() if values.requires_grad else values).aminmax()
    return bool(least.item() >= low and most.item() <= high)

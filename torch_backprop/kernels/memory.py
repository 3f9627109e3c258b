"""Memory for kernels' results and scratch space. Faulting in fresh pages costs more than most ops do.

Huge pages are no cure: a virtual machine whose host reclaims free memory often takes three times as long to fault them.
"""

import math

import torch
from torch import Tensor

from torch_backprop.core import recycling
from torch_backprop.core.layout import Layout
from torch_backprop.kernels import recording

_CPU = torch.device("cpu")


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, brief: bool = False) -> Tensor:
    """A `brief` tensor is gone by the end of its op, so it may borrow a storage that is too large."""
    size = math.prod(shape) * dtype.itemsize
    if size < recycling.SMALLEST_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    recycler = recycling.current_bin()
    if recycler is not None and (storage := recycler.take(size, not brief)) is not None:
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    if recycler is not None:
        recycler.add(tensor.untyped_storage())
    return tensor


def empty(layout: Layout, dtype: torch.dtype = torch.float32) -> Tensor:
    return recording.allocated(allocate(*layout, dtype))


def dense(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(Layout(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))), dtype)


def conforming(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, in this layout."""
    return tensor if layout.matches(tensor) else allocate(*layout, tensor.dtype).copy_(tensor)

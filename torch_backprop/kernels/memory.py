"""Memory for kernels' results and scratch space. Faulting in fresh pages costs more than most ops do."""

import ctypes
import math
import mmap
import sys

import torch
from torch import Tensor

from torch_backprop.core import recycling
from torch_backprop.core.layout import Layout
from torch_backprop.kernels import recording

_CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """One fault then does the work of 512. Only pages that lie wholly inside the tensor, so it takes no more room."""
    start = tensor.data_ptr()
    first, last = -(-start // _HUGE_PAGE) * _HUGE_PAGE, (start + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and first < last:
        ctypes.pythonapi.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_HUGEPAGE)


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, brief: bool = False) -> Tensor:
    """A `brief` tensor is gone by the end of its op, so it may borrow a storage that is too large."""
    size = math.prod(shape) * dtype.itemsize
    if size < recycling.SMALLEST_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    recycler = recycling.current_bin()
    if recycler is not None and (storage := recycler.take(size, not brief)) is not None:
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    if recycler is None:  # every call will fault anew. Within a pass that recycles, huge pages measured no faster.
        _ask_for_huge_pages(tensor)
    else:
        recycler.add(tensor.untyped_storage())
    return tensor


def empty(layout: Layout, dtype: torch.dtype = torch.float32) -> Tensor:
    return recording.allocated(allocate(*layout, dtype))


def dense(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(Layout(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))), dtype)


def conforming(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, in this layout."""
    return tensor if layout.matches(tensor) else allocate(*layout, tensor.dtype).copy_(tensor)

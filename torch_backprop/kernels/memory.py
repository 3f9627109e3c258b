"""Memory for kernels' results and scratch space. Faulting in fresh pages costs more than most ops do."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from torch_backprop.core import private, recycling
from torch_backprop.core.layout import Layout
from torch_backprop.kernels import pages, recording


def _storage(size: int, exactly: bool) -> UntypedStorage:
    recycler = recycling.current_bin()
    storage = None if recycler is None else recycler.take(size, exactly)
    if storage is None:
        storage = private.empty_strided((size,), (1,), torch.uint8).untyped_storage()
        pages.fault_in(storage.data_ptr(), size)
        if recycler is not None:
            recycler.add(storage)
            if pages.has_own_mapping(storage.data_ptr(), size):
                setattr(storage, recycling.RELEASE, pages.release)
    return storage


def _large(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    storage = _storage(math.prod(shape) * dtype.itemsize, exactly=True)
    return private.empty_strided((0,), (1,), dtype).set_(storage, 0, shape, strides)


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    small = math.prod(shape) * dtype.itemsize < recycling.SMALLEST_BYTES
    return functools.partial(private.empty_strided if small else _large, tuple(shape), tuple(strides), dtype)


def scratch(size: int) -> UntypedStorage:
    """At least this many bytes. They are gone by the end of the launch, so they may borrow a larger storage."""
    return _storage(size, exactly=False)


def empty(layout: Layout, dtype: torch.dtype = torch.float32) -> Tensor:
    return recording.allocated(allocator(*layout, dtype)())


def dense(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(Layout(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))), dtype)


def conforming(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, in this layout."""
    return tensor if layout.matches(tensor) else allocator(*layout, tensor.dtype)().copy_(tensor)

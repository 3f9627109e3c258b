"""Memory for kernels' results. Large ones come from the pool, since fresh pages cost more than most ops do."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_backprop.core import private
from torch_backprop.core.layout import Layout
from torch_backprop.core.state import state
from torch_backprop.memory import pool


def _large(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    storage = pool.storage_of(math.prod(shape) * dtype.itemsize, exactly=True)
    return private.empty_strided((0,), (1,), dtype).set_(storage, 0, shape, strides)


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    small = math.prod(shape) * dtype.itemsize < pool.SMALLEST_BYTES
    return functools.partial(private.empty_strided if small else _large, tuple(shape), tuple(strides), dtype)


def empty(layout: Layout, dtype: torch.dtype = torch.float32) -> Tensor:
    tensor = allocator(*layout, dtype)()
    if state.tape:
        state.tape.allocations.append(tensor)
    return tensor


def dense(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(Layout(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))), dtype)


def conforming(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, in this layout."""
    return tensor if layout.matches(tensor) else allocator(*layout, tensor.dtype)().copy_(tensor)

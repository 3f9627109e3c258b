"""Memory for kernels' results and scratch space, recycled within a pass where it is large."""

import torch
from torch import Tensor

from torch_backprop.core import recycling
from torch_backprop.core.layout import Layout


def empty(layout: Layout, dtype: torch.dtype = torch.float32, brief: bool = False) -> Tensor:
    """A `brief` tensor is gone by the end of its op, so it may borrow a storage that is too large."""
    size = layout.elements * dtype.itemsize
    recycler = recycling.current_bin() if size >= recycling.SMALLEST_BYTES else None
    if recycler is not None and (storage := recycler.take(size, not brief)) is not None:
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, *layout)
    tensor = torch.empty_strided(*layout, dtype=dtype, device="cpu")
    if recycler is not None:
        recycler.add(tensor)
    return tensor


def flat(elements: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(Layout((elements,), (1,)), dtype)


def scratch(size: int) -> Tensor:
    return empty(Layout((size,), (1,)), torch.uint8, brief=True)


def conforming(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, in this layout."""
    return tensor if layout.matches(tensor) else empty(layout, tensor.dtype).copy_(tensor)

"""Fresh memory for kernels. Faulting it in costs more than the arithmetic, so large blocks ask for huge pages."""

import ctypes
import mmap

import torch
from torch import Tensor

from torch_backprop.core.layout import Layout

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(layout: Layout, dtype: torch.dtype = torch.float32) -> Tensor:
    tensor = torch.empty_strided(*layout, dtype=dtype, device="cpu")
    if _ADVICE is not None and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = tensor.data_ptr()
        first_page = start + -start % mmap.PAGESIZE
        _madvise(first_page, (start + tensor.nbytes - first_page) // mmap.PAGESIZE * mmap.PAGESIZE, _ADVICE)
    return tensor


def flat(elements: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(Layout((elements,), (1,)), dtype)


def conforming(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, in this layout."""
    return tensor if layout.matches(tensor) else empty(layout, tensor.dtype).copy_(tensor)

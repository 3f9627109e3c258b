"""The work of `pages.py` that threads share."""

import mmap

import torch
from numba import types

from torch_backprop.kernels.encoding import Buffer, Number
from torch_backprop.kernels.runtime import Kernel, Launch, share
from torch_backprop.kernels.simd import Array, address_of

_madvise = types.ExternalFunction("madvise", types.int32(types.intp, types.intp, types.int32))
_DISCARD = getattr(mmap, "MADV_DONTNEED", 0)


@Kernel
def _touch(part: int, parts: int, memory: Array, pages: int, size: int) -> None:
    for page in range(*share(pages, part, parts)):
        memory[page * size] = 0


@Kernel
def _discard(part: int, parts: int, memory: Array, pages: int, size: int) -> None:
    first, last = share(pages, part, parts)
    _madvise(address_of(memory, first * size), (last - first) * size, _DISCARD)


def prepared(name: str, threads: int) -> Launch:
    """Its blanks are an address, a count of pages, and their size."""
    kernel = {"touch": _touch, "discard": _discard}[name]
    return kernel.prepare(threads, Buffer(1 << 60, torch.uint8), Number(int), Number(int))

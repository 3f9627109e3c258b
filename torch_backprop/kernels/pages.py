"""Faulting in a large new buffer as huge pages, which Linux hands out and takes back three times as fast.

They can also be far slower: where memory must first be compacted, or a virtual machine has returned them to its host.
Only the clock can tell, so they are timed, and given up for a while once they have lost more than a moment.
"""

import ctypes
import functools
import mmap
import time
from typing import Any

import torch

_HUGE = 2 << 20
_SMALL_PAGES_SECONDS = 4e-4  # about what it costs to fault in and free as much memory in small pages
_MOST_LOST = 0.15  # seconds; enough for a first step to win its pages back from the host
_PAUSE = 200  # times the loss


class _Account:
    lost = 0.0
    paused_until = 0.0


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return libc


def _touch(part: int, parts: int, memory: Any, pages: int) -> None:
    for page in range(pages * part // parts, pages * (part + 1) // parts):
        memory[page * _HUGE] = 0


@functools.cache
def _toucher(threads: int) -> Any:
    from torch_backprop.kernels.runtime import Buffer, Kernel, Number  # importing the library must not load Numba

    return Kernel(_touch).prepare(threads, Buffer(1 << 60, torch.uint8), Number(int))


def fault_in(address: int, size: int) -> None:
    """Only huge pages that lie wholly in the buffer, so the process grows by no more than it would have."""
    start = -(-address // _HUGE) * _HUGE
    pages = (address + size - start) // _HUGE
    if pages < 2 or not hasattr(mmap, "MADV_HUGEPAGE") or time.perf_counter() < _Account.paused_until:
        return
    resident = ctypes.c_ubyte()
    _libc().mincore(start + (pages - 1) * _HUGE, 1, ctypes.byref(resident))
    if resident.value & 1 or _libc().madvise(start, pages * _HUGE, mmap.MADV_HUGEPAGE):
        return
    touch = _toucher(torch.get_num_threads())
    began = time.perf_counter()
    touch([start, pages])
    ended = time.perf_counter()
    _Account.lost = max(_Account.lost + ended - began - pages * _SMALL_PAGES_SECONDS, 0)
    if _Account.lost > _MOST_LOST:
        _Account.lost, _Account.paused_until = 0, ended + _PAUSE * _Account.lost

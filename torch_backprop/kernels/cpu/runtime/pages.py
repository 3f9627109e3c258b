"""Getting a large buffer's pages from Linux, and giving them back. Either can take longer than the op that fills it.

Huge pages are three times as fast, but can also be several times slower: where memory must first be compacted, or where
a virtual machine has returned idle ones to its host. So they are asked for only in a steady loop, which gets back the
pages that it has just freed, and they are timed, and given up for a while if they lose.
"""

import ctypes
import functools
import math
import mmap
import os
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from numba import types
from torch import UntypedStorage

from torch_backprop.kernels import failures
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Buffer, Number
from torch_backprop.kernels.cpu.runtime.launch import Kernel, share
from torch_backprop.kernels.cpu.runtime.simd import Array
from torch_backprop.memory import pool

_HUGE = 2 << 20
_ALWAYS_MAPPED = 32 << 20
_SMALL_PAGES_SECONDS = 4e-4  # about what it costs to fault in and free as much memory in small pages
_STEADY, _LONGEST_GAP = 1.0, 0.5  # seconds of large allocations that make a loop, and seconds without one that end it
_MOST_LOST, _PAUSE = 1.5, 150.0  # seconds


_madvise = types.ExternalFunction("madvise", types.int32(types.intp, types.intp, types.int32))
_DISCARD = getattr(mmap, "MADV_DONTNEED", 0)


class _Account:
    """Threads may race on these, which costs only time."""

    latest = -math.inf
    allowed_from = 0.0
    lost = 0.0


@functools.cache
def _on_request() -> bool:
    """Is this a Linux that gives huge pages, but only to those who ask?"""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return os.access(setting, os.R_OK) and "[madvise]" in setting.read_text()


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return libc


@Kernel
def _touch(part: int, parts: int, memory: Array, pages: int) -> None:
    for page in range(*share(pages, part, parts)):
        memory[page * _HUGE] = 0


@Kernel
def _discard(part: int, parts: int, memory: Array, pages: int) -> None:
    first, last = share(pages, part, parts)
    _madvise(simd.address_of(memory, first * _HUGE), (last - first) * _HUGE, _DISCARD)


@functools.cache
def _launch(kernel: Kernel, threads: int) -> Any:
    """Call it with the address of the first huge page, and their number."""
    try:
        return kernel.prepare(threads, Buffer(1 << 60, torch.uint8), Number(int))
    except Exception as error:  # such as where there is no `madvise`. Linux then does the work itself, on one thread
        failures.report(error, kernel.name)
        return lambda _: None


def _in_a_loop() -> bool:
    now = perf_counter()
    if now - _Account.latest > _LONGEST_GAP:
        _Account.allowed_from = max(_Account.allowed_from, now + _STEADY)
    _Account.latest = now
    return now >= _Account.allowed_from


def fault_in(address: int, size: int) -> None:
    """Only huge pages that lie wholly in the buffer, so the process grows by no more than it would have."""
    start = -(-address // _HUGE) * _HUGE
    pages = (address + size - start) // _HUGE
    if pages < 2 or not (_on_request() and _in_a_loop()):
        return
    resident = ctypes.c_ubyte()
    _libc().mincore(start + (pages - 1) * _HUGE, 1, ctypes.byref(resident))
    if resident.value & 1 or _libc().madvise(start, pages * _HUGE, mmap.MADV_HUGEPAGE):
        return
    touch, began = _launch(_touch, torch.get_num_threads()), perf_counter()
    touch([start, pages])
    _libc().madvise(start, pages * _HUGE, mmap.MADV_NOHUGEPAGE)  # malloc's next user of this range did not ask
    _Account.latest = perf_counter()
    _Account.lost = max(_Account.lost + _Account.latest - began - pages * _SMALL_PAGES_SECONDS, 0)
    if _Account.lost > _MOST_LOST:
        _Account.lost, _Account.allowed_from = 0, _Account.latest + _PAUSE


def has_own_mapping(address: int, size: int) -> bool:
    """Will freeing this buffer unmap it? glibc maps the largest alone, with a header at the start of the first page."""
    return size >= _ALWAYS_MAPPED and address % mmap.PAGESIZE == 64 and sys.platform == "linux"


def release(address: int, size: int) -> None:
    """Discard the contents of a buffer that is about to be unmapped. Unmapping would do so on one thread."""
    start = -(-address // _HUGE) * _HUGE
    _launch(_discard, torch.get_num_threads())([start, (address + size - start) // _HUGE])


def _prepare(storage: UntypedStorage) -> None:
    fault_in(storage.data_ptr(), storage.nbytes())
    if has_own_mapping(storage.data_ptr(), storage.nbytes()):
        setattr(storage, pool.RELEASE, release)


pool.on_allocation.append(_prepare)

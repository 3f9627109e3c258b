"""Running one compiled function on several threads.

Kernels borrow PyTorch's own OpenMP threads. A second pool, such as Numba's, would fight them for the cores: idle OpenMP
workers spin for a while after every op.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torch_backprop.core import private

# Looking a symbol up in PyTorch's extension searches the libraries that it links to.
_torch = ctypes.CDLL(private.EXTENSION_PATH)
_openmp_parallel: Any = getattr(_torch, "GOMP_parallel", None)

team: tuple[Any, ...] = (0, 0)
"""The addresses of the functions that tell a thread its rank and its team's size, or zeros where there is no team."""

if _openmp_parallel is not None:
    _openmp_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _openmp_parallel.restype = None
    team = tuple(
        ctypes.cast(_torch[f"omp_get_{name}"], ctypes.c_void_p).value for name in ("thread_num", "num_threads")
    )


@functools.cache
def _python_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="torch-backprop")


def run(function: Any, argument: int, threads: int) -> None:
    """Call a Numba `cfunc` of one pointer on up to `threads` threads, without the GIL, and wait for them all."""
    if threads == 1:
        function.ctypes(argument)
    elif _openmp_parallel is not None:
        _openmp_parallel(function.address, argument, torch.get_num_threads(), 0)  # a smaller team would end threads
    else:  # Windows, or a forked child
        others = [_python_threads().submit(function.ctypes, argument) for _ in range(threads - 1)]
        try:
            function.ctypes(argument)
        finally:
            for other in others:
                other.result()


def _forget_threads() -> None:
    """Threads do not survive a fork, and OpenMP would wait for them for ever."""
    global _openmp_parallel, team
    _openmp_parallel, team = None, (0, 0)
    _python_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)

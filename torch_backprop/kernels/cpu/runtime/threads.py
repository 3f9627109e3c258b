"""Running one compiled function on several threads.

Kernels borrow PyTorch's own OpenMP threads. A second pool, such as Numba's, would fight them for the cores: idle OpenMP
workers spin for a while after every op.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from torch_backprop.core import private
from torch_backprop.kernels.cpu.runtime.encoding import RANK, TEAM

Fork = Callable[[int, int], None]  # given the addresses of a function and of its argument


def _borrow(runtime: Any) -> tuple[Fork | None, tuple[Any, ...]]:
    """GCC's way to start a team, which Clang's runtime has too, or Microsoft's."""
    pointer, count = ctypes.c_void_p, ctypes.c_uint
    if hasattr(runtime, "GOMP_parallel"):
        start = ctypes.CFUNCTYPE(None, pointer, pointer, count, count)(("GOMP_parallel", runtime))

        def fork(function: int, argument: int) -> None:
            start(function, argument, torch.get_num_threads(), 0)  # a smaller team would end threads

    elif hasattr(runtime, "_vcomp_fork"):
        start = ctypes.CFUNCTYPE(None, count, count, pointer, pointer)(("_vcomp_fork", runtime))

        def fork(function: int, argument: int) -> None:
            start(torch.get_num_threads() > 1, 1, function, argument)  # asking also sets this thread's team size

    else:
        return None, (0, 0)
    asks = [runtime[f"omp_get_{name}"] for name in ("thread_num", "num_threads")]
    return fork, tuple(ctypes.cast(each, pointer).value for each in asks)


def _runtime() -> Any:
    """Looking a symbol up in PyTorch's extension searches the libraries that it links to, except on Windows."""
    bundled = Path(private.EXTENSION_PATH).with_name("lib") / "libiomp5md.dll"
    return ctypes.CDLL(str(bundled) if bundled.exists() else private.EXTENSION_PATH)


# `team` has the addresses of the functions that tell a thread its rank and its team's size, or zeros without a team.
_fork, team = _borrow(_runtime())


@functools.cache
def _python_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="torch-backprop")


def run(function: Any, words: Any, threads: int) -> None:
    """Call a Numba `cfunc` of a call's words on up to `threads` threads, without the GIL, and wait for them all."""
    argument = words.buffer_info()[0]
    if threads == 1:
        function.ctypes(argument)
    elif _fork is not None:
        words[RANK], words[TEAM] = team
        _fork(function.address, argument)
    else:  # a PyTorch without OpenMP, or a forked child
        others = [_python_threads().submit(function.ctypes, argument) for _ in range(threads - 1)]
        try:
            function.ctypes(argument)
        finally:
            for other in others:
                other.result()


def _forget_threads() -> None:
    """Threads do not survive a fork, and OpenMP would wait for them for ever."""
    global _fork, team
    _fork, team = None, (0, 0)
    _python_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)

"""Compiling, caching and launching kernels.

A kernel is a serial function `body(part, parts, *arguments)` that does its share of the work. One small launcher runs
the shares on threads, so only that launcher pays for Numba's slow parallel compilation.
"""

import functools
import hashlib
import logging
import os
import struct
import threading
import types as python_types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.core import paths, private
from torch_backprop.kernels import memory, simd

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.uint8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_WORD = ir.IntType(64)
_SHARE = ir.FunctionType(_WORD, [_WORD] * 3)  # (address of the arguments, part, parts) -> 1, or 0 after an exception


class Written(NamedTuple):
    """A tensor that existed before the launch, and that the kernel writes to."""

    tensor: Tensor


class Scratch(NamedTuple):
    """An uninitialised array of each thread's own, which lasts for one launch."""

    elements: int
    dtype: torch.dtype = torch.float32


class PerThread(NamedTuple):
    """A contiguous tensor of which each thread gets one row."""

    tensor: Tensor


def _encode(value: Any, parts: int, words: list[int], alive: list[Tensor]) -> Any:
    """Append an argument to `words`, and return a description of its type. A dense tensor arrives as a flat array."""
    kind = type(value)
    if kind is int or kind is bool:
        words.append(value)
        return int
    if kind is float:
        words += struct.unpack("q", struct.pack("d", value))
        return float
    if kind is Scratch:
        row = -(-value.elements // 64) * 64  # threads share no cache line
        alive.append(memory.flat(parts * row, value.dtype))
        words += alive[-1].data_ptr(), value.elements, row * value.dtype.itemsize
        return value.dtype
    if kind is PerThread:
        words += value.tensor.data_ptr(), value.tensor.numel() // parts, value.tensor.nbytes // parts
        return value.tensor.dtype
    if kind is Written:
        words += value.tensor.data_ptr(), value.tensor.numel(), 0
        torch.autograd.graph.increment_version(value.tensor)
        return value.tensor.dtype
    if isinstance(value, Tensor):
        words += private.storage_address(value) + int(value.storage_offset()) * value.itemsize, value.numel(), 0
        return value.dtype
    return (kind, *[_encode(item, parts, words, alive) for item in value])


def _numba_type(description: Any) -> Any:
    if isinstance(description, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in description[1:]], description[0])
    if isinstance(description, torch.dtype):
        return types.Array(_ELEMENTS[description], 1, "C")
    return types.int64 if description is int else types.float32


def _decoder(arguments: Any) -> Any:
    """The inverse of `_encode`, for arguments of this Numba type."""

    @intrinsic
    def decode(typer: Any, words: Any, part: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.inttoptr(args[0], _WORD.as_pointer())
            words = (builder.load(builder.gep(start, [simd.index(slot)])) for slot in range(1 << 16))

            def read(kind: Any) -> Any:
                if isinstance(kind, types.BaseTuple):
                    return context.make_tuple(builder, kind, [read(item) for item in kind])
                if isinstance(kind, types.Float):
                    return builder.fptrunc(builder.bitcast(next(words), ir.DoubleType()), ir.FloatType())
                if not isinstance(kind, types.Array):
                    return next(words)
                address, length, per_part = next(words), next(words), next(words)
                array, size = context.make_array(kind)(context, builder), simd.index(kind.dtype.bitwidth // 8)
                data = builder.inttoptr(builder.add(address, builder.mul(args[1], per_part)), array.data.type)
                context.populate_array(array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
                return array._getvalue()

            return read(arguments)

        return arguments(types.int64, types.int64), generate

    return decode


@functools.cache
def _sources_digest() -> str:
    """Numba's cache watches one file, and kernels inline code from several."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()


def _entry(words: int, part: int, parts: int) -> int:
    BODY(part, parts, *DECODE(words, part))  # type: ignore[name-defined]  # noqa: F821 (bound by `_compile`)
    return 1


class _Announcer(event.Listener):
    done = False

    def on_start(self, _: Any) -> None:
        if not _Announcer.done:
            _Announcer.done = True
            logging.getLogger("torch_backprop").warning("torch-backprop: compiling CPU kernels (cached for later runs)")

    def on_end(self, _: Any) -> None:
        pass


def _compile(body: Any, identity: str, description: Any) -> Any:
    arguments = _numba_type(description)
    key = f"{_sources_digest()} {identity} {arguments} {numba.config.BOUNDSCHECK} {simd.AVX512}"
    names = {"BODY": body, "DECODE": _decoder(arguments), "__name__": __name__}
    entry = python_types.FunctionType(_entry.__code__, names)
    # Numba names the cache file and the symbol after this.
    entry.__qualname__ = f"{body.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    with event.install_listener("numba:compile", _Announcer()):
        return numba.cfunc("int64(int64, int64, int64)", cache=True, _nrt=False)(entry)


@intrinsic
def _call_share(typer: Any, function: Any, words: Any, part: Any, parts: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], _SHARE.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 4), generate


@intrinsic
def _address_of(typer: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.create_struct_proxy(words)(context, builder, args[0]).data, _WORD)

    return types.int64(words), generate


@numba.njit(parallel=True, nogil=True, cache=True)
def _run_on_threads(function: int, words: bytes, parts: int) -> int:
    address, finished = _address_of(words), 0
    for part in numba.prange(parts):
        finished += _call_share(function, address, part, parts)
    return finished


@numba.njit(nogil=True, cache=True)
def _run_here(function: int, words: bytes, parts: int) -> int:
    finished = 0
    for part in range(parts):
        finished += _call_share(function, _address_of(words), part, parts)
    return finished


class _Pool:
    """Numba's threads. Its workqueue layer is not thread-safe, and its OpenMP layer kills a forked child that uses it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.usable = True
        self.local = threading.local()

    def run(self, function: int, words: bytes, parts: int) -> int:
        if parts == 1 or not self.usable:
            return _run_here(function, words, parts)
        with self.lock:
            threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
            if getattr(self.local, "threads", None) != threads:
                before = torch.get_num_threads()
                numba.set_num_threads(threads)
                self.local.threads = threads
                if torch.get_num_threads() != before:  # the two share an OpenMP runtime, and Numba's start resets it
                    torch.set_num_threads(before)
            return _run_on_threads(function, words, parts)

    def disable(self) -> None:
        self.usable = False


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.disable)


class Kernel:
    """Call it as `kernel(parts, *arguments)`. It compiles once for each combination of types, whatever the shapes."""

    def __init__(self, body: Callable[..., None], identity: str = "") -> None:
        self.body = simd.inlined(body)
        self.identity = f"{body.__module__}.{body.__qualname__} {identity}"
        self._compiled: dict[Any, Any] = {}

    def __call__(self, parts: int, *arguments: Any) -> None:
        words: list[int] = []
        alive: list[Tensor] = []
        description = _encode(arguments, parts, words, alive)
        compiled = self._compiled.get(description)
        if compiled is None:
            compiled = self._compiled.setdefault(description, _compile(self.body, self.identity, description))
        if _pool.run(compiled.address, struct.pack(f"{len(words)}q", *words), parts) != parts:
            raise RuntimeError(f"the kernel {self.body.__name__} raised an exception")


def parts_for(items: int, work: int, grain: int = 1 << 14) -> int:
    """How many threads to give `items` independent pieces that come to `work` in all."""
    return max(1, min(torch.get_num_threads(), items, items if paths.forced() else work // grain))


@simd.inlined
def share(items: int, part: int, parts: int) -> tuple[int, int]:
    return items * part // parts, items * (part + 1) // parts


@simd.inlined
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b

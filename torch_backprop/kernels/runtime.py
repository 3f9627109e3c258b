"""Compiling, caching and launching kernels.

A kernel is a serial function `body(part, parts, *arguments)` that does its share of the work. Threads take shares until
none is left. The result depends on the number of shares, and never on which thread took which.
"""

import array
import functools
import hashlib
import itertools
import logging
import struct
import types as python_types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import event
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.core import paths, private
from torch_backprop.kernels import memory, simd, threads

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.uint8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_WORD = ir.IntType(64)
_TAKEN, _FINISHED, _PARTS, _ARGUMENTS = range(4)  # the words that a launch hands to its threads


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
            words = (builder.load(builder.gep(start, [simd.index(slot)])) for slot in itertools.count(_ARGUMENTS))

            def read(kind: Any) -> Any:
                if isinstance(kind, types.BaseTuple):
                    return context.make_tuple(builder, kind, [read(item) for item in kind])
                if isinstance(kind, types.Float):
                    return builder.fptrunc(builder.bitcast(next(words), ir.DoubleType()), ir.FloatType())
                if not isinstance(kind, types.Array):
                    return next(words)
                address, length, per_part = next(words), next(words), next(words)
                result, size = context.make_array(kind)(context, builder), simd.index(kind.dtype.bitwidth // 8)
                data = builder.inttoptr(builder.add(address, builder.mul(args[1], per_part)), result.data.type)
                context.populate_array(result, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
                return result._getvalue()

            return read(arguments)

        return arguments(types.int64, types.int64), generate

    return decode


@functools.cache
def _sources_digest() -> str:
    """Numba's cache watches one file, and kernels inline code from several."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()


@intrinsic
def _fetch_and_add(typer: Any, words: Any, slot: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.gep(builder.inttoptr(args[0], _WORD.as_pointer()), [args[1]])
        return builder.atomic_rmw("add", word, args[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), generate


def _entry(words: int) -> None:
    parts, part = _fetch_and_add(words, _PARTS, 0), _fetch_and_add(words, _TAKEN, 1)
    while part < parts:
        BODY(part, parts, *DECODE(words, part))  # type: ignore[name-defined]  # noqa: F821 (bound by `_compile`)
        _fetch_and_add(words, _FINISHED, 1)
        part = _fetch_and_add(words, _TAKEN, 1)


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
    names = {**globals(), "BODY": body, "DECODE": _decoder(arguments)}
    entry = python_types.FunctionType(_entry.__code__, names)
    # Numba names the cache file and the symbol after this.
    entry.__qualname__ = f"{body.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    with event.install_listener("numba:compile", _Announcer()):
        return numba.cfunc("void(int64)", cache=True, _nrt=False)(entry)


class Kernel:
    """Call it as `kernel(parts, *arguments)`. It compiles once for each combination of types, whatever the shapes."""

    def __init__(self, body: Callable[..., None], name: str = "", identity: str = "") -> None:
        self.name = name or f"{body.__module__.rpartition('.')[2]}.{body.__name__.lstrip('_')}"
        self.body = simd.inlined(body)
        self.identity = f"{body.__module__}.{body.__qualname__} {identity}"
        self._compiled: dict[Any, Any] = {}

    def __call__(self, parts: int, *arguments: Any) -> None:
        words = [0, 0, parts]
        alive: list[Tensor] = []
        description = _encode(arguments, parts, words, alive)
        compiled = self._compiled.get(description)
        if compiled is None:
            compiled = self._compiled.setdefault(description, _compile(self.body, self.identity, description))
        shared = array.array("q", words)
        with private.profiler_range(f"torch_backprop::{self.name}"):
            threads.run(compiled, shared.buffer_info()[0], parts)
        if shared[_FINISHED] != parts:
            raise RuntimeError(f"the kernel {self.name} raised an exception")


def parts_for(items: int, work: int, grain: int = 1 << 14) -> int:
    """How many threads to give `items` independent pieces that come to `work` in all."""
    return max(1, min(torch.get_num_threads(), items, items if paths.forced() else work // grain))


@simd.inlined
def share(items: int, part: int, parts: int) -> tuple[int, int]:
    return items * part // parts, items * (part + 1) // parts


@simd.inlined
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b

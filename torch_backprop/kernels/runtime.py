"""Compiling, caching and launching kernels.

A kernel is a serial function `body(part, parts, *arguments)` that does its share of the work. Threads take shares until
none is left. The result depends on the number of shares, and never on which thread took which. A body returns True to
decline values that it cannot handle.
"""

import array
import copy
import functools
import hashlib
import inspect
import itertools
import logging
import struct
import textwrap
from collections.abc import Callable, Sequence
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
from torch_backprop.core.layout import extent
from torch_backprop.kernels import memory, recording, simd, threads

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: simd.BFLOAT16,
    torch.bool: types.uint8,
    torch.uint8: types.uint8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_WORD = ir.IntType(64)
_TAKEN, _FINISHED, _DECLINED, _PARTS, _BODY, _ARGUMENTS = range(6)  # the words that a launch hands to its threads


class Scratch(NamedTuple):
    """An uninitialised array of each thread's own, which lasts for one launch."""

    elements: int
    dtype: torch.dtype = torch.float32


class Buffer(NamedTuple):
    """Stands for a tensor given at each launch. With `per_thread`, each thread gets the next `elements` of it."""

    elements: int
    dtype: torch.dtype = torch.float32
    per_thread: bool = False


class Number(NamedTuple):
    """Stands for an int or a float that is given at each launch."""

    kind: type


def address(tensor: Tensor) -> int:
    return private.storage_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[return-value]


def float_word(value: float) -> int:
    return _AS_INTEGER(_AS_BYTES(value))[0]


_AS_BYTES, _AS_INTEGER = struct.Struct("d").pack, struct.Struct("q").unpack


class _Encoding:
    """A kernel's arguments as 64-bit words. A tensor arrives in the kernel as a flat array of its memory."""

    def __init__(self, parts: int, arguments: tuple[Any, ...]) -> None:
        self.words = [0, 0, 0, parts, 0]
        self.blanks: list[int] = []  # words that each launch fills in
        self.addresses: list[int] = []  # words that point to tensors
        self.scratch: list[tuple[int, int]] = []  # (word, offset into the launch's scratch memory)
        self.scratch_bytes = 0
        self.description = self._add(arguments)

    def _add(self, value: Any) -> Any:
        """Returns a description of the value's type."""
        kind, words = type(value), self.words
        if kind is int or kind is bool or kind is float:
            words.append(float_word(value) if kind is float else value)
            return float if kind is float else int
        if kind is Number:
            self.blanks.append(len(words))
            words.append(0)
            return value.kind
        if kind is Buffer:
            self.blanks.append(len(words))
            words += 0, value.elements, value.per_thread * value.elements * value.dtype.itemsize
        elif kind is Scratch:
            row = -(-value.elements * value.dtype.itemsize // 128) * 128  # threads share no cache line
            self.scratch.append((len(words), self.scratch_bytes))
            self.scratch_bytes += words[_PARTS] * row
            words += 0, value.elements, row
        elif isinstance(value, Tensor):
            self.addresses += [len(words)] * bool(value.numel())
            words += address(value), extent(value), 0
        else:
            return (kind, *[self._add(item) for item in value])
        return value.dtype


def _numba_type(description: Any) -> Any:
    if isinstance(description, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in description[1:]], description[0])
    if isinstance(description, torch.dtype):
        return types.Array(_ELEMENTS[description], 1, "C")
    return types.int64 if description is int else types.float32


def _caller(body: Any) -> Any:
    """Decodes the arguments, and calls a body of this signature by its address. Linking would compile it again."""

    @intrinsic
    def call(typer: Any, words: Any, part: Any) -> Any:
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

            parts, address = (builder.load(builder.gep(start, [simd.index(slot)])) for slot in (_PARTS, _BODY))
            kind = context.call_conv.get_function_type(body.return_type, body.args)
            values = [args[1], parts, *map(read, body.args[2:])]
            function = builder.inttoptr(address, kind.as_pointer())
            status, declined = context.call_conv.call_function(builder, function, body.return_type, body.args, values)
            with builder.if_then(status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return declined if body.return_type == types.boolean else context.get_constant(types.boolean, False)

        return types.boolean(types.int64, types.int64), generate

    return call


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
        if CALL_BODY(words, part):  # type: ignore[name-defined]  # noqa: F821 (bound by `_compile`)
            _fetch_and_add(words, _DECLINED, 1)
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


def _without_closure(body: Any) -> Any:
    """The same function with those variables as globals. Numba would put them in its cache key, and never match it."""
    if body.__closure__ is None:
        return body
    lines, first = inspect.getsourcelines(body)
    names = {**body.__globals__, **inspect.getclosurevars(body).nonlocals}
    exec(compile("\n" * (first - 1) + textwrap.dedent("".join(lines)), body.__code__.co_filename, "exec"), names)
    return names[body.__name__]


def _compile(body: Any, identity: str, description: Any) -> tuple[Any, int, Any]:
    """The function that threads enter, the body's address, and what keeps that alive."""
    arguments = (types.int64, types.int64, *_numba_type(description))
    key = f"{_sources_digest()} {identity} {arguments} {numba.config.BOUNDSCHECK} {simd.AVX512}"
    digest = hashlib.sha256(key.encode()).hexdigest()[:20]
    with event.install_listener("numba:compile", _Announcer()):
        compiled = numba.njit(arguments, cache=True, **simd.OPTIONS)(simd.renamed(_without_closure(body), digest))
        result = compiled.overloads[arguments]
        entry = simd.renamed(_entry, digest, {"CALL_BODY": _caller(result.signature)})
        address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        return numba.cfunc("void(int64)", cache=True, _nrt=False)(entry), address, compiled


class Launch:
    """A kernel with its arguments encoded, apart from the `Buffer`s and `Number`s among them."""

    def __init__(self, name: str, compiled: Any, encoding: _Encoding) -> None:
        self.name, self._label, self._compiled = name, f"torch_backprop::{name}", compiled
        self._words, self._blanks, self._addresses = (
            array.array("q", encoding.words),
            encoding.blanks,
            encoding.addresses,
        )
        self._scratch, self._scratch_shape = encoding.scratch, (encoding.scratch_bytes,)

    def with_open_addresses(self) -> tuple["Launch", list[int]]:
        """A launch that takes its tensors' addresses as blanks, and the addresses that this one has."""
        launch = copy.copy(self)
        launch._blanks = self._addresses
        return launch, [self._words[slot] for slot in self._addresses]

    def __call__(self, blanks: Sequence[int] = ()) -> bool:
        """`blanks` has a word for each of those, in order. False if the kernel declined."""
        words = self._words[:]
        for slot, word in zip(self._blanks, blanks, strict=True):
            words[slot] = word
        if self._scratch:
            scratch = memory.allocate(self._scratch_shape, (1,), torch.uint8, brief=True)
            start = scratch.data_ptr()
            for slot, offset in self._scratch:
                words[slot] = start + offset
        if profiled := private.profiler_range(self._label):
            with profiled:
                threads.run(self._compiled, words.buffer_info()[0], words[_PARTS])
        else:
            threads.run(self._compiled, words.buffer_info()[0], words[_PARTS])
        if words[_FINISHED] != words[_PARTS]:
            raise RuntimeError(f"the kernel {self.name} raised an exception")
        return not words[_DECLINED]


class Kernel:
    """Call it as `kernel(parts, *arguments)`. It compiles once for each combination of types, whatever the shapes."""

    def __init__(self, body: Callable[..., Any], name: str = "", identity: str = "") -> None:
        self.name = name or f"{body.__module__.rpartition('.')[2]}.{body.__name__.lstrip('_')}"
        self.body = body
        self.identity = f"{body.__module__}.{body.__qualname__} {identity}"
        self._compiled: dict[Any, Any] = {}

    def prepare(self, parts: int, *arguments: Any) -> Launch:
        encoding = _Encoding(parts, arguments)
        if encoding.description not in self._compiled:
            self._compiled.setdefault(encoding.description, _compile(self.body, self.identity, encoding.description))
        entry, encoding.words[_BODY], _ = self._compiled[encoding.description]
        return Launch(self.name, entry, encoding)

    def __call__(self, parts: int, *arguments: Any) -> bool:
        """False if it declined."""
        launch, tape = self.prepare(parts, *arguments), recording.current.tape
        accepted = launch()
        if tape:
            tape.launches.append(launch)
            tape.declined |= not accepted
        return accepted


def parts_for(items: int, work: int, grain: int = 1 << 14) -> int:
    """How many threads to give `items` independent pieces that come to `work` in all."""
    return max(1, min(torch.get_num_threads(), items, items if paths.forced() else work // grain))


@simd.inlined
def share(items: int, part: int, parts: int) -> tuple[int, int]:
    return items * part // parts, items * (part + 1) // parts


@simd.inlined
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b

"""Compiling, caching and launching kernels.

A kernel is a serial function `body(part, parts, *arguments)` that does its share of the work. Threads take shares until
none is left. The result depends on the number of shares, and never on which thread took which. A body returns True to
decline values that it cannot handle.
"""

import array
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
_OWN_ROOM = 2 << 20  # a thread allocates this much scratch itself, and so gets memory that is in its own cache
_GAP = 4096  # between threads' scratch. A line that one prefetches and another writes stalls both.

# Each call hands its threads a few words. The rest is in the launch's program, which is encoded once.
_TAKEN, _STOP, _PARTS, _FINISHED, _DECLINED, _PROGRAM, _ZERO, _SCRATCH, _ROOM, CALL_WORDS = range(10)  # then the blanks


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
    """A kernel's arguments as 64-bit words. A tensor arrives in the kernel as a flat array of its memory.

    A number or an address takes two words: which of the call's words it counts from, and how far.
    """

    def __init__(self, parts: int, arguments: tuple[Any, ...]) -> None:
        self.parts, self.words = parts, [0]  # the body's address comes first
        self.addresses: list[int] = []  # where those of tensors start
        self.room = 0  # bytes of scratch for each thread
        self._blanks = itertools.count(CALL_WORDS)
        self.description = self._add(arguments)

    def _add(self, value: Any) -> Any:
        """Returns a description of the value's type."""
        kind, words = type(value), self.words
        if kind is int or kind is bool or kind is float:
            words += _ZERO, float_word(value) if kind is float else value
            return float if kind is float else int
        if kind is Number:
            words += next(self._blanks), 0
            return value.kind
        if kind is Buffer:
            words += next(self._blanks), 0, value.elements, value.per_thread * value.elements * value.dtype.itemsize
        elif kind is Scratch:
            words += _SCRATCH, self.room, value.elements, 0
            self.room += -(-value.elements * value.dtype.itemsize // 64) * 64
        elif isinstance(value, Tensor):
            self.addresses += [len(words)] * bool(value.numel())
            words += _ZERO, address(value), extent(value), 0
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
    def call(typer: Any, words: Any, part: Any, scratch: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def word(start: Any, slot: Any) -> Any:
                return builder.load(builder.gep(builder.inttoptr(start, _WORD.as_pointer()), [slot]))

            program = word(args[0], simd.index(_PROGRAM))
            words = (word(program, simd.index(slot)) for slot in itertools.count())
            parts, address = word(args[0], simd.index(_PARTS)), next(words)

            def read(kind: Any) -> Any:
                if isinstance(kind, types.BaseTuple):
                    return context.make_tuple(builder, kind, [read(item) for item in kind])
                slot = next(words)
                in_scratch = builder.icmp_signed("==", slot, simd.index(_SCRATCH))
                value = builder.add(builder.select(in_scratch, args[2], word(args[0], slot)), next(words))
                if isinstance(kind, types.Float):
                    return builder.fptrunc(builder.bitcast(value, ir.DoubleType()), ir.FloatType())
                if not isinstance(kind, types.Array):
                    return value
                length, per_part = next(words), next(words)
                result, size = context.make_array(kind)(context, builder), simd.index(kind.dtype.bitwidth // 8)
                data = builder.inttoptr(builder.add(value, builder.mul(args[1], per_part)), result.data.type)
                context.populate_array(result, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
                return result._getvalue()

            kind = context.call_conv.get_function_type(body.return_type, body.args)
            values = [args[1], parts, *map(read, body.args[2:])]
            function = builder.inttoptr(address, kind.as_pointer())
            status, declined = context.call_conv.call_function(builder, function, body.return_type, body.args, values)
            with builder.if_then(status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return declined if body.return_type == types.boolean else context.get_constant(types.boolean, False)

        return types.boolean(types.int64, types.int64, types.int64), generate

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


@intrinsic
def _read(typer: Any, words: Any, slot: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], _WORD.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), generate


_malloc = types.ExternalFunction("malloc", types.intp(types.intp))
_free = types.ExternalFunction("free", types.void(types.intp))


def _entry(words: int) -> None:
    stop, part = _read(words, _STOP), _fetch_and_add(words, _TAKEN, 1)
    while part < stop:
        shared, room = _read(words, _SCRATCH), _read(words, _ROOM)
        own = _malloc(room + 64) if room and not shared else 0
        if room and not (shared or own):
            return
        scratch = shared + part * (room + _GAP) if shared else (own + 63) & -64
        if CALL_BODY(words, part, scratch):  # type: ignore[name-defined]  # noqa: F821 (bound by `_compile`)
            _fetch_and_add(words, _DECLINED, 1)
        _free(own)
        _fetch_and_add(words, _FINISHED, 1)
        part = _fetch_and_add(words, _TAKEN, 1)


@intrinsic
def _enter(typer: Any, entry: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [_WORD]).as_pointer()), [args[1]])

    return types.void(types.int64, types.int64), generate


@simd.inlined
def run_part(entry: int, program: int, call: Any, part: int, parts: int) -> bool:
    """From inside a kernel, run one part of a launch that has no scratch. `call` has its blanks. False if it raised."""
    call[_TAKEN], call[_STOP], call[_PARTS], call[_FINISHED] = part, part + 1, parts, 0
    call[_PROGRAM], call[_ZERO], call[_SCRATCH], call[_ROOM] = program, 0, 0, 0
    _enter(entry, simd.address_of(call, 0))
    return call[_FINISHED] == 1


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

    __slots__ = ("_addresses", "_compiled", "_parts", "_program", "_room", "_words", "name")

    def __init__(self, name: str, compiled: Any, encoding: _Encoding) -> None:
        self.name, self._compiled, self._addresses = name, compiled, encoding.addresses
        self._words = array.array("q", encoding.words)
        self._program, self._parts = self._words.buffer_info()[0], encoding.parts
        self._room = encoding.room

    def addresses(self) -> tuple[int, int]:
        """Of its entry and its program, for `run_part`."""
        return self._compiled.address, self._program

    def open_addresses(self, tensors: Sequence[range]) -> bool:
        """From now on, blank n is where tensor n starts. False if the launch has an address in none of these."""
        for slot in self._addresses:
            address = self._words[slot + 1]
            owner = next((number for number, span in enumerate(tensors) if address in span), None)
            if owner is None:
                return False
            self._words[slot], self._words[slot + 1] = CALL_WORDS + owner, address - tensors[owner].start
        return True

    def __call__(self, blanks: Sequence[int] = ()) -> bool:
        """`blanks` has a word for each of those, in order. False if the kernel declined."""
        start = 0
        if self._room > _OWN_ROOM:
            scratch = memory.scratch(self._parts * (self._room + _GAP))
            start = scratch.data_ptr()
        words = array.array("q", [0, self._parts, self._parts, 0, 0, self._program, 0, start, self._room, *blanks])
        if private.profiling():
            with private.profiler_range(f"torch_backprop::{self.name}"):
                threads.run(self._compiled, words.buffer_info()[0], self._parts)
        else:
            threads.run(self._compiled, words.buffer_info()[0], self._parts)
        if words[_FINISHED] != self._parts:
            raise RuntimeError(f"the kernel {self.name} raised an exception, or ran out of memory")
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
        entry, encoding.words[0], _ = self._compiled[encoding.description]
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

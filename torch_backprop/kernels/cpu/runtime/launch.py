"""Compiling, caching and launching kernels.

A kernel is a serial function `body(part, parts, *arguments)` that does its share of the work. OpenMP's threads take
the shares in their own order, as PyTorch's ops do, so each finds its part of a tensor in its own cache. The result
depends on the number of shares, and never on which thread took which. A body returns True to decline values that it
cannot handle.
"""

import array
import functools
import hashlib
import inspect
import logging
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import event
from numba.extending import intrinsic

from torch_backprop.core import paths, private
from torch_backprop.core.state import state
from torch_backprop.kernels import failures
from torch_backprop.kernels.cpu.runtime import caching, simd, threads
from torch_backprop.kernels.cpu.runtime.encoding import (
    CALL_WORDS,
    DECLINED,
    FINISHED,
    PARTS,
    RANK,
    SCRATCH,
    SCRATCH_BYTES,
    TAKEN,
    TEAM,
    WORD,
    Encoding,
    caller,
    numba_type,
)
from torch_backprop.memory import pool

_OWN_SCRATCH = 2 << 20  # a thread allocates this much scratch itself, and so gets memory that is in its own cache
_GAP = 4096  # between threads' scratch. A line that one prefetches and another writes stalls both.


@functools.cache
def _sources_digest() -> str:
    """Numba's cache watches one file, and kernels inline code from any that uses `simd`."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(b"".join(each for each in sources if b"simd" in each)).hexdigest()


@intrinsic
def _fetch_and_add(typer: Any, words: Any, slot: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.gep(builder.inttoptr(args[0], WORD.as_pointer()), [args[1]])
        return builder.atomic_rmw("add", word, args[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def _read(typer: Any, words: Any, slot: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], WORD.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _ask(typer: Any, function: Any) -> Any:
    """Call a C function of no arguments that returns an int."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.FunctionType(ir.IntType(32), []).as_pointer())
        return builder.sext(builder.call(pointer, []), WORD)

    return types.int64(types.int64), generate


_malloc = types.ExternalFunction("malloc", types.intp(types.intp))
_free = types.ExternalFunction("free", types.void(types.intp))


def _entry(words: int) -> None:
    stop, team = _read(words, PARTS), _ask(_read(words, TEAM)) if _read(words, TEAM) else 0
    part = _ask(_read(words, RANK)) if team else _fetch_and_add(words, TAKEN, 1)
    while part < stop:
        shared, size = _read(words, SCRATCH), _read(words, SCRATCH_BYTES)
        own = _malloc(size + 64) if size and not shared else 0
        if size and not (shared or own):
            return
        scratch = shared + part * (size + _GAP) if shared else (own + 63) & -64
        if CALL_BODY(words, part, scratch):  # type: ignore[name-defined]  # noqa: F821 (bound by `_compile`)
            _fetch_and_add(words, DECLINED, 1)
        _free(own)
        _fetch_and_add(words, FINISHED, 1)
        part = part + team if team else _fetch_and_add(words, TAKEN, 1)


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


def _compile(body: Any, entry: Any, identity: str, description: Any) -> tuple[Any, int, Any]:
    """The function that threads enter, the body's address, and what keeps that alive."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    arguments = (types.int64, types.int64, *numba_type(description))
    key = f"{_sources_digest()} {identity} {arguments} {numba.config.BOUNDSCHECK} {simd.TARGET} {numba.__version__}"
    digest = hashlib.sha256(f"{key} {sys.version}".encode()).hexdigest()[:20]
    with event.install_listener("numba:compile", _Announcer()):
        compiled = caching.compiled(
            simd.renamed(_without_closure(body), digest),
            lambda function, cache: numba.njit(arguments, cache=cache, **simd.OPTIONS)(function),
        )
        result = compiled.overloads[arguments]
        signature = "void(int64)" if entry is _entry else "int64(int64, int64)"
        entry = caching.compiled(
            simd.renamed(entry, digest, {"CALL_BODY": caller(result.signature)}),
            lambda function, cache: numba.cfunc(signature, cache=cache, _nrt=False)(function),
        )
        return entry, result.library.get_pointer_to_function(result.fndesc.llvm_func_name), compiled


class Launch:
    """A kernel with its arguments encoded, apart from the `Buffer`s and `Number`s among them."""

    __slots__ = ("_compiled", "_head", "_parts", "_shared_bytes", "_words", "name")

    def __init__(self, name: str, compiled: Any, encoding: Encoding) -> None:
        self.name, self._compiled = name, compiled
        self._words = array.array("q", encoding.words)
        self._parts, size = encoding.parts, encoding.scratch_bytes
        self._shared_bytes = self._parts * (size + _GAP) if size > _OWN_SCRATCH else 0
        self._head = array.array("q", [0, self._parts, 0, 0, self._words.buffer_info()[0], 0, 0, size, 0, 0])

    def bind_late(self, late_words: dict[int, int]) -> None:
        """From now on, the address at each of these places in the program is the late word with that number."""
        for place, late_word in late_words.items():
            self._words[place], self._words[place + 1] = CALL_WORDS + late_word, 0

    def as_producer(self, late_words: Sequence[int]) -> torch.Tensor:
        """The words of a call, after the address to call. See `pointwise/producers.py`."""
        words = array.array("q", [self._compiled.address, *self._head[1:], *late_words])
        return torch.frombuffer(words, dtype=torch.int64)

    def __call__(self, late_words: Sequence[int] = ()) -> bool:
        """`late_words` has one for each `Buffer` and `Number`, in order. False if the kernel declined."""
        words = self._head[:]
        words.extend(late_words)
        if self._shared_bytes:
            scratch = pool.storage_of(self._shared_bytes, exactly=False)
            words[SCRATCH] = scratch.data_ptr()
        if private.profiling():
            with private.profiler_range(f"torch_backprop::{self.name}"):
                threads.run(self._compiled, words, self._parts)
        else:
            threads.run(self._compiled, words, self._parts)
        if words[FINISHED] != self._parts:
            raise RuntimeError(f"the kernel {self.name} raised an exception, or ran out of memory")
        return not words[DECLINED]


class Kernel:
    """Call it as `kernel(parts, *arguments)`. It compiles once for each combination of types, whatever the shapes.

    A `frugal` one, whose scratch space grows with its tensors, raises `Unsuitable` where that would outgrow them.
    """

    def __init__(
        self, body: Callable[..., Any], name: str = "", identity: str = "", frugal: bool = True, entry: Any = _entry
    ) -> None:
        self.name = name or f"{body.__module__.rpartition('.cpu.')[2]}.{body.__name__.lstrip('_')}"
        self.body, self.frugal, self.entry = body, frugal, entry
        self.identity = f"{body.__module__}.{body.__qualname__} {identity}"
        self._compiled: dict[Any, Any] = {}

    def prepare(self, parts: int, *arguments: Any) -> Launch:
        return self._launch_of(Encoding(parts, arguments))

    def _launch_of(self, encoding: Encoding) -> Launch:
        if encoding.description not in self._compiled:
            try:
                found = _compile(self.body, self.entry, self.identity, encoding.description)
            except Exception as error:
                found = error.with_traceback(None)  # type: ignore[assignment]
            self._compiled.setdefault(encoding.description, found)
        if isinstance(found := self._compiled[encoding.description], Exception):  # trying again would take as long
            raise found.with_traceback(None)
        entry, encoding.words[0], _ = found
        return Launch(self.name, entry, encoding)

    def __call__(self, parts: int, *arguments: Any) -> bool:
        """False if it declined."""
        encoding, tape = Encoding(parts, arguments), state.tape
        if (
            self.frugal
            and encoding.scratch_bytes > _OWN_SCRATCH
            and parts * encoding.scratch_bytes > 1.5 * encoding.tensor_bytes()
        ):
            raise failures.Unsuitable
        accepted = (launch := self._launch_of(encoding))()
        if tape:
            tape.launches.append((launch, encoding.tensors))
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

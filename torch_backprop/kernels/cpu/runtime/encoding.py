"""Passing a kernel its arguments: as 64-bit words, which generated code turns back into arrays, numbers and tuples."""

import itertools
import struct
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.core.layout import extent
from torch_backprop.kernels.cpu.runtime import simd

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
WORD = ir.IntType(64)

# A launch's arguments are encoded once, as its program. Each call hands the threads these words, and after them its
# late words: the addresses and numbers that differ from call to call.
CALL_WORDS = 10
TAKEN, PARTS, FINISHED, DECLINED, PROGRAM, ZERO, SCRATCH, SCRATCH_BYTES, RANK, TEAM = range(CALL_WORDS)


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


def float_word(value: float) -> int:
    return _AS_INTEGER(_AS_BYTES(value))[0]


_AS_BYTES, _AS_INTEGER = struct.Struct("d").pack, struct.Struct("q").unpack


class Encoding:
    """A kernel's arguments as 64-bit words. A tensor arrives in the kernel as a flat array of its memory.

    A number or an address takes two words: which of the call's words it counts from, and how far.
    """

    def __init__(self, parts: int, arguments: tuple[Any, ...]) -> None:
        self.parts, self.words = parts, [0]  # the body's address comes first
        self.tensors: dict[int, Tensor] = {}  # by the places of their words
        self.scratch_bytes = 0  # bytes of scratch for each thread
        self._late_words = itertools.count(CALL_WORDS)
        self.description = self._add(arguments)

    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def _add(self, value: Any) -> Any:
        """Returns a description of the value's type."""
        kind, words = type(value), self.words
        if kind is int or kind is bool or kind is float:
            words += ZERO, float_word(value) if kind is float else value
            return float if kind is float else int
        if kind is Number:
            words += next(self._late_words), 0
            return value.kind
        if kind is Buffer:
            words += next(self._late_words), 0, value.elements, value.per_thread * value.elements * value.dtype.itemsize
        elif kind is Scratch:
            words += SCRATCH, self.scratch_bytes, value.elements, 0
            self.scratch_bytes += -(-value.elements * value.dtype.itemsize // 64) * 64
        elif isinstance(value, Tensor):
            if value.numel():
                self.tensors[len(words)] = value
            words += ZERO, value.data_ptr(), extent(value), 0
        else:
            return (kind, *[self._add(item) for item in value])
        return value.dtype


def numba_type(description: Any) -> Any:
    if isinstance(description, tuple):
        return types.BaseTuple.from_types([numba_type(item) for item in description[1:]], description[0])
    if isinstance(description, torch.dtype):
        return types.Array(_ELEMENTS[description], 1, "C")
    return types.int64 if description is int else types.float32


def caller(body: Any) -> Any:
    """Decodes the arguments, and calls a body of this signature by its address. Linking would compile it again."""

    @intrinsic
    def call(typer: Any, words: Any, part: Any, scratch: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def word(start: Any, slot: Any) -> Any:
                return builder.load(builder.gep(builder.inttoptr(start, WORD.as_pointer()), [slot]))

            program = word(args[0], simd.index(PROGRAM))
            words = (word(program, simd.index(slot)) for slot in itertools.count())
            parts, address = word(args[0], simd.index(PARTS)), next(words)

            def read(kind: Any) -> Any:
                if isinstance(kind, types.BaseTuple):
                    return context.make_tuple(builder, kind, [read(item) for item in kind])
                slot = next(words)
                in_scratch = builder.icmp_signed("==", slot, simd.index(SCRATCH))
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

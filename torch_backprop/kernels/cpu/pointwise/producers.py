"""A producer is a kernel that another calls, by address, for one block of an operand that is nowhere in memory.

Each is compiled apart from its callers, so the two need not be compiled for every pairing.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import WORD
from torch_backprop.kernels.cpu.runtime.simd import Array, inlined

_REQUEST = types.UniTuple(types.int64, 7)


def entry(words: int, request: int) -> int:
    """The body gets the request's address in place of its part. After an exception, Numba returns 0."""
    CALL_BODY(words, request, 0)  # type: ignore[name-defined]  # noqa: F821 (bound when it is compiled)
    return 1


def or_none(producer: Tensor | None) -> Tensor:
    return torch.empty(0, dtype=torch.int64, device="cpu") if producer is None else producer


@intrinsic
def _ask(typer: Any, producer: Any, request: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = context.make_array(producer)(context, builder, args[0]).data
        function = builder.inttoptr(builder.load(words), ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
        pointers = words, cgutils.alloca_once_value(builder, args[1])
        return builder.call(function, [builder.ptrtoint(each, WORD) for each in pointers])

    return types.int64(producer, _REQUEST), generate


@inlined
def produce(producer: Array, start: int, count: int, runs: int, step: int, out: Array, to: int, out_step: int) -> None:
    """Compute `runs` runs of `count` elements, `step` apart from element `start` on, into `out[to:]`."""
    if not _ask(producer, (start, count, runs, step, out_step, simd.address_of(out, to), len(out) - to)):
        raise RuntimeError


@intrinsic
def requested(typer: Any, address: Any, like: Any) -> Any:
    """In the producer: (start, count, runs, step, out_step), and `out[to:]`, which has the type of `like`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        request = builder.load(builder.inttoptr(args[0], context.get_value_type(_REQUEST).as_pointer()))
        *numbers, start, length = cgutils.unpack_tuple(builder, request)
        out, size = context.make_array(like)(context, builder), simd.index(like.dtype.bitwidth // 8)
        data = builder.inttoptr(start, out.data.type)
        context.populate_array(out, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
        kinds = signature.return_type
        return context.make_tuple(builder, kinds, [context.make_tuple(builder, kinds[0], numbers), out._getvalue()])

    return types.Tuple([types.UniTuple(types.int64, 5), like])(types.int64, like), generate

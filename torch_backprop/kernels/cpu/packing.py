"""Packing and unpacking bits, 16 values at a time, as one 128-bit integer."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.core.layout import Layout
from torch_backprop.kernels import implements
from torch_backprop.kernels.cpu.runtime import allocation, simd
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.cpu.runtime.recording import recorded
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array
from torch_backprop.memory import packing as formulas
from torch_backprop.memory.packing import padded_count

_WHOLE = ir.IntType(8 * LANES)


def _mover(bits: int, packing: bool) -> Any:
    @intrinsic
    def move(typer: Any, values: Any, data: Any, at: Any, count: Any) -> Any:
        """Between `count` bytes of `values`, at most 16, and the bits that stand for them in `data`."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            word, place = ir.IntType(bits * LANES), (context, builder, values, args[0], args[2], args[3])
            start = builder.udiv(args[2], simd.index(8 // bits))
            pointer = simd.address(context, builder, data, args[1], start, simd.index(2 * bits))
            pointer, bytes_type = builder.bitcast(pointer, word.as_pointer()), ir.VectorType(ir.IntType(8), LANES)
            steps = [
                (size, _mask(size * bits, size * 8), _mask(2 * size * bits, 2 * size * 8)) for size in (1, 2, 4, 8)
            ]
            if packing:  # neighbours close up in pairs, then in fours, and so on
                whole = builder.bitcast(simd.load_lanes(*place), _WHOLE)
                for size, _, joined in steps:
                    whole = builder.and_(builder.or_(whole, builder.lshr(whole, _WHOLE(size * (8 - bits)))), joined)
                builder.store(builder.trunc(whole, word), pointer, align=1)
            else:
                whole = builder.zext(builder.load(pointer, align=1), _WHOLE)
                for size, apart, _ in reversed(steps):
                    whole = builder.and_(builder.or_(whole, builder.shl(whole, _WHOLE(size * (8 - bits)))), apart)
                simd.store_lanes(*place, builder.bitcast(whole, bytes_type))

        return types.void(values, data, types.intp, types.intp), generate

    return move


def _mask(ones: int, period: int) -> Any:
    return _WHOLE(sum((1 << ones) - 1 << start for start in range(0, 8 * LANES, period)))


def _kernel(bits: int, packing: bool) -> Kernel:
    move = _mover(bits, packing)

    def convert(part: int, parts: int, values: Array, data: Array) -> None:
        for vector in range(*share(ceil_div(len(values), LANES), part, parts)):
            move(values, data, vector * LANES, len(values) - vector * LANES)

    return Kernel(convert, identity=f"{bits} {packing}")


_KERNELS = {(bits, packing): _kernel(bits, packing) for bits in (1, 2, 4) for packing in (False, True)}


@implements(formulas.pack_bits, device="cpu", least=1 << 10)
@recorded
def pack_bits(values: Tensor, bits: int, layout: Layout) -> Tensor:
    data = allocation.dense(padded_count(layout.elements) * bits // 8, dtype=torch.uint8)
    _KERNELS[bits, True](parts_for(data.numel(), data.numel()), allocation.conforming(values, layout), data)
    return data


@implements(formulas.unpack_bits, device="cpu", least=1 << 10)
@recorded
def unpack_bits(data: Tensor, bits: int, layout: Layout, dtype: torch.dtype) -> Tensor:
    values = allocation.empty(layout, dtype)
    _KERNELS[bits, False](parts_for(data.numel(), data.numel()), values, data)
    return values

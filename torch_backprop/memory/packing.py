"""Masks and small integers at one, two or four bits an element. A layer saves and uses them as ordinary tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import formula, paths, private
from torch_backprop.core.layout import Layout, is_dense, layout_like

_WORDS = {1: torch.int64, 2: torch.int32, 4: torch.int16}  # the integer whose bytes pack into one byte


def padded_count(elements: int) -> int:
    return -(-elements // 16) * 16


@formula
def pack_bits(values: Tensor, bits: int, layout: Layout) -> Tensor:
    spread = values.new_zeros(padded_count(values.numel()), dtype=torch.uint8)
    spread.as_strided(*layout).copy_(values)
    # One multiplication lines the bytes of a word up side by side in its top byte.
    top = 8 * (8 // bits - 1)
    multiplier = sum(1 << (top - (8 - bits) * byte) for byte in range(8 // bits))
    return spread.view(_WORDS[bits]).mul_(multiplier).bitwise_right_shift_(top).to(torch.uint8)


@formula
def unpack_bits(data: Tensor, bits: int, layout: Layout, dtype: torch.dtype) -> Tensor:
    words, copies = data.to(_WORDS[bits]), 1
    while copies < 8 // bits:
        words = words | words << copies * (8 - bits)
        copies *= 2
    values = words.view(torch.uint8) & (1 << bits) - 1
    return values.to(dtype).as_strided(*layout)


class Packed:
    """Values in the order of memory, lowest bits first. Kernels read them as they are. Any other use unpacks them."""

    __slots__ = ("bits", "dtype", "order", "packed")

    def __init__(self, packed: Tensor, bits: int, order: Layout, dtype: torch.dtype) -> None:
        self.packed, self.bits, self.order, self.dtype = packed, bits, order, dtype

    def __getattr__(self, name: str) -> Any:
        return getattr(unpack(self), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = private.map_tensors(unpack, (args, kwargs or {}), Packed)
        return function(*args, **kwargs)


for _name in ("and", "or", "xor", "add", "sub", "mul", "truediv", "eq", "ne", "gt", "lt", "invert", "getitem"):
    for _method in filter(functools.partial(hasattr, Tensor), (f"__{_name}__", f"__r{_name}__")):
        setattr(Packed, _method, lambda *args, name=_method: getattr(Tensor, name)(*map(unpack, args)))


def pack(values: Tensor, bits: int = 1) -> Packed:
    layout = layout_like(values)
    return Packed(pack_bits(values, bits, layout), bits, layout, values.dtype)


def unpack(value: Any) -> Any:
    return unpack_bits(value.packed, value.bits, value.order, value.dtype) if type(value) is Packed else value


def _packed_if_small(values: Tensor) -> Tensor | Packed:
    """Bytes under 16, such as the place of a maximum in its window."""
    worthwhile = (
        values.numel() >= (1 if paths.forced() else paths.PACKING_ELEMENTS) and paths.kernel_policy() != "never"
    )
    if (
        not (worthwhile and paths.readable(values) and not paths.accelerated(values) and is_dense(values))
        or (most := int(values.amax())) >= 16
    ):
        return values
    return pack(values, 1 if most < 2 else 2 if most < 4 else 4)


def pack_saved(ctx: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The tensors that autograd should hold for these values. The context notes how to read them."""
    ctx.packings = None
    for slot, value in enumerate(values):
        if type(value) is Tensor and value.dtype is torch.uint8:
            value = _packed_if_small(value)
        if type(value) is Packed:
            ctx.packings = {**(ctx.packings or {}), slot: (value.bits, value.order, value.dtype)}
            values = (*values[:slot], value.packed, *values[slot + 1 :])
    return values


def unpack_saved(ctx: Any, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    values = list(tensors)
    for slot, packing in ctx.packings.items():
        packed = Packed(values[slot].contiguous(), *packing)
        values[slot] = packed if packed.dtype is torch.bool else unpack(packed)
    return tuple(values)

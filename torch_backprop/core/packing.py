"""Masks and small integers, saved at one, two or four bits an element."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.function import Context
from torch_backprop.core.layout import Layout, layout_like

_WORDS = {1: torch.int64, 2: torch.int32, 4: torch.int16}  # the integer whose bytes pack into one byte


class Packed(NamedTuple):
    """Values in the order of memory, lowest bits first, padded to a multiple of 16 values."""

    data: Tensor
    bits: int
    layout: Layout
    dtype: torch.dtype


def padded_count(elements: int) -> int:
    return -(-elements // 16) * 16


def pack(values: Tensor, limit: int = 2) -> Tensor | Packed:
    """Pack a mask, or bytes below `limit`. Values that are few, wide or being traced come back as they are."""
    if limit > 16 or not (paths.eager() and paths.worth_packing(values)):
        return values
    bits = 1 if limit <= 2 else 2 if limit <= 4 else 4
    layout = layout_like(values)
    spread = values.new_zeros(padded_count(layout.elements), dtype=torch.uint8)
    spread.as_strided(*layout).copy_(values)
    # One multiplication lines the bytes of a word up side by side in its top byte.
    top = 8 * (8 // bits - 1)
    multiplier = sum(1 << (top - (8 - bits) * byte) for byte in range(8 // bits))
    data = spread.view(_WORDS[bits]).mul_(multiplier).bitwise_right_shift_(top).to(torch.uint8)
    return Packed(data, bits, layout, values.dtype)


def unpack(packed: Tensor | Packed) -> Tensor:
    if not isinstance(packed, Packed):
        return packed
    words, copies = packed.data.to(_WORDS[packed.bits]), 1
    while copies < 8 // packed.bits:
        words = words | words << copies * (8 - packed.bits)
        copies *= 2
    values = words.view(torch.uint8) & (1 << packed.bits) - 1
    return values.to(packed.dtype).as_strided(*packed.layout)


def save_packed(ctx: Context, values: Tensor | Packed, *others: Tensor) -> None:
    """`ctx.save_for_backward`, where the first argument may be packed."""
    ctx.save_for_backward(values.data if isinstance(values, Packed) else values, *others)
    ctx.packing = values[1:] if isinstance(values, Packed) else None


def saved_packed(ctx: Context) -> Any:
    """What `save_packed` saved: the one value, or a tuple of them all."""
    data, *others = ctx.saved_tensors
    values = data if ctx.packing is None else Packed(data.contiguous(), *ctx.packing)
    return (values, *others) if others else values

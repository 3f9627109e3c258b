"""Masks and small integers, saved at one, two or four bits an element."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.function import Context
from torch_backprop.core.layout import Layout


class Packed(NamedTuple):
    """Values in the order of memory, lowest bits first, padded to a multiple of 16 values."""

    data: Tensor
    bits: int
    layout: Layout
    dtype: torch.dtype


def padded_count(elements: int) -> int:
    return -(-elements // 16) * 16


def save_packed(ctx: Context, values: Tensor | Packed, *others: Tensor) -> None:
    """`ctx.save_for_backward`, where the first argument may be packed."""
    data, ctx.packing = (values.data, values[1:]) if isinstance(values, Packed) else (values, None)
    ctx.save_for_backward(data, *others)


def saved_packed(ctx: Context) -> Any:
    """What `save_packed` saved: the one value, or a tuple of them all."""
    data, *others = ctx.saved_tensors
    values = data if ctx.packing is None else Packed(data.contiguous(), *ctx.packing)
    return (values, *others) if others else values

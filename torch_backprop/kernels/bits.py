"""Packing masks and small integers into one, two or four bits an element, and unpacking them."""

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import Layout, layout_like
from torch_backprop.core.packing import Packed, padded_count
from torch_backprop.kernels.registry import accelerated

_WORDS = {1: torch.int64, 2: torch.int32, 4: torch.int16}  # the integer whose bytes pack into one byte


@accelerated
def squeezed(values: Tensor, bits: int, layout: Layout) -> Tensor:
    spread = values.new_zeros(padded_count(values.numel()), dtype=torch.uint8)
    spread.as_strided(*layout).copy_(values)
    # One multiplication lines the bytes of a word up side by side in its top byte.
    top = 8 * (8 // bits - 1)
    multiplier = sum(1 << (top - (8 - bits) * byte) for byte in range(8 // bits))
    return spread.view(_WORDS[bits]).mul_(multiplier).bitwise_right_shift_(top).to(torch.uint8)


@accelerated
def stretched(data: Tensor, bits: int, layout: Layout, dtype: torch.dtype) -> Tensor:
    words, copies = data.to(_WORDS[bits]), 1
    while copies < 8 // bits:
        words = words | words << copies * (8 - bits)
        copies *= 2
    values = words.view(torch.uint8) & (1 << bits) - 1
    return values.to(dtype).as_strided(*layout)


def pack(values: Tensor, limit: int = 2) -> Tensor | Packed:
    """Pack a mask, or bytes below `limit`. Values that are few, wide or being traced come back as they are."""
    if limit > 16 or not (paths.eager() and paths.worth_packing(values)):
        return values
    bits, layout = 1 if limit <= 2 else 2 if limit <= 4 else 4, layout_like(values)
    return Packed(squeezed(values, bits, layout), bits, layout, values.dtype)


def unpack(packed: Tensor | Packed) -> Tensor:
    return stretched(*packed) if isinstance(packed, Packed) else packed

"""Dropout, of single elements or of whole channels.

An element is kept if a hash of its position and a random key, which `noise.py` describes, is above a threshold.
"""

from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, Positions, pointwise
from torch_backprop.layers.noise import LOW_32_BITS, random_bits


@pointwise
def is_kept(position: Tensor, key1: Tensor, key2: Tensor, threshold: int) -> Tensor:
    return random_bits(position, key1, key2) >= threshold


def drop_threshold(p: float) -> int:
    return min(round(p * (1 << 32)), LOW_32_BITS)


def keep_mask(x: Tensor, key1: Tensor, key2: Tensor, p: float) -> Any:
    return is_kept(Positions(x), key1, key2, drop_threshold(p))


def survivor_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@pointwise
def apply_mask(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    return x * kept * scale


def dropped(x: Tensor, key1: Any, key2: Any, p: float) -> Tensor:
    """Dropout inside another op. The same keys draw the same mask, so that op need not save it."""
    if not p:
        return x
    x = x.contiguous()
    return apply_mask(x, keep_mask(x, key1, key2, p), survivor_scale(p))


class DropoutFunction(Function):
    """y = x / (1 - p) with probability 1 - p, and 0 otherwise, so that y is x on average.

    Given the mask this is linear and diagonal, so dy goes through the same mask. Saves one bit an element.
    """

    family = "dropout"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, key1: Tensor, key2: Tensor, p: float) -> Tensor:
        kept = keep_mask(x, key1, key2, p)
        ctx.save_for_backward(kept)
        ctx.scale = survivor_scale(p)
        return apply_mask(x, kept, ctx.scale)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        return apply_mask(dy, mask, ctx.scale), None, None, None


@pointwise
def kept_as_number(position: Tensor, key1: Tensor, key2: Tensor, threshold: int) -> Tensor:
    return torch.where(random_bits(position, key1, key2) >= threshold, 1.0, 0.0)


class ChannelDropoutFunction(Function):
    """Dropout with one draw for each channel, which the last `pixel_dims` dimensions share. Saves that small mask."""

    family = "dropout"
    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, key1: Tensor, key2: Tensor, p: float, pixel_dims: int) -> Tensor:
        channels = x.new_empty((*x.shape[: x.dim() - pixel_dims], *[1] * pixel_dims))
        kept = kept_as_number(Positions(channels), key1, key2, drop_threshold(p))
        ctx.save_for_backward(kept)
        ctx.scale = survivor_scale(p)
        return apply_mask(x, kept, ctx.scale)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (kept,) = ctx.saved_tensors
        return apply_mask(dy, kept, ctx.scale), None, None, None, None

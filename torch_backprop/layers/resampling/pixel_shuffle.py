"""Trading channels for pixels. x is (*batch, C, height, width)."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula
from torch_backprop.core.layout import in_order, memory_format, reshaped


class PixelShuffleFunction(Function):
    """Spreads each factor^2 channels over a square of pixels, or gathers them back. Each undoes the other, and so is
    the other's backward. Saves nothing.
    """

    family = "pixelshuffle"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, factor: int, spread: bool) -> Tensor:
        ctx.factor, ctx.spread = factor, spread
        return channels_to_pixels(x, factor) if spread else pixels_to_channels(x, factor)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return pixels_to_channels(dy, ctx.factor) if ctx.spread else channels_to_pixels(dy, ctx.factor), None, None


def channels_to_pixels(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels // factor**2, factor, factor, height, width).permute(0, 1, 4, 2, 5, 3)
    return _moved(blocks, (*batch, channels // factor**2, height * factor, width * factor), x, (0, 2, 3, 4, 5, 1))


def pixels_to_channels(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels, height // factor, factor, width // factor, factor).permute(0, 1, 3, 5, 2, 4)
    return _moved(blocks, (*batch, channels * factor**2, height // factor, width // factor), x, (0, 4, 5, 1, 2, 3))


@formula
def permuted_copy(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return in_order(x, order)


def _moved(blocks: Tensor, shape: tuple[int, ...], x: Tensor, channels_last: tuple[int, ...]) -> Tensor:
    """One copy of `blocks`, in the layout of `x`. `channels_last` is their order in memory if that is its layout."""
    order = channels_last if memory_format(x) == torch.channels_last else tuple(range(6))
    return reshaped(permuted_copy(blocks, order), shape)

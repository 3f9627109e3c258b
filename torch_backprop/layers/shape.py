"""Layers that move values without changing them. Backward moves the gradients back."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, in_order, is_viewable, memory_format, reshaped, twin
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import is_dim, is_integer


class FlattenFunction(Function):
    """y holds the values of x in a new shape, so dx is dy in the old one. Saves only that shape."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.shape = x.shape
        return reshaped(x.clone(memory_format=torch.contiguous_format), shape)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        return dy.reshape(ctx.shape), None


@twin(torch.flatten)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Where the strides allow a view it stays PyTorch's, because a Function cannot alias its input as a view does."""
    if input.is_contiguous() or not (is_dim(start_dim, input) and is_dim(end_dim, input)):
        return NotImplemented
    start, end = start_dim % input.dim(), end_dim % input.dim()
    if is_viewable(input, start, end + 1):
        return NotImplemented
    return apply(FlattenFunction, input, (*input.shape[:start], -1, *input.shape[end + 1 :]))


def in_rows(x: Tensor) -> Tensor:
    """`x`, or a copy whose rows are evenly spaced. A linear layer needs one, and like PyTorch's it saves that one."""
    return x if x.is_contiguous() or is_viewable(x, 0, x.dim() - 1) else apply(FlattenFunction, x, tuple(x.shape))


class Flatten(nn.Flatten):
    def forward(self, input: Tensor) -> Tensor:
        return flatten(input, self.start_dim, self.end_dim)


class ConcatenateFunction(Function):
    """y is the inputs side by side, so each one's gradient is its own slice of dy. Saves only their sizes."""

    replayable = joins_inputs = True

    @staticmethod
    def forward(ctx: Context, dim: int, *pieces: Tensor) -> Tensor:
        ctx.dim, ctx.sizes = dim, [piece.shape[dim] for piece in pieces]
        return torch.cat(pieces, dim)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *dy.split(ctx.sizes, ctx.dim)


@twin(torch.cat, autocast=None)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not (isinstance(tensors, (tuple, list)) and tensors[0].dim() and is_dim(dim, tensors[0])):
        return NotImplemented
    if not all(isinstance(piece, Tensor) and piece.dim() == tensors[0].dim() for piece in tensors):
        return NotImplemented
    return apply(ConcatenateFunction, dim, *tensors)


@accelerated
def rearranged(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return in_order(x, order)


def _moved(blocks: Tensor, shape: tuple[int, ...], x: Tensor, channels_last: tuple[int, ...]) -> Tensor:
    """One copy of `blocks`, in the layout of `x`. `channels_last` is their order in memory if that is its layout."""
    order = channels_last if memory_format(x) == torch.channels_last else tuple(range(6))
    return reshaped(rearranged(blocks, order), shape)


def channels_to_pixels(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels // factor**2, factor, factor, height, width).permute(0, 1, 4, 2, 5, 3)
    return _moved(blocks, (*batch, channels // factor**2, height * factor, width * factor), x, (0, 2, 3, 4, 5, 1))


def pixels_to_channels(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels, height // factor, factor, width // factor, factor).permute(0, 1, 3, 5, 2, 4)
    return _moved(blocks, (*batch, channels * factor**2, height // factor, width // factor), x, (0, 4, 5, 1, 2, 3))


class PixelShuffleFunction(Function):
    """Spreads each factor^2 channels over a square of pixels, or gathers them back. Each undoes the other, and so is
    the other's backward. Saves nothing.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, factor: int, spread: bool) -> Tensor:
        ctx.factor, ctx.spread = factor, spread
        return channels_to_pixels(x, factor) if spread else pixels_to_channels(x, factor)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return pixels_to_channels(dy, ctx.factor) if ctx.spread else channels_to_pixels(dy, ctx.factor), None, None


@twin(F.pixel_shuffle)
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    if input.dim() < 3 or not is_integer(upscale_factor) or upscale_factor < 1 or input.shape[-3] % upscale_factor**2:
        return NotImplemented
    return apply(PixelShuffleFunction, input, upscale_factor, True)


class PixelShuffle(nn.PixelShuffle):
    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)


@twin(F.pixel_unshuffle)
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    factor = downscale_factor
    if input.dim() < 3 or not is_integer(factor) or factor < 1 or input.shape[-2] % factor or input.shape[-1] % factor:
        return NotImplemented
    return apply(PixelShuffleFunction, input, factor, False)


class PixelUnshuffle(nn.PixelUnshuffle):
    def forward(self, input: Tensor) -> Tensor:
        return pixel_unshuffle(input, self.downscale_factor)

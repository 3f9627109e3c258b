"""Max pooling in one, two or three dimensions. x is (N, C, *space)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula
from torch_backprop.core.layout import in_format, memory_format, reshaped, zeros_for
from torch_backprop.layers.pooling.windows import Windows


class MaxPoolFunction(Function):
    """y is the largest x in each window.

    A small change to any other cell changes nothing, so each dy goes to its window's winner, and adds up where one cell
    wins several windows. Saves the winner's offset in its window: two bits for a 2x2 window.
    """

    family = "maxpool"

    @staticmethod
    def forward(ctx: Context, x: Tensor, windows: Windows) -> Tensor:
        y, offsets = max_pool(x, windows)
        ctx.save_for_backward(offsets)
        ctx.windows, ctx.form = windows, memory_format(x)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        (offsets,) = ctx.saved_tensors
        return max_pool_backward(dy, offsets, ctx.windows, ctx.form), None


def window_maxima(pixels: Tensor, numbers: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """The maxima of the windows with these numbers, and their offsets. The first tie wins, and the last NaN."""
    taps = torch.arange(windows.taps, device=pixels.device)
    cells, real = windows.cells(numbers[:, None], taps)
    candidates = pixels[:, :, cells]
    y, first = candidates.max(-1)
    last_nan = ((candidates.isnan() & real) * taps.to(windows.offset_dtype)).amax(-1)
    return y, torch.where(y.isnan(), last_nan, first).to(windows.offset_dtype)


@formula
def max_pool(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    y, offsets = window_maxima(x.flatten(2), torch.arange(math.prod(windows.counts), device=x.device), windows)
    return as_images(y, windows.counts, memory_format(x)), as_images(offsets, windows.counts, memory_format(x))


@formula
def max_pool_backward(dy: Tensor, offsets: Tensor, windows: Windows, form: torch.memory_format) -> Tensor:
    numbers = torch.arange(math.prod(windows.counts), device=dy.device)
    winners, _ = windows.cells(numbers, offsets.flatten(2).long())
    dx = zeros_for((*dy.shape[:2], math.prod(windows.sizes)), dy, offsets)
    return as_images(dx.scatter_add_(2, winners, dy.reshape(winners.shape)), windows.sizes, form)


def as_images(flat: Tensor, space: Sequence[int], form: torch.memory_format) -> Tensor:
    return in_format(reshaped(flat.contiguous(), (*flat.shape[:2], *space)), form)

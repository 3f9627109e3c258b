"""Max pooling in one, two or three dimensions. x is (N, C, *space)."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import (
    Autocast,
    Context,
    Function,
    apply,
    in_blocks,
    in_format,
    memory_format,
    reshaped,
    save_packed,
    saved_packed,
    twin,
    with_autocast,
    zeros_for,
)
from torch_backprop.kernels import accelerated, pack, unpack
from torch_backprop.layers.windows import Size, Windows, adaptive_windows, on_batch, sliding_windows


def as_images(blocks: list[Tensor], space: Sequence[int], form: torch.memory_format) -> Tensor:
    flat = blocks[0] if len(blocks) == 1 else torch.cat(blocks, 2)
    return in_format(reshaped(flat.contiguous(), (*flat.shape[:2], *space)), form)


@accelerated
def window_maxima(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its offset in the window. As in PyTorch, the first tie wins, and the last NaN."""
    pixels, tap = x.flatten(2), torch.arange(windows.taps, device=x.device)
    maxima, offsets = [], []
    for window in in_blocks(math.prod(windows.counts), len(x) * x.shape[1] * windows.taps, x):
        cells, real = windows.cells(window[:, None], tap)
        candidates = pixels[:, :, cells]
        y, first = candidates.max(-1)
        last_nan = ((candidates.isnan() & real) * tap.to(windows.offset_dtype)).amax(-1)
        maxima.append(y)
        offsets.append(torch.where(y.isnan(), last_nan, first).to(windows.offset_dtype))
    return as_images(maxima, windows.counts, memory_format(x)), as_images(offsets, windows.counts, memory_format(x))


def winners(offsets: Tensor, windows: Windows) -> Iterator[tuple[Tensor, Tensor]]:
    """For a block of windows at a time: their numbers, and (N, C, windows), where in the input each maximum lies."""
    flat = offsets.flatten(2)
    for window in in_blocks(flat.shape[2], 4 * len(flat) * flat.shape[1], flat):
        yield window, windows.cells(window, flat[:, :, window].long())[0]


@accelerated
def route_to_maxima(dy: Tensor, offsets: Tensor, windows: Windows, form: torch.memory_format) -> Tensor:
    dx, dy = zeros_for((*dy.shape[:2], math.prod(windows.sizes)), dy, offsets), dy.reshape(*dy.shape[:2], -1)
    for window, cells in winners(offsets, windows):
        dx.scatter_add_(2, cells, dy[:, :, window])
    return as_images([dx], windows.sizes, form)


class MaxPoolFunction(Function):
    """y is the largest x in each window.

    A small change to any other cell changes nothing, so each dy goes to its window's winner, and adds up where one cell
    wins several windows. Saves the winner's offset in its window: two bits for a 2x2 window.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, windows: Windows) -> Tensor:
        y, offsets = window_maxima(x, windows)
        if ctx.needs_input_grad[0]:
            save_packed(ctx, pack(offsets, windows.taps))
        ctx.windows, ctx.form = windows, memory_format(x)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        return route_to_maxima(dy, unpack(saved_packed(ctx)), ctx.windows, ctx.form), None


def _pooled(x: Tensor, windows: Windows) -> Tensor:
    return apply(MaxPoolFunction, x, windows)


def _max_indices(x: Tensor, windows: Windows) -> Tensor:
    blocks = [cells for _, cells in winners(window_maxima(x.detach(), windows)[1], windows)]
    return as_images(blocks, windows.counts, memory_format(x))


def _max_pool(dims: int, stock: Callable[..., Any], autocast: Autocast = Autocast.KEEP) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        windows = sliding_windows(input.shape, dims, kernel_size, stride, padding, dilation, ceil_mode)
        if windows is None:
            return NotImplemented
        if return_indices:  # autocast leaves this form alone
            return on_batch(_pooled, input, windows), on_batch(_max_indices, input, windows)
        y = with_autocast(autocast, lambda x: on_batch(_pooled, x, windows), input, input)
        return y.contiguous() if dims == 1 and y.is_cpu and not y.requires_grad else y  # PyTorch's strides here

    return twin(stock, autocast=None)(max_pool)


max_pool1d, max_pool2d = _max_pool(1, F.max_pool1d), _max_pool(2, F.max_pool2d)
max_pool3d = _max_pool(3, F.max_pool3d, Autocast.FLOAT32_ON_CPU)


def _max_options(pool: Any) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices


class MaxPool1d(nn.MaxPool1d):
    def forward(self, input: Tensor) -> Any:
        return max_pool1d(input, *_max_options(self))


class MaxPool2d(nn.MaxPool2d):
    def forward(self, input: Tensor) -> Any:
        return max_pool2d(input, *_max_options(self))


class MaxPool3d(nn.MaxPool3d):
    def forward(self, input: Tensor) -> Any:
        return max_pool3d(input, *_max_options(self))


def _adaptive_max_pool(dims: int, stock: Callable[..., Any], autocast: Autocast = Autocast.KEEP) -> Callable[..., Any]:
    def adaptive_max_pool(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        windows = adaptive_windows(input.shape, dims, output_size)
        if windows is None:
            return NotImplemented
        x = input.contiguous() if dims == 3 else input  # PyTorch gives no other layout for these
        y = on_batch(_pooled, x, windows)
        return (y, on_batch(_max_indices, x, windows)) if return_indices else y

    return twin(stock, autocast)(adaptive_max_pool)


adaptive_max_pool1d = _adaptive_max_pool(1, F.adaptive_max_pool1d)
adaptive_max_pool2d = _adaptive_max_pool(2, F.adaptive_max_pool2d)
adaptive_max_pool3d = _adaptive_max_pool(3, F.adaptive_max_pool3d, Autocast.FLOAT32_ON_CPU)


class AdaptiveMaxPool1d(nn.AdaptiveMaxPool1d):
    def forward(self, input: Tensor) -> Any:
        return adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool2d(nn.AdaptiveMaxPool2d):
    def forward(self, input: Tensor) -> Any:
        return adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool3d(nn.AdaptiveMaxPool3d):
    def forward(self, input: Tensor) -> Any:
        return adaptive_max_pool3d(input, self.output_size, self.return_indices)

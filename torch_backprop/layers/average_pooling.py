"""Average pooling in one, two or three dimensions. x is (N, C, *space)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import (
    Autocast,
    Context,
    Function,
    apply,
    arranged,
    memory_format,
    twin,
)
from torch_backprop.layers.arguments import is_integer
from torch_backprop.layers.resampling import ResampleFunction
from torch_backprop.layers.windows import Axis, Size, Windows, adaptive_windows, on_batch, sliding_windows


class Averaging(NamedTuple):
    """The weights of a window's cells along one dimension: 1 / its length, or 1 / `divisor`."""

    axis: Axis
    count_padding: bool
    divisor: int | None

    @property
    def size(self) -> int:
        return self.axis.size

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.axis.count

    @property
    def taps(self) -> int:
        return self.axis.reach

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        axis, (first, last) = self.axis, self.axis.ends(outputs[:, None])
        cells = first + torch.arange(self.taps, device=outputs.device)
        padded = (axis.size + 2 * axis.padding - outputs[:, None] * axis.stride).clamp(max=axis.taps)
        length = padded if self.count_padding else last - first + 1
        return torch.where(cells <= last, cells, self.size), torch.ones_like(cells, dtype=dtype) / (
            self.divisor or length
        )


class AvgPoolFunction(ResampleFunction):
    """y is the mean of each window, so each cell of a window gets an equal share of its dy. Saves only shapes."""


class GlobalAvgPoolFunction(Function):
    """y is the mean of each channel's n pixels, so every pixel gets dy / n. Saves only the shape."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return arranged(x.mean(tuple(range(2, x.dim())), keepdim=True), memory_format(x))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return (dy / math.prod(ctx.shape[2:])).expand(ctx.shape)


def _average(x: Tensor, windows: Windows, count_padding: bool, divisor: int | None) -> Tensor:
    def pool(x: Tensor, windows: Windows) -> Tensor:
        divisors = [divisor, *[divisor and 1] * (len(windows.axes) - 1)]  # it applies once, not once a dimension
        axes = tuple([Averaging(axis, count_padding, each) for axis, each in zip(windows.axes, divisors, strict=True)])
        return apply(AvgPoolFunction, x, axes, memory_format(x) if len(axes) == 2 else torch.contiguous_format)

    return on_batch(pool, x, windows)


def _avg_pool(dims: int, stock: Callable[..., Tensor], autocast: Autocast = Autocast.KEEP) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        windows = sliding_windows(input.shape, dims, kernel_size, stride, padding, 1, ceil_mode)
        if windows is None or (dims == 3 and any(axis.size < axis.taps for axis in windows.axes)):
            return NotImplemented
        if divisor_override is not None and not (dims > 1 and is_integer(divisor_override) and divisor_override):
            return NotImplemented
        return _average(input, windows, count_include_pad, divisor_override)

    return twin(stock, autocast)(avg_pool)


avg_pool1d, avg_pool2d = _avg_pool(1, F.avg_pool1d), _avg_pool(2, F.avg_pool2d)
avg_pool3d = _avg_pool(3, F.avg_pool3d, Autocast.FLOAT32_ON_CPU)


def _adaptive_avg_pool(
    dims: int, stock: Callable[..., Tensor], autocast: Autocast = Autocast.KEEP
) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        windows = adaptive_windows(input.shape, dims, output_size)
        if windows is None:
            return NotImplemented
        if max(windows.counts) == 1:
            return on_batch(lambda x, _: apply(GlobalAvgPoolFunction, x), input, windows)
        return _average(input, windows, False, None)

    return twin(stock, autocast)(adaptive_avg_pool)


adaptive_avg_pool1d = _adaptive_avg_pool(1, F.adaptive_avg_pool1d)
adaptive_avg_pool2d = _adaptive_avg_pool(2, F.adaptive_avg_pool2d)
adaptive_avg_pool3d = _adaptive_avg_pool(3, F.adaptive_avg_pool3d, Autocast.FLOAT32_ON_CPU)


def _avg_options(pool: Any) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode, pool.count_include_pad


class AvgPool1d(nn.AvgPool1d):
    def forward(self, input: Tensor) -> Tensor:
        return avg_pool1d(input, *_avg_options(self))


class AvgPool2d(nn.AvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        return avg_pool2d(input, *_avg_options(self), self.divisor_override)


class AvgPool3d(nn.AvgPool3d):
    def forward(self, input: Tensor) -> Tensor:
        return avg_pool3d(input, *_avg_options(self), self.divisor_override)


class AdaptiveAvgPool1d(nn.AdaptiveAvgPool1d):
    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(nn.AdaptiveAvgPool3d):
    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool3d(input, self.output_size)

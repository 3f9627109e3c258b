"""Max and average pooling in one, two or three dimensions. x is (N, C, *space)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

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
    pack,
    save_packed,
    saved_packed,
    twin,
    unpack,
)
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import is_integer, per_dimension
from torch_backprop.layers.windows import Windows, adaptive, sliding

Size = int | Sequence[int]


def as_images(flat: Tensor, space: Sequence[int], form: torch.memory_format) -> Tensor:
    return arranged(flat.reshape(*flat.shape[:2], *space), form)


@accelerated
def window_maxima(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its offset in the window. As in PyTorch, the first tie wins, and the last NaN."""
    candidates = x.flatten(2)[:, :, windows.nearest_cells(x.device)]
    y, first = candidates.max(-1)
    last_nan = (candidates.isnan() * torch.arange(windows.taps, dtype=windows.offset_dtype, device=x.device)).amax(-1)
    offsets = torch.where(y.isnan(), last_nan, first).to(windows.offset_dtype)
    return as_images(y, windows.counts, memory_format(x)), as_images(offsets, windows.counts, memory_format(x))


def winners(offsets: Tensor, windows: Windows) -> Tensor:
    """(N, C, windows): where each maximum lies in the flattened input."""
    cells = windows.nearest_cells(offsets.device)
    return cells[torch.arange(len(cells), device=cells.device), offsets.flatten(2).long()]


@accelerated
def route_to_maxima(dy: Tensor, offsets: Tensor, windows: Windows, form: torch.memory_format) -> Tensor:
    dx = dy.new_zeros(*dy.shape[:2], math.prod(windows.sizes))
    return as_images(dx.scatter_add(2, winners(offsets, windows), dy.reshape(*dy.shape[:2], -1)), windows.sizes, form)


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


@accelerated
def window_means(x: Tensor, windows: Windows, divisors: Tensor) -> Tensor:
    with_padding = torch.constant_pad_nd(x.flatten(2), (0, 1))
    return as_images(with_padding[:, :, windows.cells(x.device)].sum(-1) / divisors, windows.counts, memory_format(x))


@accelerated
def spread_over_windows(dy: Tensor, windows: Windows, divisors: Tensor, form: torch.memory_format) -> Tensor:
    shares = (dy.reshape(*dy.shape[:2], -1) / divisors).repeat_interleave(windows.taps, 2)
    with_padding = dy.new_zeros(*dy.shape[:2], math.prod(windows.sizes) + 1)
    return as_images(
        with_padding.index_add(2, windows.cells(dy.device).flatten(), shares)[:, :, :-1], windows.sizes, form
    )


def divisors(windows: Windows, count_padding: bool, divisor: int | None, like: Tensor) -> Tensor:
    if divisor is None:
        return windows.areas(count_padding, like.device).to(like.dtype)
    return torch.full((math.prod(windows.counts),), divisor, dtype=like.dtype, device=like.device)


class AvgPoolFunction(Function):
    """y is the mean of each window, so each cell of a window gets an equal share of its dy. Saves only shapes."""

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, windows: Windows, count_padding: bool, divisor: int | None) -> Tensor:
        ctx.windows, ctx.count_padding, ctx.divisor, ctx.form = windows, count_padding, divisor, memory_format(x)
        return window_means(x, windows, divisors(windows, count_padding, divisor, x))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = spread_over_windows(dy, ctx.windows, divisors(ctx.windows, ctx.count_padding, ctx.divisor, dy), ctx.form)
        return dx, None, None, None


class GlobalAvgPoolFunction(Function):
    """y is the mean of each channel's n pixels, so every pixel gets dy / n. Saves only the shape."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return arranged(x.mean(tuple(range(2, x.dim())), keepdim=True), memory_format(x))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return (dy / math.prod(ctx.shape[2:])).expand(ctx.shape)


def _sliding_windows(x: Tensor, dims: int, taps: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    taps = per_dimension(taps, dims, 1)
    stride = taps if stride is None or stride == () or stride == [] else per_dimension(stride, dims, 1)
    padding, dilation = per_dimension(padding, dims, 0), per_dimension(dilation, dims, 1)
    if not (taps and stride and padding and dilation and x.dim() - dims in (1, 2)):
        return None
    axes = [
        sliding(*options, ceil_mode) for options in zip(x.shape[-dims:], taps, stride, padding, dilation, strict=True)
    ]
    # A window whose taps are further apart than the input is long may step right over it.
    valid = all(axis.count > 0 and 2 * axis.padding <= axis.taps and axis.dilation <= axis.size for axis in axes)
    return Windows(tuple(axes)) if valid else None


def _on_batch(pool: Callable[[Tensor, Windows], Tensor], x: Tensor, windows: Windows) -> Tensor:
    """Add a batch dimension if there is none. PyTorch pools a line as a row of an image, which decides the strides."""
    dims = len(windows.axes)
    if x.dim() == dims + 1:
        return _on_batch(pool, x.contiguous().unsqueeze(0), windows).squeeze(0)
    if dims == 1:
        return pool(x.unsqueeze(2), Windows((sliding(1, 1, 1, 0, 1, False), *windows.axes))).squeeze(2)
    return pool(x, windows)


def _max_indices(x: Tensor, windows: Windows) -> Tensor:
    return as_images(winners(window_maxima(x.detach(), windows)[1], windows), windows.counts, memory_format(x))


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
        windows = _sliding_windows(input, dims, kernel_size, stride, padding, dilation, ceil_mode)
        if windows is None:
            return NotImplemented
        y = _on_batch(lambda x, windows: apply(MaxPoolFunction, x, windows), input, windows)
        if return_indices:
            return y, _on_batch(_max_indices, input, windows)
        return y.contiguous() if dims == 1 and y.is_cpu and not y.requires_grad else y  # PyTorch's strides here

    return twin(stock, autocast)(max_pool)


max_pool1d, max_pool2d = _max_pool(1, F.max_pool1d), _max_pool(2, F.max_pool2d)
max_pool3d = _max_pool(3, F.max_pool3d, Autocast.FLOAT32_ON_CPU)


def _average(x: Tensor, windows: Windows, count_padding: bool, divisor: int | None) -> Tensor:
    x = x.contiguous() if len(windows.axes) == 3 else x  # PyTorch gives no other layout for these
    return _on_batch(lambda x, windows: apply(AvgPoolFunction, x, windows, count_padding, divisor), x, windows)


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
        windows = _sliding_windows(input, dims, kernel_size, stride, padding, 1, ceil_mode)
        if windows is None or (dims == 3 and any(axis.size < axis.taps for axis in windows.axes)):
            return NotImplemented
        if divisor_override is not None and not (dims > 1 and is_integer(divisor_override) and divisor_override):
            return NotImplemented
        return _average(input, windows, count_include_pad, divisor_override)

    return twin(stock, autocast)(avg_pool)


avg_pool1d, avg_pool2d = _avg_pool(1, F.avg_pool1d), _avg_pool(2, F.avg_pool2d)
avg_pool3d = _avg_pool(3, F.avg_pool3d, Autocast.FLOAT32_ON_CPU)


def _adaptive_windows(x: Tensor, dims: int, counts: Any) -> Windows | None:
    if x.dim() - dims not in (1, 2) or (isinstance(counts, (tuple, list)) and len(counts) != dims):
        return None
    sizes = x.shape[-dims:]
    if isinstance(counts, (tuple, list)) and dims > 1:
        counts = [size if count is None else count for size, count in zip(sizes, counts, strict=True)]
    counts = per_dimension(counts, dims, 1)
    return Windows(tuple([adaptive(*axis) for axis in zip(sizes, counts, strict=True)])) if counts else None


def _adaptive_avg_pool(
    dims: int, stock: Callable[..., Tensor], autocast: Autocast = Autocast.KEEP
) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        windows = _adaptive_windows(input, dims, output_size)
        if windows is None:
            return NotImplemented
        if max(windows.counts) == 1:
            return _on_batch(lambda x, _: apply(GlobalAvgPoolFunction, x), input, windows)
        return _average(input, windows, False, None)

    return twin(stock, autocast)(adaptive_avg_pool)


adaptive_avg_pool1d = _adaptive_avg_pool(1, F.adaptive_avg_pool1d)
adaptive_avg_pool2d = _adaptive_avg_pool(2, F.adaptive_avg_pool2d)
adaptive_avg_pool3d = _adaptive_avg_pool(3, F.adaptive_avg_pool3d, Autocast.FLOAT32_ON_CPU)


def _max_options(pool: Any) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices


def _avg_options(pool: Any) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode, pool.count_include_pad


class MaxPool1d(nn.MaxPool1d):
    def forward(self, input: Tensor) -> Any:
        return max_pool1d(input, *_max_options(self))


class MaxPool2d(nn.MaxPool2d):
    def forward(self, input: Tensor) -> Any:
        return max_pool2d(input, *_max_options(self))


class MaxPool3d(nn.MaxPool3d):
    def forward(self, input: Tensor) -> Any:
        return max_pool3d(input, *_max_options(self))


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

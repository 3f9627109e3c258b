"""Max and average pooling, with sliding or adaptive windows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.core.application import apply_or_stand_in
from torch_backprop.core.layout import memory_format
from torch_backprop.core.paths import cached, in_blocks
from torch_backprop.core.twins import with_autocast
from torch_backprop.layers.pooling import maximum
from torch_backprop.layers.pooling.average import Averaging, AvgPoolFunction, GlobalAvgPoolFunction
from torch_backprop.layers.pooling.maximum import MaxPoolFunction
from torch_backprop.layers.pooling.windows import Windows, adaptive, sliding, windows_of
from torch_backprop.twins.arguments import is_integer, per_dimension

Size = int | Sequence[int]


@cached
def sliding_windows(shape: Any, dims: int, taps: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    taps = per_dimension(taps, dims, 1)
    stride = taps if stride is None or stride == () or stride == [] else per_dimension(stride, dims, 1)
    padding, dilation = per_dimension(padding, dims, 0), per_dimension(dilation, dims, 1)
    if not (taps and stride and padding and dilation and len(shape) - dims in (1, 2)):
        return None
    axes = [
        sliding(*options, ceil_mode) for options in zip(shape[-dims:], taps, stride, padding, dilation, strict=True)
    ]
    # A window whose taps are further apart than the input is long may step right over it.
    valid = all(axis.count > 0 and 2 * axis.padding <= axis.taps and axis.dilation <= axis.size for axis in axes)
    return windows_of(axes) if valid else None


def on_batch(pool: Callable[[Tensor, Windows], Tensor], x: Tensor, windows: Windows) -> Tensor:
    """Add a batch dimension if there is none. PyTorch pools a line as a row of an image, which decides the strides."""
    dims = len(windows.axes)
    if x.dim() == dims + 1:
        return on_batch(pool, x.contiguous().unsqueeze(0), windows).squeeze(0)
    if dims == 1:
        return pool(x.unsqueeze(2), windows_of((sliding(1, 1, 1, 0, 1, False), *windows.axes))).squeeze(2)
    return pool(x, windows)


@cached
def adaptive_windows(shape: Any, dims: int, counts: Any) -> Windows | None:
    if len(shape) - dims not in (1, 2) or (isinstance(counts, (tuple, list)) and len(counts) != dims):
        return None
    sizes = shape[-dims:]
    if isinstance(counts, (tuple, list)) and dims > 1:
        counts = [size if count is None else count for size, count in zip(sizes, counts, strict=True)]
    counts = per_dimension(counts, dims, 1)
    return windows_of([adaptive(*axis) for axis in zip(sizes, counts, strict=True)]) if counts else None


def _pooled(x: Tensor, windows: Windows) -> Tensor:
    return apply_or_stand_in(MaxPoolFunction, x, windows)


def _max_indices(x: Tensor, windows: Windows) -> Tensor:
    offsets = maximum.max_pool(x.detach(), windows)[1].flatten(2)
    blocks = in_blocks(offsets.shape[2], 4 * len(x) * x.shape[1], offsets)
    cells = [windows.cells(numbers, offsets[:, :, numbers].long())[0] for numbers in blocks]
    return maximum.as_images(cells[0] if len(cells) == 1 else torch.cat(cells, 2), windows.counts, memory_format(x))


def _max_pool(dims: int, stock: Any, module: type[nn.Module], autocast: Autocast = Autocast.KEEP) -> Callable[..., Any]:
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

    return twin(stock, MaxPoolFunction, module, autocast=None)(max_pool)


max_pool1d = _max_pool(1, F.max_pool1d, nn.MaxPool1d)
max_pool2d = _max_pool(2, F.max_pool2d, nn.MaxPool2d)
max_pool3d = _max_pool(3, F.max_pool3d, nn.MaxPool3d, Autocast.FLOAT32_ON_CPU)


def _adaptive_max_pool(
    dims: int, stock: Any, module: type[nn.Module], autocast: Autocast = Autocast.KEEP
) -> Callable[..., Any]:
    def adaptive_max_pool(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        windows = adaptive_windows(input.shape, dims, output_size)
        if windows is None:
            return NotImplemented
        x = input.contiguous() if dims == 3 else input  # PyTorch gives no other layout for these
        y = on_batch(_pooled, x, windows)
        return (y, on_batch(_max_indices, x, windows)) if return_indices else y

    return twin(stock, MaxPoolFunction, module, autocast=autocast)(adaptive_max_pool)


adaptive_max_pool1d = _adaptive_max_pool(1, F.adaptive_max_pool1d, nn.AdaptiveMaxPool1d)
adaptive_max_pool2d = _adaptive_max_pool(2, F.adaptive_max_pool2d, nn.AdaptiveMaxPool2d)
adaptive_max_pool3d = _adaptive_max_pool(3, F.adaptive_max_pool3d, nn.AdaptiveMaxPool3d, Autocast.FLOAT32_ON_CPU)


def _average(x: Tensor, windows: Windows, count_padding: bool, divisor: int | None) -> Tensor:
    def pool(x: Tensor, windows: Windows) -> Tensor:
        divisors = [divisor, *[divisor and 1] * (len(windows.axes) - 1)]  # it applies once, not once a dimension
        axes = tuple([Averaging(axis, count_padding, each) for axis, each in zip(windows.axes, divisors, strict=True)])
        return apply(AvgPoolFunction, x, axes, memory_format(x) if len(axes) == 2 else torch.contiguous_format)

    return on_batch(pool, x, windows)


def _avg_pool(
    dims: int, stock: Any, module: type[nn.Module], autocast: Autocast = Autocast.KEEP
) -> Callable[..., Tensor]:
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

    return twin(stock, AvgPoolFunction, module, autocast=autocast)(avg_pool)


avg_pool1d = _avg_pool(1, F.avg_pool1d, nn.AvgPool1d)
avg_pool2d = _avg_pool(2, F.avg_pool2d, nn.AvgPool2d)
avg_pool3d = _avg_pool(3, F.avg_pool3d, nn.AvgPool3d, Autocast.FLOAT32_ON_CPU)


def _adaptive_avg_pool(
    dims: int, stock: Any, module: type[nn.Module], autocast: Autocast = Autocast.KEEP
) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        windows = adaptive_windows(input.shape, dims, output_size)
        if windows is None:
            return NotImplemented
        if max(windows.counts) == 1:
            return on_batch(lambda x, _: apply(GlobalAvgPoolFunction, x), input, windows)
        return _average(input, windows, False, None)

    return twin(stock, AvgPoolFunction, module, autocast=autocast)(adaptive_avg_pool)


adaptive_avg_pool1d = _adaptive_avg_pool(1, F.adaptive_avg_pool1d, nn.AdaptiveAvgPool1d)
adaptive_avg_pool2d = _adaptive_avg_pool(2, F.adaptive_avg_pool2d, nn.AdaptiveAvgPool2d)
adaptive_avg_pool3d = _adaptive_avg_pool(3, F.adaptive_avg_pool3d, nn.AdaptiveAvgPool3d, Autocast.FLOAT32_ON_CPU)

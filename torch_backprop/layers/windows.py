"""Which cells each pooling window covers. Pools in any number of dimensions read it from one table."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import remembered
from torch_backprop.layers.arguments import per_dimension

Size = int | Sequence[int]


class Axis(NamedTuple):
    """`count` windows of `taps` cells along a dimension of length `size`. A stride of 0 means adaptive bins."""

    size: int
    count: int  # type: ignore[assignment]
    taps: int
    stride: int = 0
    padding: int = 0
    dilation: int = 1

    def positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The position of each tap of each window, and whether it belongs to the input. Both are (count, taps)."""
        window = torch.arange(self.count, device=device)[:, None]
        tap = torch.arange(self.taps, device=device)
        if self.stride:
            positions = window * self.stride - self.padding + tap * self.dilation
            return positions, (positions >= 0) & (positions < self.size)
        positions = window * self.size // self.count + tap
        return positions, positions * self.count < (window + 1) * self.size


def sliding(size: int, taps: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Axis:
    travel = size + 2 * padding - dilation * (taps - 1) - 1
    count = (travel + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (count - 1) * stride >= size + padding:  # the last window may not start in the padding
        count -= 1
    return Axis(size, count, taps, stride, padding, dilation)


def adaptive(size: int, count: int) -> Axis:
    return Axis(size, count, size // count if size % count == 0 else min(size // count + 2, size))


class Windows(NamedTuple):
    axes: tuple[Axis, ...]
    sizes: tuple[int, ...]
    counts: tuple[int, ...]
    taps: int
    offset_dtype: torch.dtype  # the narrowest integer that can name a tap

    def nearest_cells(self, device: torch.device) -> Tensor:
        """(windows, taps) indices into the flattened input.

        Padding repeats the window's nearest real cell, which changes no maximum or its place.
        """
        per_axis = []
        for axis in self.axes:
            positions, inside = axis.positions(device)
            first = torch.where(inside, positions, axis.size).amin(1, keepdim=True)
            per_axis.append(positions.clamp(first, torch.where(inside, positions, 0).amax(1, keepdim=True)))
        return self._flatten(per_axis)

    def _flatten(self, per_axis: list[Tensor]) -> Tensor:
        table = per_axis[0]
        for axis, positions in zip(self.axes[1:], per_axis[1:], strict=True):
            table = (table[:, None, :, None] * axis.size + positions[:, None]).flatten(2).flatten(0, 1)
        return table


def windows_of(axes: Sequence[Axis]) -> Windows:
    taps = math.prod([axis.taps for axis in axes])
    dtype = torch.uint8 if taps <= 1 << 8 else torch.int16 if taps <= 1 << 15 else torch.int32
    return Windows(tuple(axes), tuple([axis.size for axis in axes]), tuple([axis.count for axis in axes]), taps, dtype)


@remembered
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


@remembered
def adaptive_windows(shape: Any, dims: int, counts: Any) -> Windows | None:
    if len(shape) - dims not in (1, 2) or (isinstance(counts, (tuple, list)) and len(counts) != dims):
        return None
    sizes = shape[-dims:]
    if isinstance(counts, (tuple, list)) and dims > 1:
        counts = [size if count is None else count for size, count in zip(sizes, counts, strict=True)]
    counts = per_dimension(counts, dims, 1)
    return windows_of([adaptive(*axis) for axis in zip(sizes, counts, strict=True)]) if counts else None

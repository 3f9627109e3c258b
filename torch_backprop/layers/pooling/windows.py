"""Which cells each pooling window covers. Pools in any number of dimensions share this."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    """`count` windows of `taps` cells along a dimension of length `size`. A stride of 0 means adaptive bins."""

    size: int
    count: int  # type: ignore[assignment]
    taps: int
    stride: int = 0
    padding: int = 0
    dilation: int = 1

    def ends(self, window: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the last cell of the input in each of these windows."""
        if not self.stride:
            return window * self.size // self.count, ((window + 1) * self.size - 1) // self.count
        start = window * self.stride - self.padding
        steps = ((self.size - 1 - start) // self.dilation).clamp(max=self.taps - 1)
        return torch.where(start < 0, start % self.dilation, start), start + steps * self.dilation

    @property
    def reach(self) -> int:
        """The most cells of the input that a window holds."""
        return min(self.taps, (self.size - 1) // self.dilation + 1)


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

    def cells(self, window: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Where in the flattened input each window has its cell with this offset, and whether it has one.

        A window that has not, because of padding or a shorter bin, repeats an earlier cell.
        """
        cell: Any = 0
        real: Any = True
        step = 1
        for axis in reversed(self.axes):
            first, last = axis.ends(window % axis.count)
            place = first + offset % axis.reach * axis.dilation
            cell, real = cell + torch.minimum(place, last) * step, real & (place <= last)
            window, offset, step = window // axis.count, offset // axis.reach, step * axis.size
        return cell, real

    def offsets(self, window: Tensor, cell: Tensor) -> Tensor:
        """The inverse of `cells`."""
        offset: Any = 0
        step = 1
        for axis in reversed(self.axes):
            offset = offset + (cell % axis.size - axis.ends(window % axis.count)[0]) // axis.dilation * step
            window, cell, step = window // axis.count, cell // axis.size, step * axis.reach
        return offset


def windows_of(axes: Sequence[Axis]) -> Windows:
    taps = math.prod([axis.reach for axis in axes])
    dtype = torch.uint8 if taps <= 1 << 8 else torch.int16 if taps <= 1 << 15 else torch.int32
    return Windows(tuple(axes), tuple([axis.size for axis in axes]), tuple([axis.count for axis in axes]), taps, dtype)

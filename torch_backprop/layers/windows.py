"""Which cells each pooling window covers. Pools in any number of dimensions read it from one table."""

import math
from typing import NamedTuple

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

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple([axis.size for axis in self.axes])

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple([axis.count for axis in self.axes])

    @property
    def taps(self) -> int:
        return math.prod([axis.taps for axis in self.axes])

    @property
    def offset_dtype(self) -> torch.dtype:
        """The narrowest integer that can name a tap."""
        return torch.uint8 if self.taps <= 1 << 8 else torch.int16 if self.taps <= 1 << 15 else torch.int32

    def cells(self, device: torch.device) -> Tensor:
        """(windows, taps) indices into the flattened input. Padding is the one cell past its end."""
        pixels, per_axis = math.prod(self.sizes), []
        for axis in self.axes:
            positions, inside = axis.positions(device)
            per_axis.append(torch.where(inside, positions, pixels))
        return self._flatten(per_axis).clamp(max=pixels)

    def nearest_cells(self, device: torch.device) -> Tensor:
        """Like `cells`, but padding repeats the window's nearest real cell, which changes no maximum or its place."""
        per_axis = []
        for axis in self.axes:
            positions, inside = axis.positions(device)
            first = torch.where(inside, positions, axis.size).amin(1, keepdim=True)
            per_axis.append(positions.clamp(first, torch.where(inside, positions, 0).amax(1, keepdim=True)))
        return self._flatten(per_axis)

    def areas(self, count_padding: bool, device: torch.device) -> Tensor:
        """How many cells each window has."""
        areas = torch.ones(1, dtype=torch.int64, device=device)
        for axis in self.axes:
            positions, inside = axis.positions(device)
            counted = positions < axis.size + axis.padding if count_padding else inside
            areas = torch.outer(areas, counted.sum(1)).flatten()
        return areas

    def _flatten(self, per_axis: list[Tensor]) -> Tensor:
        table = per_axis[0]
        for axis, positions in zip(self.axes[1:], per_axis[1:], strict=True):
            table = (table[:, None, :, None] * axis.size + positions[:, None]).flatten(2).flatten(0, 1)
        return table

"""Average pooling in one, two or three dimensions. x is (N, C, *space)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function
from torch_backprop.core.layout import arranged, memory_format
from torch_backprop.layers.pooling.windows import Axis
from torch_backprop.layers.resampling.weighted_sum import ResampleFunction


class AvgPoolFunction(ResampleFunction):
    """y is the mean of each window, so each cell of a window gets an equal share of its dy. Saves only shapes."""

    family = "avgpool"


class GlobalAvgPoolFunction(Function):
    """y is the mean of each channel's n pixels, so every pixel gets dy / n. Saves only the shape."""

    family = "avgpool"

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return arranged(x.mean(tuple(range(2, x.dim())), keepdim=True), memory_format(x))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return (dy / math.prod(ctx.shape[2:])).expand(ctx.shape)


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
        weights = torch.ones_like(cells, dtype=dtype) / (self.divisor or length)
        return torch.where(cells <= last, cells, self.size), weights

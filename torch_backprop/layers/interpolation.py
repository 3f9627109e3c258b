"""Resizing by nearest neighbours or by straight lines between them. x is (N, C, *space)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, memory_format, twin, with_autocast
from torch_backprop.layers import average_pooling
from torch_backprop.layers.arguments import per_dimension
from torch_backprop.layers.resampling import ResampleFunction

_LINEAR_MODES = ("linear", "bilinear", "trilinear")


class Nearest(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    step: float  # input cells for each output cell
    shift: float  # 0 measures from the edges of cells, and 1/2 from their centres
    taps: int = 1

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        outputs = outputs[:, None].float()  # PyTorch rounds in float32
        cells = ((outputs + self.shift) * self.step).long().clamp(max=self.size - 1)
        return cells, torch.ones_like(cells, dtype=dtype)


class Between(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    step: float
    shift: float
    taps: int = 2

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        places = ((outputs.to(dtype) + self.shift) * self.step - self.shift).clamp(min=0)
        left = places.long().clamp(max=self.size - 1)
        share = (places - left).clamp(0, 1)
        return torch.stack([left, (left + 1).clamp(max=self.size - 1)], 1), torch.stack([1 - share, share], 1)


class InterpolateFunction(ResampleFunction):
    """Each output is its nearest input, or a mix of the two on either side, weighted by closeness.

    dy goes back to those inputs in the same shares. Saves only shapes.
    """

    replayable = True


def _axis(
    size: int, count: int, factor: float | None, mode: str, align_corners: bool | None, dims: int
) -> Nearest | Between:
    step = 1 / factor if factor else size / count
    if mode == "nearest":  # PyTorch's images take a shortcut at these two sizes, whatever the factor
        return Nearest(size, count, size / count if dims == 2 and count in (size, 2 * size) else step, 0.0)
    if mode == "nearest-exact":
        return Nearest(size, count, step, 0.5)
    if align_corners or size == count:
        return Between(size, count, (size - 1) / max(count - 1, 1), 0.0)
    return Between(size, count, step, 0.5)


@twin(F.interpolate, autocast=None)
def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    dims, sizes, given = input.dim() - 2, input.shape[2:], scale_factor if size is None else size
    if not 1 <= dims <= 3 or antialias or (size is None) == (scale_factor is None):
        return NotImplemented
    if mode != _LINEAR_MODES[dims - 1] and (
        mode not in ("nearest", "nearest-exact", "area") or align_corners is not None
    ):
        return NotImplemented
    values: Any = given if isinstance(given, (tuple, list)) else [given] * dims
    if len(values) != dims or (size is not None and recompute_scale_factor):
        return NotImplemented
    if size is None and not all(isinstance(factor, (int, float)) for factor in values):
        return NotImplemented
    wanted = values if size is not None else [int(each * factor) for each, factor in zip(sizes, values, strict=True)]
    if not (counts := per_dimension(wanted, dims, 1)):
        return NotImplemented
    if mode == "area":
        return getattr(average_pooling, f"adaptive_avg_pool{dims}d")(input, counts)
    factors = values if size is None and not recompute_scale_factor else [None] * dims
    axes = tuple([_axis(*axis, mode, align_corners, dims) for axis in zip(sizes, counts, factors, strict=True)])
    return with_autocast(Autocast.FLOAT32_OFF_CPU, apply, input, InterpolateFunction, input, axes, memory_format(input))


class Upsample(nn.Upsample):
    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class UpsamplingNearest2d(nn.UpsamplingNearest2d):
    forward = Upsample.forward


class UpsamplingBilinear2d(nn.UpsamplingBilinear2d):
    forward = Upsample.forward

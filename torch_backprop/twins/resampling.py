"""Interpolation, padding and pixel shuffling."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.core.layout import memory_format
from torch_backprop.core.twins import with_autocast
from torch_backprop.layers.resampling.interpolation import InterpolateFunction, LinearWeights, NearestWeights
from torch_backprop.layers.resampling.padding import Border, ConstantPadFunction, CopyPadFunction
from torch_backprop.layers.resampling.pixel_shuffle import PixelShuffleFunction
from torch_backprop.twins import pooling
from torch_backprop.twins.arguments import is_integer, per_dimension

_LINEAR_MODES = ("linear", "bilinear", "trilinear")
_UPSAMPLING = Autocast.FLOAT32_OFF_CPU.where_listed("upsample_nearest2d")


def _axis(
    size: int, count: int, factor: float | None, mode: str, align_corners: bool | None, dims: int
) -> NearestWeights | LinearWeights:
    step = 1 / factor if factor else size / count
    if mode == "nearest":  # PyTorch's images take a shortcut at these two sizes, whatever the factor
        return NearestWeights(size, count, size / count if dims == 2 and count in (size, 2 * size) else step, 0.0)
    if mode == "nearest-exact":
        return NearestWeights(size, count, step, 0.5)
    if align_corners or size == count:
        return LinearWeights(size, count, (size - 1) / max(count - 1, 1), 0.0)
    return LinearWeights(size, count, step, 0.5)


@twin(F.interpolate, InterpolateFunction, nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d, autocast=None)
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
        return getattr(pooling, f"adaptive_avg_pool{dims}d")(input, counts)
    factors = values if size is None and not recompute_scale_factor else [None] * dims
    axes = tuple([_axis(*axis, mode, align_corners, dims) for axis in zip(sizes, counts, factors, strict=True)])
    return with_autocast(_UPSAMPLING, apply, input, InterpolateFunction, input, axes, memory_format(input))


_PAD_KINDS = "Constant", "Zero", "Reflection", "Replication", "Circular"
_PADS = [getattr(nn, f"{kind}Pad{dims}d") for kind in _PAD_KINDS for dims in (1, 2, 3)]


def _copy_pad(x: Tensor, borders: tuple[Border, ...]) -> Tensor:
    if x.dim() == len(borders) + 1:
        y = _copy_pad(x.contiguous().unsqueeze(0), borders).squeeze(0)
        keeps_format = x.is_cpu and borders[0].mode != "circular"  # PyTorch takes a lone volume for a batch of images
        return y.contiguous(memory_format=memory_format(x)) if keeps_format and x.dim() == 4 else y
    form = memory_format(x) if x.is_cpu and borders[0].mode != "circular" else torch.contiguous_format
    return apply(CopyPadFunction, x, borders, form)


@twin(F.pad, CopyPadFunction, *_PADS, autocast=None)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if not (isinstance(pad, (tuple, list)) and all(is_integer(amount) for amount in pad)):
        return NotImplemented
    dims = len(pad) // 2
    if len(pad) % 2 or not 0 < dims <= input.dim():
        return NotImplemented
    if mode == "constant":
        fill = 0 if value is None else value
        return with_autocast(Autocast.KEEP, apply, input, ConstantPadFunction, input, tuple(pad), fill)
    if mode not in ("reflect", "replicate", "circular") or value or dims > 3 or input.dim() - dims not in (1, 2):
        return NotImplemented
    borders = tuple(
        [Border(input.shape[-1 - dim], pad[2 * dim], pad[2 * dim + 1], mode) for dim in reversed(range(dims))]
    )
    if not all(border.fits() for border in borders):
        return NotImplemented
    return with_autocast(
        Autocast.KEEP if mode == "circular" or (mode, dims) == ("reflect", 3) else Autocast.FLOAT32_ON_CPU,
        _copy_pad,
        input,
        input,
        borders,
    )


@twin(F.pixel_shuffle, PixelShuffleFunction, nn.PixelShuffle)
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    if input.dim() < 3 or not is_integer(upscale_factor) or upscale_factor < 1 or input.shape[-3] % upscale_factor**2:
        return NotImplemented
    return apply(PixelShuffleFunction, input, upscale_factor, True)


@twin(F.pixel_unshuffle, PixelShuffleFunction, nn.PixelUnshuffle)
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    factor = downscale_factor
    if input.dim() < 3 or not is_integer(factor) or factor < 1 or input.shape[-2] % factor or input.shape[-1] % factor:
        return NotImplemented
    return apply(PixelShuffleFunction, input, factor, False)

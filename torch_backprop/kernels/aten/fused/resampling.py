"""Pools, interpolation and padding."""

from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.private import aten
from torch_backprop.kernels import ACCELERATOR, implements
from torch_backprop.kernels.aten import pooling
from torch_backprop.kernels.aten.fused.graphs import Call, through_graph
from torch_backprop.kernels.stand_ins import stands_in
from torch_backprop.layers.pooling.maximum import MaxPoolFunction
from torch_backprop.layers.pooling.windows import Axis, Windows
from torch_backprop.layers.resampling.interpolation import LinearWeights, NearestWeights
from torch_backprop.layers.resampling.padding import Border
from torch_backprop.layers.resampling.weighted_sum import resample, resample_adjoint


@stands_in(MaxPoolFunction, reaches=(Windows, Axis))
def max_pool(own: Any, x: Tensor, windows: Windows) -> Tensor:
    """It keeps x, as PyTorch does, because on MPS the backward op may look for the maxima again."""
    call = Call(lambda x: pooling.stock_max_pool(x, windows)[0], lambda x: own(x, windows))
    return through_graph(MaxPoolFunction, call, x)


def _interpolation(axes: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]] | None:
    """The name of PyTorch's op, and its options after the sizes."""
    kind, dims, centred = type(axes[0]), len(axes), any(getattr(axis, "shift", 0) for axis in axes)
    if kind not in (NearestWeights, LinearWeights):
        return None
    # The op inverts a scale again, which may round. Without one it divides the sizes.
    given = [axis.step != axis.size / axis.count and (centred or kind is NearestWeights) for axis in axes]
    scales = [1 / axis.step if wanted else None for axis, wanted in zip(axes, given, strict=True)]
    if kind is NearestWeights:
        return f"_upsample_nearest_exact{dims}d" if centred else f"upsample_nearest{dims}d", tuple(scales)
    return f"upsample_{('linear', 'bilinear', 'trilinear')[dims - 1]}{dims}d", (not centred, *scales)


def _padding(axes: tuple[Any, ...]) -> tuple[str, list[int]] | None:
    if type(axes[0]) is not Border or axes[0].mode == "circular":
        return None
    name = {"reflect": "reflection", "replicate": "replication"}[axes[0].mode]
    return f"{name}_pad{len(axes)}d", [side for axis in reversed(axes) for side in (axis.before, axis.after)]


@implements(resample, device=ACCELERATOR)
def forward(x: Tensor, axes: tuple[Any, ...], form: torch.memory_format) -> Tensor:
    if op := _interpolation(axes):
        return aten(op[0])(x, [axis.count for axis in axes], *op[1]).contiguous(memory_format=form)
    if pad := _padding(axes):
        return aten(pad[0])(x, pad[1]).contiguous(memory_format=form)
    return pooling.avg_pool(x, axes, form)


@implements(resample_adjoint, device=ACCELERATOR)
def backward(dy: Tensor, axes: tuple[Any, ...], form: torch.memory_format) -> Tensor:
    shape = (*dy.shape[:2], *[axis.size for axis in axes])
    if op := _interpolation(axes):
        return aten(f"{op[0]}_backward")(dy, dy.shape[2:], shape, *op[1])
    if pad := _padding(axes):
        return aten(f"{pad[0]}_backward")(dy, dy.new_empty(shape), pad[1])
    return pooling.avg_pool_backward(dy, axes, form)

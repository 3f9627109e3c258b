"""Means and variances from one pass, by Chan's formula for joining two sets. Each lane of a tile keeps its own set."""

from typing import Any

import triton
import triton.language as tl

from torch_backprop.kernels.triton.launch import Pointer, Tile

# Where several programs share a set of statistics, one launch sums and a second writes. Otherwise one does both.
BOTH, SUMMING, WRITING = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def joined(count: Tile, mean: Tile, squares: Tile, more: Tile, their_mean: Tile, their_squares: Tile) -> Any:
    """`squares` is the sum of squared deviations from the mean."""
    total = count + more
    gap = tl.where(more > 0, their_mean - mean, 0.0)
    step = gap * (more / tl.maximum(total, 1.0))
    return total, mean + step, squares + their_squares + gap * (step * count)


@triton.jit
def across_lanes(count: Tile, mean: Tile, squares: Tile, AXIS: tl.constexpr) -> Any:
    total = tl.sum(count, AXIS)
    centre = tl.sum(count * mean, AXIS) / tl.maximum(total, 1.0)
    gap = tl.where(count > 0, mean - centre, 0.0)
    return total, centre, tl.sum(squares + count * gap * gap, AXIS)


@triton.jit
def move_average(average: Pointer, latest: Tile, momentum: float, real: Tile) -> None:
    before = tl.load(average, real, 0).to(tl.float32)
    tl.store(average, before + momentum * (latest - before), real)


@triton.jit
def affine(z: Tile, weight: Pointer, bias: Pointer, channel: Tile, real: Tile) -> Tile:
    if weight is not None:
        z = z * tl.load(weight + channel, real, 0).to(tl.float32)
    if bias is not None:
        z = z + tl.load(bias + channel, real, 0).to(tl.float32)
    return z

"""Means and variances from one pass, by Chan's formula for joining two sets. Each lane of a tile keeps its own set."""

import triton
import triton.language as tl

# Where several programs share a set of statistics, one launch sums and a second writes. Otherwise one does both.
BOTH, SUMMING, WRITING = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def joined(
    count: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    more: tl.tensor,
    their_mean: tl.tensor,
    their_squares: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """`squares` is the sum of squared deviations from the mean."""
    total = count + more
    gap = tl.where(more > 0, their_mean - mean, 0.0)
    step = gap * (more / tl.maximum(total, 1.0))
    return total, mean + step, squares + their_squares + gap * (step * count)


@triton.jit
def across_lanes(count: tl.tensor, mean: tl.tensor, squares: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, ...]:
    total = tl.sum(count, AXIS)
    centre = tl.sum(count * mean, AXIS) / tl.maximum(total, 1.0)
    gap = tl.where(count > 0, mean - centre, 0.0)
    return total, centre, tl.sum(squares + count * gap * gap, AXIS)


@triton.jit
def move_average(average: tl.tensor, latest: tl.tensor, momentum: float, real: tl.tensor) -> None:
    before = tl.load(average, real, 0).to(tl.float32)
    tl.store(average, before + momentum * (latest - before), real)


@triton.jit
def affine(z: tl.tensor, weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, real: tl.tensor) -> tl.tensor:
    if weight is not None:
        z = z * tl.load(weight + channel, real, 0).to(tl.float32)
    if bias is not None:
        z = z + tl.load(bias + channel, real, 0).to(tl.float32)
    return z

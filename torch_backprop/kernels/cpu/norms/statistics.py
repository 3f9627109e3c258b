"""The loops that take the norms' means and variances, in one pass over memory."""

import math
from typing import Any, NamedTuple

import numpy

from torch_backprop.kernels.cpu.norms.loops import Rows, Shape, piece_of, size_of, sum_columns, sum_runs
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.launch import Kernel, share
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, inlined, load, store


class Moving(NamedTuple):
    """The running averages, which are empty if there are none."""

    mean: Any
    variance: Any
    momentum: float


@inlined
def _cancels(squares: float, total: float, count: int) -> bool:
    """Sums about a guess of the mean give the variance in one pass. Was this guess over two deviations out?"""
    return 5 * total * total > 4 * count * squares


@inlined
def _is_offset(mean: Any, mean_square: Any) -> Any:
    """Is a sample's mean a better guess than 0? About 0, sparse data add up exactly, and infinity does not turn NaN."""
    return (mean - mean == 0.0) & (4 * mean * mean >= mean_square)


@inlined
def _finish(at: int, variance: float, shape: Shape, means: Array, rstds: Array, eps: float, moving: Moving) -> None:
    rstd = 1 / math.sqrt(variance + eps)
    for each in range(at, at + shape.pooled):
        means[each], rstds[each] = means[at], rstd
    if len(moving.mean):
        unbiased = variance * size_of(shape) / (size_of(shape) - 1)
        moving.mean[at] = (1 - moving.momentum) * moving.mean[at] + moving.momentum * means[at]
        moving.variance[at] = (1 - moving.momentum) * moving.variance[at] + moving.momentum * unbiased


@Kernel
def measure_runs(
    part: int, parts: int, x: Rows, shape: Shape, means: Array, rstds: Array, eps: float, moving: Moving
) -> None:
    for group in range(*share(len(means) // shape.pooled, part, parts)):
        at = group * shape.pooled
        place = (
            at // shape.channels * shape.rows,
            shape.rows,
            at % shape.channels * shape.length,
            shape.pooled * shape.length,
        )
        some, size = min(place[3], LANES), size_of(shape)
        sample = load(x.data, place[0] * x.step + place[2], some)
        mean = simd.lane_sum(sample) / some if shape.centred else 0.0
        mean = mean if _is_offset(mean, simd.lane_sum(sample * sample) / some) else 0.0
        for _ in range(2):
            means[at] = mean
            squares, total = sum_runs(x, x, *place, means[at], means[at])
            total = total if shape.centred else 0.0
            mean = means[at] + total / size
            if not _cancels(squares, total, size):
                break
        means[at] = mean
        _finish(at, max(squares - total * total / size, 0.0) / size, shape, means, rstds, eps, moving)


@Kernel
def sum_deviations(part: int, parts: int, x: Rows, shape: Shape, pieces: int, guesses: Array, totals: Array) -> None:
    """Each piece guesses its channels' means from a few rows, and sums the squared and plain deviations from them."""
    channels = shape.channels
    for job in range(*share(shape.samples * pieces, part, parts)):
        (top, bottom), guess = piece_of(shape, pieces, job), guesses[job * channels : (job + 1) * channels]
        mine, some = totals[2 * job * channels : 2 * (job + 1) * channels], min(bottom - top, 8)
        for at in range(0, channels, LANES):
            mean = square = simd.splat(0.0)
            for row in range(some):
                sample = load(x.data, (top + row * (bottom - top) // some) * x.step + at, channels - at)
                mean, square = mean + sample / some, square + sample * sample / some
            store(guess, at, channels - at, simd.where(_is_offset(mean, square), mean, 0.0))
        for again in range(2):
            simd.fill(mine, 0.0)
            sum_columns(x, x, top, bottom, guess, True, channels, mine)
            poor = False
            for at in range(0 if again else channels):
                if _cancels(mine[at], mine[channels + at], bottom - top):
                    guess[at], poor = guess[at] + mine[channels + at] / (bottom - top), True
            if not poor:
                break


@Kernel
def measure_columns(
    part: int,
    parts: int,
    totals: Array,
    pieces: int,
    guesses: Array,
    shape: Shape,
    means: Array,
    rstds: Array,
    eps: float,
    moving: Moving,
) -> None:
    """Move every piece's sums to one centre, in float64."""
    channels, size = shape.channels, size_of(shape)
    for sample in range(shape.samples):
        for first in range(0, channels, shape.pooled):
            centre, squares, total = numpy.float64(guesses[sample * pieces * channels + first]), 0.0, 0.0
            for job in range(sample * pieces, (sample + 1) * pieces):
                top, bottom = piece_of(shape, pieces, job)
                for channel in range(first, first + shape.pooled):
                    shift, own = guesses[job * channels + channel] - centre, totals[(2 * job + 1) * channels + channel]
                    squares += totals[2 * job * channels + channel] + shift * (2 * own + shift * (bottom - top))
                    total += own + shift * (bottom - top)
            at = sample * channels + first
            means[at] = centre + total / size
            _finish(at, max(squares - total * total / size, 0.0) / size, shape, means, rstds, eps, moving)


@Kernel
def recall(part: int, parts: int, mean: Array, variance: Array, eps: float, means: Array, rstds: Array) -> None:
    for at in range(len(mean)):
        means[at], rstds[at] = mean[at], 1 / math.sqrt(variance[at] + eps)

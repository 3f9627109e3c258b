"""Measuring, as Winograd convolution runs, the sizes of pixels, weights and outputs. See `guard.py`."""

import math
from typing import Any, NamedTuple

from torch_backprop.kernels.cpu.convolution.winograd.blocks import Block, Schedule
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.images import Images, Patch
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, Vector, device_function, inlined, load, store, where
from torch_backprop.kernels.cpu.runtime.vector_math import abs, exp


class Levels(NamedTuple):
    total: Any  # for each pixel, the sum of |x| over the channels
    trimmed: Any  # without the largest sixteenth of them, whose weights may happen to be small
    magnitude: Any  # for each slice and tile, the largest ratio of sum(|y|) to its filter's typical weight


class Meter(NamedTuple):
    """A thread's scratch space for measuring."""

    sums: Any  # a vector for each pixel of a patch, and 16 more
    tally: Any  # of the weights
    inverses: Any  # for each output channel, 1 / its filter's typical weight
    tiles: Any  # a vector of magnitude for each tile of a block


@inlined
def add_channels(sums: Array, panel: Array, patch: Patch, first: bool) -> None:
    for at in range(0, patch.height * patch.width * LANES, LANES):
        size = abs(load(panel, at, LANES))
        store(sums, at, LANES, size if first else size + load(sums, at, LANES))


@device_function
def note_levels(levels: Levels, sums: Array, x: Images, image: int, patch: Patch) -> None:
    """Once `add_channels` has seen them all. Threads whose patches overlap write the same values."""
    spare = len(sums) - LANES * LANES
    left, right = max(patch.left, 0), min(patch.left + patch.width, x.width)
    for row in range(max(patch.top, 0), min(patch.top + patch.height, x.pixels // x.width)):
        for column in range(left, right, LANES):
            at, count = ((row - patch.top) * patch.width + column - patch.left) * LANES, right - column
            simd.copy_transposed(sums, at, LANES, (count, LANES), (LANES, LANES), sums, spare, LANES)
            largest, others = load(sums, spare, LANES), simd.splat(0.0)
            for lane in range(spare + LANES, len(sums), LANES):
                size = load(sums, lane, LANES)
                others, largest = others + where(size < largest, size, largest), where(size < largest, largest, size)
            pixel = image * x.pixels + row * x.width + column
            store(levels.total, pixel, count, others + largest)
            store(levels.trimmed, pixel, count, others)


@device_function
def note_magnitude(magnitude: Array, tiles: Array, plan: Schedule, block: Block, piece: int) -> None:
    """Once every channel of this slice has been through the block. Also clears `tiles`."""
    at = 0
    for image in range(piece * plan.images + block.image, piece * plan.images + block.image + block.images):
        for row in range(image * plan.rows + block.row, image * plan.rows + block.row + block.rows):
            for column in range(block.column, block.column + block.columns):
                magnitude[row * plan.columns + column] = simd.lane_max(load(tiles, at, LANES))
                store(tiles, at, LANES, 0.0)
                at += LANES


def tally_size(taps: int) -> int:
    """For 16 filters: how many weights are round, the largest, and for each tap the sum of the logarithms."""
    return (2 + taps * taps) * LANES


@inlined
def tally_weights(panel: Array, at: int, area: int, tally: Array, start: int) -> None:
    """Add one input channel's weights. A float's bits, read as an integer, are nearly its logarithm."""
    round_numbers, largest = load(tally, start, LANES), load(tally, start + LANES, LANES)
    for tap in range(area):
        size, place = abs(load(panel, at + tap * LANES, LANES)), start + (2 + tap) * LANES
        bits = simd.reinterpreted(size)
        round_numbers, largest = round_numbers + (bits & 0xFFFFF == 0), where(size > largest, size, largest)
        store(tally, place, LANES, simd.reinterpreted(simd.reinterpreted(load(tally, place, LANES)) + (bits >> 19)))
    store(tally, start, LANES, round_numbers)
    store(tally, start + LANES, LANES, largest)


@inlined
def has_exact_results(tally: Array, start: int, weights: int) -> bool:
    """Is a quarter of some filter zeros or round numbers, as in an identity, pruned or Sobel filter?

    Direct convolution gives those exact zeros and ties on inputs that differ, which nothing here can reproduce.
    """
    is_used = load(tally, start + LANES, LANES) > 0.0
    return simd.mask_bits(is_used & (4 * load(tally, start, LANES) >= weights)) != 0


@inlined
def has_faint_tap(tally: Array, start: int, area: int, inputs: int) -> bool:
    """Is one tap of some filter 512 times weaker than another? A pixel that only it reads would get their errors."""
    weakest, strongest = _extremes(tally, start, area, inputs)
    return simd.mask_bits(strongest - weakest > 9.0) != 0


@inlined
def _extremes(tally: Array, start: int, area: int, inputs: int) -> tuple[Vector, Vector]:
    """The least and the most, among the taps, of the mean of log2 |w|."""
    weakest, strongest = simd.splat(math.inf), simd.splat(-math.inf)
    for tap in range(area):
        mean = simd.splat(simd.reinterpreted(load(tally, start + (2 + tap) * LANES, LANES))) / (16 * inputs) - 127
        weakest, strongest = where(mean < weakest, mean, weakest), where(mean > strongest, mean, strongest)
    return weakest, strongest


@inlined
def inverse_of_typical(tally: Array, start: int, area: int, inputs: int) -> Vector:
    """A filter's typical weight is the geometric mean at its weakest tap, which a few large ones cannot raise."""
    weakest, _ = _extremes(tally, start, area, inputs)
    return where(load(tally, start + LANES, LANES) > 0.0, exp(-weakest * math.log(2.0)), 0.0)

"""Keeping each output of Winograd convolution within 1e-4 of the sum of |w| |x| over its own receptive field.

The transforms mix a whole tile, so an output's rounding error follows the tile's largest outputs, whether or not it
sees the pixels behind them. Its own sum is estimated from its field's pixels and the filter's weakest tap. Where the
error might be too large beside that, the output is computed again, directly.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.kernels.cpu.convolution.winograd.levels import Levels
from torch_backprop.kernels.cpu.convolution.winograd.ties import Fields
from torch_backprop.kernels.cpu.matmul.microkernel import PANEL, Matrix, Packed, multiply
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import Images
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.cpu.runtime.simd import (
    LANES,
    Array,
    device_function,
    fill,
    inlined,
    load,
    load_one,
    store_one,
)

_MOST_RANGE = 64.0  # an output's error stays under 1e-4 / this of the sum of its tile's |y|, for a 4x4 tile


class Plane(NamedTuple):
    """One image's levels, padded and spaced so that the field of output (i, j) starts at `stride` times (i, j)."""

    total: Any
    trimmed: Any
    width: int


class Work(NamedTuple):
    waiting: Any  # (image, row, column) of each output that is to be computed
    fields: Any  # (input channel, output), for one tap
    sums: Any  # (output channel, output)


@device_function
def _lay_out(levels: Levels, x: Images, image: int, fields: Fields, plane: Plane) -> None:
    top, left = fields.padding
    first, last = max(ceil_div(-left, fields.spacing), 0), min(ceil_div(plane.width - left, fields.spacing), x.width)
    for row in range(x.pixels // x.width):
        source, target = image * x.pixels + row * x.width, (row * fields.spacing + top) * plane.width
        for column in range(first, last if 0 <= target < len(plane.total) else 0):
            plane.total[target + left + column * fields.spacing] = levels.total[source + column]
            plane.trimmed[target + left + column * fields.spacing] = levels.trimmed[source + column]


@inlined
def _field_sums(levels: Array, at: int, width: int, taps: int) -> Any:
    total = simd.splat(0.0)
    for down in range(taps):
        for across in range(taps):
            total += load(levels, at + down * width + across, LANES)
    return total


@device_function
def _list_doubtful(plane: Plane, y: Images, image: int, fields: Fields, tile: int, levels: Levels, out: Array) -> int:
    """Fill `out` with the rows and columns of one image's outputs that need computing again, and count them."""
    height, stride, found = y.pixels // y.width, fields.stride, 0
    tiles = ceil_div(height, tile) * ceil_div(y.width, tile)
    number, limit = image * tiles, _MOST_RANGE * min(tile / 4, 1.25)
    unmixed = fields.spacing == 2 and fields.taps == 3  # an output in an even row and column has one tap
    for top in range(0, height, tile):
        for left in range(0, y.width, tile):
            least, columns = simd.ZERO, min(tile, y.width - left)
            for at in range(number, len(levels.magnitude), y.count * tiles):
                least = max(least, levels.magnitude[at] / limit)
            for row in range(top, min(top + tile, height)):
                at = (row * plane.width + left) * stride
                weak = _field_sums(plane.trimmed, at, plane.width, fields.taps) < least
                if simd.mask_bits(weak & simd.first_lanes((columns - 1) * stride + 1)):
                    # A field of zeros gets exactly the bias from `ties.py`.
                    lanes = simd.mask_bits(weak & (_field_sums(plane.total, at, plane.width, fields.taps) > 0.0))
                    for column in range(columns):
                        out[2 * found], out[2 * found + 1] = row, left + column
                        found += lanes >> column * stride & (not unmixed or (row | column) & 1 == 1)
            number += 1
    return found


@device_function
def _convolve(x: Images, weight: Images, flip: int, bias: Array, y: Images, fields: Fields, work: Work, n: int) -> None:
    """The first `n` of the waiting outputs, directly. `weight` has an image for each input channel."""
    height, halve, waiting = x.pixels // x.width, fields.spacing - 1, work.waiting
    for tap in range(weight.pixels):
        down, across = tap // fields.taps - fields.padding[0], tap % fields.taps - fields.padding[1]
        for at in range(0, len(work.fields), LANES):
            simd.store(work.fields, at, LANES, 0.0)
        for place in range(n):
            row, column = waiting[3 * place + 1] * fields.stride + down, waiting[3 * place + 2] * fields.stride + across
            between, row, column = (row | column) & halve, row >> halve, column >> halve
            at = waiting[3 * place] * x.image_step + (row * x.width + column) * x.pixel_step
            for channel in range(x.channels if 0 <= row < height and 0 <= column < x.width and not between else 0):
                store_one(work.fields, channel * PANEL + place, load_one(x.data, at + channel * x.channel_step))
        start = (weight.pixels - 1 - tap if flip else tap) * weight.pixel_step
        filters = Matrix(weight.data, start, weight.channel_step, weight.image_step)
        multiply(filters, Packed(work.fields, 0, 0), Matrix(work.sums, 0, PANEL, 1), y.channels, x.channels, n, tap > 0)
    for channel in range(y.channels):
        shift = load_one(bias, channel) if len(bias) else simd.ZERO
        for place in range(n):
            pixel = waiting[3 * place + 1] * y.width + waiting[3 * place + 2]
            at = waiting[3 * place] * y.image_step + pixel * y.pixel_step + channel * y.channel_step
            store_one(y.data, at, work.sums[channel * PANEL + place] + shift)


@Kernel
def _repair(
    part: int,
    parts: int,
    x: Images,
    weight: Images,
    flip: int,
    bias: Array,
    y: Images,
    fields: Fields,
    tile: int,
    levels: Levels,
    plane: Plane,
    doubtful: Array,
    work: Work,
) -> bool:
    fill(plane.total, 0.0), fill(plane.trimmed, 0.0)
    (first, last), waiting, spent = share(x.count, part, parts), 0, 0
    for image in range(first, last):
        _lay_out(levels, x, image, fields, plane)
        found = _list_doubtful(plane, y, image, fields, tile, levels, doubtful)
        spent += found
        if 2 * spent > min(image - first + 8, last - first) * y.pixels:
            return True
        for entry in range(found):
            work.waiting[3 * waiting], work.waiting[3 * waiting + 1] = image, doubtful[2 * entry]
            work.waiting[3 * waiting + 2], waiting = doubtful[2 * entry + 1], waiting + 1
            if waiting == PANEL:
                _convolve(x, weight, flip, bias, y, fields, work, waiting)
                waiting = 0
    if waiting:
        _convolve(x, weight, flip, bias, y, fields, work, waiting)
    return False


def repair(
    x: Images, weight: Images, flip: bool, bias: Tensor, y: Images, fields: Fields, tile: int, levels: Levels
) -> bool:
    """False if so many outputs are in doubt that direct convolution of them all is faster."""
    height, width = (size * fields.stride + fields.taps for size in (y.pixels // y.width, y.width + LANES))
    plane = Plane(Scratch(height * width), Scratch(height * width), width)
    work = Work(Scratch(3 * PANEL, torch.int64), Scratch(x.channels * PANEL), Scratch(y.channels * PANEL))
    scratch = plane, Scratch(2 * y.pixels + 2, torch.int32), work
    parts = parts_for(x.count, y.count * y.pixels * LANES)
    return _repair(parts, x, weight, flip, bias, y, fields, tile, levels, *scratch)

"""Keeping each entry of Winograd's weight gradient within 1e-4 of its own sum of |dy| |x|.

The rounding errors of a filter's entries follow the transformed sums that they are recovered from. An entry that is far
larger than that is safe. For any other, the terms are added up one by one until their sizes show that it is safe after
all, which takes only a few, or until none is left, which gives the entry directly. Only the terms of the sparser
factor's nonzero pixels are looked at. The first terms clear nearly every filter, so they go a vector at a time.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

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
    store,
    store_one,
)
from torch_backprop.kernels.cpu.runtime.vector_math import abs as sizes
from torch_backprop.layers.convolution import Geometry

_SAFE_SHARE = 0.003  # an entry's error stays under 1e-4 of this share of its filter's `noise`
_SAMPLES = 512
_TERMS = 16


class Nonzeros(NamedTuple):
    """Those of one channel, listed an image at a time as they are needed."""

    values: Any
    places: Any  # (image, row, column) of each
    counts: Any  # of the pixels that are listed, and of the images that were searched


class Pairing(NamedTuple):
    """Tap t pairs row r of the listed factor with row (r * scale + sign * (t - padding)) / (1 + halve) of the other."""

    scale: int
    sign: int
    halve: int
    padding: tuple[int, int]
    height: int  # of the other


class Screen(NamedTuple):
    """For one channel of the listed factor, against each channel of the other."""

    sizes: Any  # (pixel, channel) of the other's first pixels, and then a pixel of zeros
    pixels: int
    width: int  # the channels, in whole vectors
    least: Any  # the sum of sizes that makes an entry safe
    sums: Any  # (tap, channel)
    starts: Any  # in `sizes`, for a few terms
    factors: Any


@inlined
def _sampled_nonzeros(batch: Images) -> int:
    found = 0
    for sample in range(_SAMPLES):
        image, channel, pixel = sample % batch.count, sample * 5 // 4 % batch.channels, sample * 7919 % batch.pixels
        at = image * batch.image_step + channel * batch.channel_step + pixel * batch.pixel_step
        found += load_one(batch.data, at) != 0
    return found


@device_function
def _list_next_image(batch: Images, channel: int, listed: Nonzeros) -> None:
    found, image = listed.counts[0], listed.counts[1]
    at = image * batch.image_step + channel * batch.channel_step
    for row in range(batch.pixels // batch.width):
        for column in range(batch.width):
            value, at = load_one(batch.data, at), at + batch.pixel_step
            listed.values[found], listed.places[3 * found] = value, image
            listed.places[3 * found + 1], listed.places[3 * found + 2] = row, column
            found += value != 0
    listed.counts[0], listed.counts[1] = found, image + 1


@inlined
def _partner(listed: Nonzeros, entry: int, pairing: Pairing, tap: Any, width: int) -> tuple[int, bool]:
    """The pixel of the other factor that this tap pairs with an entry, and whether there is one."""
    row = listed.places[3 * entry + 1] * pairing.scale + pairing.sign * (tap[0] - pairing.padding[0])
    column = listed.places[3 * entry + 2] * pairing.scale + pairing.sign * (tap[1] - pairing.padding[1])
    between, row, column = (row | column) & pairing.halve, row >> pairing.halve, column >> pairing.halve
    return row * width + column, (row >= 0) & (row < pairing.height) & (column >= 0) & (column < width) & (between == 0)


@device_function
def _fill_screen(other: Images, screen: Screen) -> None:
    fill(screen.sizes, 0.0)
    for pixel in range(screen.pixels):
        at = pixel // other.pixels * other.image_step + pixel % other.pixels * other.pixel_step
        for channel in range(other.channels):
            size = numpy.abs(load_one(other.data, at + channel * other.channel_step))
            screen.sizes[pixel * screen.width + channel] = size


@device_function
def _screen(
    sparse: Images, mine: int, listed: Nonzeros, other: Images, pairing: Pairing, taps: int, screen: Screen
) -> None:
    """Set `least` to zero for each filter that the first terms show to be safe."""
    fill(screen.sums, 0.0)
    for tap in range(taps * taps):
        place, done, doubts, sums = divmod(tap, taps), 0, True, tap * screen.width
        while doubts:
            found = 0
            while found < _TERMS and done < screen.pixels:
                if done < listed.counts[0]:
                    pixel, inside = _partner(listed, done, pairing, place, other.width)
                    pixel += listed.places[3 * done] * other.pixels
                    screen.starts[found], screen.factors[found] = pixel * screen.width, numpy.abs(listed.values[done])
                    found, done = found + (inside & (pixel < screen.pixels)), done + 1
                elif listed.counts[1] * other.pixels < screen.pixels:
                    _list_next_image(sparse, mine, listed)
                else:
                    break
            doubts = False
            for term in range(found, _TERMS):
                screen.starts[term] = screen.pixels * screen.width
                screen.factors[term] = 0.0
            for at in range(0, other.channels if found else 0, LANES):
                total, least = load(screen.sums, sums + at, LANES), load(screen.least, at, LANES)
                if simd.mask_bits(total < least):
                    more = simd.splat(0.0)
                    for term in range(0, _TERMS, 2):
                        total += screen.factors[term] * load(screen.sizes, screen.starts[term] + at, LANES)
                        more += screen.factors[term + 1] * load(screen.sizes, screen.starts[term + 1] + at, LANES)
                    store(screen.sums, sums + at, LANES, total + more)
                    doubts |= simd.mask_bits(total + more < least) != 0
    for at in range(0, other.channels, LANES):
        least, needed = load(screen.least, at, LANES), simd.splat(0.0)
        for tap in range(taps * taps):
            needed = simd.where(load(screen.sums, tap * screen.width + at, LANES) >= least, needed, least)
        store(screen.least, at, LANES, needed)


@inlined
def _add_up(
    sparse: Images, mine: int, listed: Nonzeros, other: Images, theirs: int, pairing: Pairing, tap: Any, enough: float
) -> tuple[float, bool, int]:
    """The sum, whether it is complete, and how many terms it took. It stops once their sizes add up to `enough`."""
    total, size, done, start = 0.0, simd.ZERO, 0, theirs * other.channel_step
    while size < enough:
        if done == listed.counts[0]:
            if listed.counts[1] == sparse.count:
                return total, True, done
            _list_next_image(sparse, mine, listed)
        for entry in range(done, min(done + 8, listed.counts[0])):
            pixel, inside = _partner(listed, entry, pairing, tap, other.width)
            at = listed.places[3 * entry] * other.image_step + pixel * other.pixel_step
            term = listed.values[entry] * load_one(other.data, start + at * inside) * numpy.float32(inside)
            total, size, done = total + term, size + numpy.abs(term), entry + 1
    return total, False, done


@functools.partial(Kernel, frugal=False)  # its list is seldom filled
def _repair(
    part: int,
    parts: int,
    x: Images,
    dy: Images,
    dweight: Array,
    noise: Array,
    taps: int,
    stride: int,
    padding: tuple[int, int],
    listed: Nonzeros,
    buffer: Screen,
) -> bool:
    """`noise` is (groups of blocks, inputs, outputs)."""
    by_input, area, pairs = _sampled_nonzeros(x) <= _sampled_nonzeros(dy), taps * taps, x.channels * dy.channels
    sparse, other = (x, dy) if by_input else (dy, x)
    scale, sign, halve = (1, -1, stride - 1) if by_input else (stride, 1, 0)
    pairing = Pairing(scale, sign, halve, padding, other.pixels // other.width)
    first, last = share(sparse.channels, part, parts)
    budget = (last - first) * other.channels * (dy.count * dy.pixels // 8 + 64)  # direct convolution takes as long
    pixels = min(buffer.pixels, other.count * other.pixels)
    screen = Screen(buffer.sizes, pixels, buffer.width, buffer.least, buffer.sums, buffer.starts, buffer.factors)
    _fill_screen(other, screen)
    for mine in range(first, last):
        listed.counts[0] = listed.counts[1] = 0
        fill(screen.least, 0.0)
        for group in range(0, len(noise), pairs):
            at, step = (group + mine * dy.channels, 1) if by_input else (group + mine, dy.channels)
            for theirs in range(other.channels):
                screen.least[theirs] += noise[at + theirs * step] * numpy.float32(_SAFE_SHARE)
        _screen(sparse, mine, listed, other, pairing, taps, screen)
        for theirs in range(other.channels):
            channel, output = (mine, theirs) if by_input else (theirs, mine)
            least, start = screen.least[theirs], (output * x.channels + channel) * area
            for done in range(0, area if least > 0 else 0, LANES):
                entries = load(dweight, start + done, len(dweight) - start - done)
                small = numpy.int64(simd.mask_bits((sizes(entries) < least) & simd.first_lanes(area - done)))
                while small:
                    tap, small = numpy.int32(done + simd.lowest_bit(small)), small & small - 1
                    place = divmod(tap, numpy.int32(taps))
                    total, complete, taken = _add_up(sparse, mine, listed, other, theirs, pairing, place, least)
                    budget -= taken
                    if complete:
                        store_one(dweight, start + tap, total)
            if budget < 0:
                return True
    return False


def repair(x: Images, dy: Images, dweight: Tensor, noise: Tensor, geometry: Geometry) -> bool:
    """False if so many entries are in doubt that direct convolution of them all is faster."""
    most = x.count * max(x.pixels, dy.pixels) + 1
    listed = Nonzeros(Scratch(most), Scratch(3 * most, torch.int32), Scratch(2, torch.int64))
    pixels = 6 * math.isqrt(dy.count * dy.pixels) * geometry.stride[0] ** 2  # errors grow as the root of the terms
    width = ceil_div(max(x.channels, dy.channels), LANES) * LANES
    sums, terms = Scratch(dweight.shape[2] ** 2 * width), (Scratch(_TERMS, torch.int64), Scratch(_TERMS))
    screen = Screen(Scratch((pixels + 1) * width), pixels, width, Scratch(width), sums, *terms)
    parts = parts_for(min(x.channels, dy.channels), dweight.numel())
    return _repair(parts, x, dy, dweight, noise, dweight.shape[2], geometry.stride[0], geometry.padding, listed, screen)

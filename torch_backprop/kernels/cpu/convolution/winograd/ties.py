"""Giving Winograd convolution the exact zeros and ties of direct convolution.

Direct convolution gives exactly the bias where a receptive field is all zeros, and the same bits wherever two fields
are equal, as they are across a flat background. Winograd's rounding depends on the place in the tile, so ReLU and
max-pool would choose differently afterwards. This pass finds each image's equal fields and copies one result to all.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import Images, read_run, write_run
from torch_backprop.kernels.cpu.runtime.launch import Kernel, parts_for, share
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, Vector, device_function, inlined, load, store

# A class is named after its first member. Pixels and fields count from 1, and 0 is the class of all zeros.
_UNIQUE = _EMPTY = -1


class Fields(NamedTuple):
    """Where the outputs' fields lie. A transposed convolution reads pixels `spacing` apart, with zeros between."""

    taps: int
    padding: tuple[int, ...]
    stride: int
    spacing: int  # 1 or 2


class Work(NamedTuple):
    panel: Any
    classes: Any  # of input pixels
    refined: Any
    sources: Any  # for each output pixel, the one whose value it takes
    table: Any  # open addressing; its length is a power of two


@inlined
def _slot(key: int, table: Array) -> int:
    return (key * 0x2545F4914F6CDD1D >> 33) & (len(table) - 1)


@inlined
def _clear(table: Array) -> None:
    for slot in range(len(table)):
        table[slot] = _EMPTY


@inlined
def _hashes(data: Array, start: int, step: int, channels: int, pixels: int) -> tuple[Vector, Vector]:
    """Two for each of 16 pixels. Both are 0 for a pixel of zeros."""
    first = second = simd.reinterpreted(simd.splat(0.0))
    for channel in range(channels):
        bits = simd.reinterpreted(load(data, start + channel * step, pixels) + 0.0)
        first, second = (first ^ bits ^ bits >> 15) * 0x9E3779B1, (second << 7 | second >> 25) + bits
    return first, second


@device_function
def _may_repeat(x: Images, image: int, fields: Fields, work: Work) -> bool:
    """A field that needs restoring has a row of pixels that are zeros or repeats. Most images soon show no such row."""
    if max(fields.padding) >= fields.taps:
        return True
    panel, table, channels = work.panel, work.table, min(x.channels, LANES)
    found, needed = 0, 1 if fields.spacing > 1 else min(fields.taps - max(fields.padding[1], 0), x.width)
    _clear(table)
    table[0] = 0
    for first in range(0, x.pixels, LANES):
        start, count = image * x.image_step + first * x.pixel_step, min(x.pixels - first, LANES)
        if x.pixel_step == 1:
            places, marks = _hashes(x.data, start, x.channel_step, channels, count)
        else:
            simd.copy_transposed(x.data, start, x.pixel_step, (count, channels), (LANES, LANES), panel, 0, LANES)
            places, marks = _hashes(panel, 0, LANES, channels, LANES)
        places, marks = (places ^ places >> 16) & (len(table) - 1), (marks ^ places) >> 1
        simd.store_integers(work.sources, 0, places)
        simd.store_integers(work.refined, 0, marks)
        for lane in range(count):
            slot, mark = work.sources[lane], work.refined[lane]
            while table[slot] != _EMPTY and table[slot] != mark:
                slot = (slot + 1) & (len(table) - 1)
            found, table[slot] = found + 1 if table[slot] == mark else 0, mark
            if found == needed:
                return True
    return False


@device_function
def _refine(pixels: int, work: Work) -> None:
    """Split the classes of pixels by the 16 channels in the panel."""
    panel, classes, refined, _, table = work
    _clear(table)
    odd = simd.count_from(1) * 0x9E3779B1
    odd = (odd ^ odd >> 15) * 0x85EBCA6B | 1
    for pixel in range(pixels + 1):
        refined[pixel] = _UNIQUE if pixel else 0
        old = classes[pixel]
        if old == _UNIQUE:
            continue
        values = load(panel, pixel * LANES, LANES)
        bits = simd.reinterpreted(values + 0.0)  # -0 becomes 0
        slot = _slot(simd.lane_sum((bits ^ bits >> 15) * odd) + (old << 32), table)
        while table[slot] != _EMPTY:
            other = table[slot]
            if classes[other] == old and not simd.mask_bits(values != load(panel, other * LANES, LANES)):
                refined[pixel] = refined[other] = other
                break
            slot = (slot + 1) & (len(table) - 1)
        else:
            table[slot] = pixel
    for pixel in range(pixels + 1):
        classes[pixel] = refined[pixel]


@inlined
def _class_at(x: Images, height: int, fields: Fields, row: int, column: int, classes: Array) -> int:
    halve = fields.spacing - 1
    between, row, column = (row | column) & halve, row >> halve, column >> halve
    return classes[1 + row * x.width + column] if 0 <= row < height and 0 <= column < x.width and not between else 0


@inlined
def _corner(fields: Fields, row: int, column: int) -> tuple[int, int]:
    return row * fields.stride - fields.padding[0], column * fields.stride - fields.padding[1]


@device_function
def _match_fields(x: Images, y: Images, fields: Fields, taps: Any, work: Work) -> bool:
    """Fill `sources`. True if any field is all zeros or repeats an earlier one. `taps` has their rows and columns."""
    _, classes, _, sources, table = work
    _clear(table)
    height, found = x.pixels // x.width, False
    for row in range(y.pixels // y.width):
        for column in range(y.width):
            field = 1 + row * y.width + column
            top, left = _corner(fields, row, column)
            sources[field], key, highest = field, 0, 0
            for down, across in taps:
                member = _class_at(x, height, fields, top + down, left + across, classes)
                if member == _UNIQUE:
                    break
                key, highest = key * 0x9E3779B1 + member, max(highest, member)
            else:
                slot = _slot(key, table)
                while highest and table[slot] != _EMPTY and sources[field] == field:
                    other = table[slot]
                    other_top, other_left = _corner(fields, (other - 1) // y.width, (other - 1) % y.width)
                    sources[field] = other
                    for down, across in taps:
                        theirs = _class_at(x, height, fields, other_top + down, other_left + across, classes)
                        if theirs != _class_at(x, height, fields, top + down, left + across, classes):
                            sources[field] = field
                    slot = (slot + 1) & (len(table) - 1)
                if not highest:
                    sources[field] = 0
                elif sources[field] == field:
                    table[slot] = field
                found |= sources[field] != field
    return found


@Kernel
def _restore(part: int, parts: int, x: Images, bias: Array, y: Images, fields: Fields, taps: Any, work: Work) -> None:
    for image in range(*share(x.count, part, parts)):
        if not _may_repeat(x, image, fields, work):
            continue
        store(work.panel, 0, LANES, 0.0)
        for pixel in range(x.pixels + 1):
            work.classes[pixel] = 0
        for channel in range(0, x.channels, LANES):
            read_run(x, image, channel, 0, x.pixels, work.panel, LANES)
            _refine(x.pixels, work)
            if (channel == 0 or channel + LANES >= x.channels) and not _match_fields(x, y, fields, taps, work):
                break
        else:
            for channel in range(0, y.channels, LANES):
                store(work.panel, 0, LANES, load(bias, channel, len(bias) - channel))
                read_run(y, image, channel, 0, y.pixels, work.panel, LANES)
                for field in range(1, y.pixels + 1):
                    store(work.panel, field * LANES, LANES, load(work.panel, work.sources[field] * LANES, LANES))
                write_run(y, image, channel, 0, y.pixels, work.panel, LANES)


def restore(x: Images, bias: Tensor, y: Images, fields: Fields) -> None:
    cells = max(x.pixels, y.pixels, LANES) + 1
    lists = [Scratch(size, torch.int32) for size in (cells, cells, cells, 2 << (3 * cells // 2).bit_length())]
    work = Work(Scratch(cells * LANES), *lists)
    taps = tuple(itertools.product(range(fields.taps), repeat=2))
    _restore(parts_for(x.count, x.count * cells * LANES), x, bias, y, fields, taps, work)

"""Moving pixels between planes (NCHW) and a matrix with a row for each channel and tap, and a column for each output.

A row of outputs reads an evenly spaced run of pixels for each tap. A block's runs are listed once, and serve every
channel.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_backprop.kernels.cpu.matmul.microkernel import PANEL
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import Images
from torch_backprop.kernels.cpu.runtime.launch import ceil_div
from torch_backprop.kernels.cpu.runtime.prefetch import enqueue
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, device_function, inlined, load, store
from torch_backprop.layers.convolution import Geometry

_ABREAST = 8  # channels that take each run in turn
_END, _ORIGIN, _PIXEL, _COLUMNS, _RUNS = range(5)  # the words at the head of a list of runs


class Axis(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


Axes = tuple[Axis, Axis, Axis]


def one_tap(pixels: int) -> Axes:
    return Axis(1, 1), Axis(1, 1), Axis(pixels, pixels)


def axes_of(x_shape: Sequence[int], y_shape: Sequence[int], weight_shape: Sequence[int], geometry: Geometry) -> Axes:
    options = x_shape[2:], y_shape[2:], weight_shape[2:], geometry.stride, geometry.padding, geometry.dilation
    axes = [Axis(*each) for each in zip(*options, strict=True)]
    if all(axis[2:5] == (1, 1, 0) for axis in axes):
        return one_tap(math.prod(x_shape[2:]))
    *_, deep, down, across = Axis(1, 1), Axis(1, 1), *axes
    return deep, down, across


class Unfolded(NamedTuple):
    """Element (row, column) is data[row * row_step + column // PANEL * panel_step + column % PANEL]."""

    data: Any
    row_step: int
    panel_step: int
    axes: Axes
    taps: int
    runs: Any  # its head, then (place after the origin, place here, length) for each run


def unfolded(axes: Axes, channels: int, columns: int, in_panels: bool) -> Unfolded:
    """Scratch space for this many channels and columns."""
    taps = math.prod(axis.taps for axis in axes)
    runs = Scratch(_RUNS + 3 * taps * (columns // axes[2].count + columns // LANES + columns // PANEL + 3), torch.int64)
    rows, panels = channels * taps, math.ceil(columns / PANEL)
    if in_panels:
        return Unfolded(Scratch(rows * panels * PANEL), PANEL, rows * PANEL, axes, taps, runs)
    row_step = panels * PANEL + LANES  # the extra vector spreads the rows over the cache
    return Unfolded(Scratch(rows * row_step), row_step, PANEL, axes, taps, runs)


@inlined
def forget_runs(matrix: Unfolded) -> None:
    matrix.runs[_COLUMNS] = 0


@device_function
def list_runs(matrix: Unfolded, planes: Images, first: int, columns: int) -> bool:
    """List the runs of outputs `first` to `first + columns`, counted through the whole batch.

    False if they lie in their images as the last ones did, so that the same cells are padding.
    """
    (deep, down, across), runs = matrix.axes, matrix.runs
    image, first = divmod(first, deep.count * down.count * across.count)
    runs[_ORIGIN] = image * planes.image_step
    if runs[_COLUMNS] == columns and runs[_PIXEL] == first:
        return False
    runs[_PIXEL], runs[_COLUMNS] = first, columns
    used, column, line, left = _RUNS, 0, first // across.count, first % across.count
    image, slab, row = 0, line // down.count, line % down.count
    while column < columns:
        length = min(across.count - left, columns - column, PANEL - column % PANEL)
        for tap in range(across.taps):
            start = left * across.stride - across.padding + tap * across.dilation
            skip = ceil_div(-start, across.stride) if start < 0 else 0
            inside = start + (length - 1) * across.stride < across.size
            stop = length if inside else ceil_div(across.size - start, across.stride)
            place = column // PANEL * matrix.panel_step + column % PANEL + tap * matrix.row_step
            for deep_tap in range(deep.taps):
                z = slab * deep.stride - deep.padding + deep_tap * deep.dilation
                for down_tap in range(down.taps):
                    y = row * down.stride - down.padding + down_tap * down.dilation
                    if 0 <= z < deep.size and 0 <= y < down.size:
                        pixel = image * planes.image_step + (z * down.size + y) * across.size + start
                        for done in range(skip, stop, LANES):
                            runs[used], runs[used + 1] = pixel + done * across.stride, place + done
                            runs[used + 2], used = min(stop - done, LANES), used + 3
                    place += across.taps * matrix.row_step
        column, left = column + length, left + length
        if left == across.count:
            left, row = 0, row + 1
            if row == down.count:
                row, slab, image = (0, 0, image + 1) if slab + 1 == deep.count else (0, slab + 1, image)
    runs[_END] = used
    return True


@device_function
def prefetch_columns(
    queue: Array, matrix: Unfolded, planes: Images, channel: int, channels: int, first: int, last: int
) -> None:
    """Queue roughly the pixels that outputs `first` to `last` read."""
    outputs = matrix.axes[0].count * matrix.axes[1].count * matrix.axes[2].count
    for image in range(first // outputs, ceil_div(last, outputs) if first < last else 0):
        start = max(first - image * outputs, 0) * planes.pixels // outputs
        stop = min(last - image * outputs, outputs) * planes.pixels // outputs
        corner = image * planes.image_step + channel * planes.channel_step + start
        enqueue(queue, planes.data, corner, stop - start, planes.channel_step, channels)


@device_function
def unfold(planes: Images, channel: int, channels: int, matrix: Unfolded) -> None:
    """Cells that lie in the padding are left as they are."""
    runs, stride, x = matrix.runs, matrix.axes[2].stride, planes.data
    for first in range(0, channels, _ABREAST):
        origin, rows = runs[_ORIGIN] + (channel + first) * planes.channel_step, first * matrix.taps * matrix.row_step
        listed = runs[_RUNS : runs[_END]]
        for run in range(len(listed) // 3):
            at, to, count = origin + listed[3 * run], rows + listed[3 * run + 1], listed[3 * run + 2]
            for _ in range(min(_ABREAST, channels - first)):
                if stride == 1:
                    store(matrix.data, to, count, load(x, at, count))
                elif stride == 2:
                    low, high = load(x, at, 2 * count - 1), load(x, at + LANES, 2 * count - 1 - LANES)
                    store(matrix.data, to, count, simd.even_lanes(low, high))
                else:
                    for lane in range(count):
                        matrix.data[to + lane] = x[at + lane * stride]
                at, to = at + planes.channel_step, to + matrix.taps * matrix.row_step


@device_function
def fold(matrix: Unfolded, planes: Images, channel: int, channels: int) -> None:
    """The adjoint of `unfold`: each cell is added to the pixel that it stands for."""
    runs, stride, x = matrix.runs, matrix.axes[2].stride, planes.data
    for first in range(0, channels, _ABREAST):
        for run in range(_RUNS, runs[_END], 3):
            to = runs[_ORIGIN] + runs[run] + (channel + first) * planes.channel_step
            at, count = runs[run + 1] + first * matrix.taps * matrix.row_step, runs[run + 2]
            for _ in range(min(_ABREAST, channels - first)):
                if stride == 1:
                    store(x, to, count, load(x, to, count) + load(matrix.data, at, count))
                elif stride == 2:
                    (low, high), rest = simd.spread_lanes(load(matrix.data, at, count)), 2 * count - 1 - LANES
                    store(x, to, rest + LANES, load(x, to, rest + LANES) + low)
                    if rest > 0:
                        store(x, to + LANES, rest, load(x, to + LANES, rest) + high)
                else:
                    for lane in range(count):
                        x[to + lane * stride] += matrix.data[at + lane]
                to, at = to + planes.channel_step, at + matrix.taps * matrix.row_step


@device_function
def put(matrix: Unfolded, planes: Images, channel: int, channels: int, bias: Array) -> None:
    """`fold`, where each pixel has exactly one cell, and so needs no clearing first."""
    for row in range(channels):
        shift = bias[channel + row] if len(bias) else simd.ZERO
        at, to = row * matrix.row_step, matrix.runs[_ORIGIN] + (channel + row) * planes.channel_step
        for run in range(_RUNS, matrix.runs[_END], 3):
            pixel, place, count = matrix.runs[run], matrix.runs[run + 1], matrix.runs[run + 2]
            store(planes.data, to + pixel, count, load(matrix.data, at + place, count) + shift)

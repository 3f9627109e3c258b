"""Max pooling in any number of dimensions, 16 channels at a time.

The geometry arrives as a table of the cells in each window, so padding, dilation and adaptive bins are all one case.
Channels-last tensors are read where they lie, and planes go through panels.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.layout import memory_format
from torch_backprop.kernels import simd
from torch_backprop.kernels.encoding import Scratch
from torch_backprop.kernels.images import (
    Images,
    Pixels,
    as_planes,
    clear,
    fresh,
    images,
    locate,
    my_panels,
    panels_in,
    pixels_of,
    read_run,
    suits_panels,
    write_run,
)
from torch_backprop.kernels.recording import repeatable, table
from torch_backprop.kernels.runtime import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.simd import LANES, Array, inlined, load, store, where

_REMEMBERED_CELLS = 1 << 15  # a larger table takes little time beside the pooling itself


@inlined
def _find_maxima(
    x: Pixels, y: Pixels, offsets: Pixels, cells: Array, taps: int, first: int, last: int, channels: int
) -> None:
    for window in range(first, last):
        for channel in range(0, channels, LANES):
            count, start = channels - channel, x.start + channel
            best, offset = load(x.data, start + cells[window * taps] * x.step, count), simd.splat(0.0)
            for tap in range(1, taps):
                value = load(x.data, start + cells[window * taps + tap] * x.step, count)
                wins = (value > best) | (value != value)
                best, offset = where(wins, value, best), where(wins, tap, offset)
            store(y.data, y.start + window * y.step + channel, count, best)
            store(offsets.data, offsets.start + window * offsets.step + channel, count, offset)


@inlined
def _add_to_maxima(dx: Pixels, dy: Pixels, offsets: Pixels, cells: Array, taps: int, start: int, stop: int) -> None:
    for window in range(len(cells) // taps):
        for channel in range(start, stop, LANES):
            count = stop - channel
            gradient = load(dy.data, dy.start + window * dy.step + channel, count)
            offset = load(offsets.data, offsets.start + window * offsets.step + channel, count)
            for tap in range(taps):
                at = dx.start + cells[window * taps + tap] * dx.step + channel
                store(dx.data, at, count, load(dx.data, at, count) + where(offset == tap, gradient, 0.0))


@Kernel
def _maxima(
    part: int, parts: int, x: Images, y: Images, offsets: Images, cells: Array, wide: Array, narrow: Array
) -> None:
    second = y.pixels * LANES
    panels = Pixels(wide, 0, LANES), Pixels(narrow, 0, LANES), Pixels(narrow, second, LANES)
    for panel in range(*my_panels(x, part, parts)):
        image, channel = locate(x, panel)
        read_run(x, image, channel, 0, x.pixels, wide, 0)
        _find_maxima(*panels, cells, len(cells) // y.pixels, 0, y.pixels, LANES)
        write_run(y, image, channel, 0, y.pixels, narrow, 0)
        write_run(offsets, image, channel, 0, y.pixels, narrow, second)


@Kernel
def _maxima_in_place(part: int, parts: int, x: Images, y: Images, offsets: Images, cells: Array) -> None:
    first, last = share(y.count * y.pixels, part, parts)
    for image in range(first // y.pixels, ceil_div(last, y.pixels)):
        ends = pixels_of(x, image), pixels_of(y, image), pixels_of(offsets, image)
        windows = max(first - image * y.pixels, 0), min(last - image * y.pixels, y.pixels)
        _find_maxima(*ends, cells, len(cells) // y.pixels, *windows, x.channels)


@Kernel
def _route(
    part: int, parts: int, dx: Images, dy: Images, offsets: Images, cells: Array, wide: Array, narrow: Array
) -> None:
    second = dy.pixels * LANES
    panels = Pixels(wide, 0, LANES), Pixels(narrow, 0, LANES), Pixels(narrow, second, LANES)
    for panel in range(*my_panels(dx, part, parts)):
        image, channel = locate(dx, panel)
        read_run(dy, image, channel, 0, dy.pixels, narrow, 0)
        read_run(offsets, image, channel, 0, dy.pixels, narrow, second)
        clear(wide, dx.pixels)
        _add_to_maxima(*panels, cells, len(cells) // dy.pixels, 0, LANES)
        write_run(dx, image, channel, 0, dx.pixels, wide, 0)


@Kernel
def _route_in_place(part: int, parts: int, dx: Images, dy: Images, offsets: Images, cells: Array) -> None:
    (first, last), vectors = my_panels(dx, part, parts), ceil_div(dx.channels, LANES)
    for image in range(first // vectors, ceil_div(last, vectors)):
        start, stop = max(first - image * vectors, 0) * LANES, min((last - image * vectors) * LANES, dx.channels)
        for at in range(image * dx.image_step, (image + 1) * dx.image_step, dx.pixel_step):
            for channel in range(start, stop, LANES):
                store(dx.data, at + channel, stop - channel, 0.0)
        ends = pixels_of(dx, image), pixels_of(dy, image), pixels_of(offsets, image)
        _add_to_maxima(*ends, cells, len(cells) // dy.pixels, start, stop)


@functools.lru_cache(maxsize=16)
def _cells(windows: Any) -> Tensor:
    return windows.nearest_cells(torch.device("cpu")).int()


def _launch(kernel: Kernel, in_place: Kernel, windows: Any, wide: Images, narrow: Images, offsets: Images) -> None:
    cells = table(_cells(windows)) if narrow.pixels * windows.taps <= _REMEMBERED_CELLS else _cells.__wrapped__(windows)
    batches = as_planes(wide, narrow, offsets)
    parts = parts_for(panels_in(batches[0]), wide.data.numel())
    if min(each.pixel_step for each in batches) > 1 and wide.data.dtype is torch.float32:  # sums need float32
        in_place(parts, *batches, cells)
    else:
        kernel(parts, *batches, cells, Scratch(wide.pixels * LANES), Scratch(2 * narrow.pixels * LANES))


@repeatable()
def window_maxima(x: Tensor, windows: Any) -> tuple[Tensor, Tensor]:
    if not suits_panels(x) or windows.taps > 1 << 24:  # offsets are counted in floats
        return NotImplemented
    shape, form = (*x.shape[:2], *windows.counts), memory_format(x)
    y, offsets = fresh(shape, form, x.dtype), fresh(shape, form, windows.offset_dtype)
    _launch(_maxima, _maxima_in_place, windows, images(x), y, offsets)
    return y.data, offsets.data


@repeatable()
def route_to_maxima(dy: Tensor, offsets: Tensor, windows: Any, form: torch.memory_format) -> Tensor:
    if not suits_panels(dy) or windows.taps > 1 << 24:
        return NotImplemented
    dx = fresh((*dy.shape[:2], *windows.sizes), form, dy.dtype)
    _launch(_route, _route_in_place, windows, dx, images(dy), images(offsets))
    return dx.data

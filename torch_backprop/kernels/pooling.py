"""Max pooling in any number of dimensions, 16 channels at a time.

The geometry arrives as a table of the cells in each window, so padding, dilation and adaptive bins are all one case.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.layout import memory_format
from torch_backprop.kernels import simd
from torch_backprop.kernels.images import (
    Images,
    clear,
    fresh,
    images,
    launch_on_panels,
    locate,
    my_panels,
    read_run,
    suits_panels,
    write_run,
)
from torch_backprop.kernels.recording import repeatable, table
from torch_backprop.kernels.runtime import Kernel, Scratch
from torch_backprop.kernels.simd import LANES, Array, load, store, where

_REMEMBERED_CELLS = 1 << 15  # a larger table takes little time beside the pooling itself


@Kernel
def _maxima(
    part: int, parts: int, x: Images, y: Images, offsets: Images, cells: Array, wide: Array, narrow: Array
) -> None:
    taps, second = len(cells) // y.pixels, y.pixels * LANES
    for panel in range(*my_panels(x, part, parts)):
        image, channel = locate(x, panel)
        read_run(x, image, channel, 0, x.pixels, wide, 0)
        for window in range(y.pixels):
            best, offset = load(wide, cells[window * taps] * LANES, LANES), simd.splat(0.0)
            for tap in range(1, taps):
                value = load(wide, cells[window * taps + tap] * LANES, LANES)
                wins = (value > best) | (value != value)
                best, offset = where(wins, value, best), where(wins, tap, offset)
            store(narrow, window * LANES, LANES, best)
            store(narrow, second + window * LANES, LANES, offset)
        write_run(y, image, channel, 0, y.pixels, narrow, 0)
        write_run(offsets, image, channel, 0, y.pixels, narrow, second)


@Kernel
def _route(
    part: int, parts: int, dx: Images, dy: Images, offsets: Images, cells: Array, wide: Array, narrow: Array
) -> None:
    taps, second = len(cells) // dy.pixels, dy.pixels * LANES
    for panel in range(*my_panels(dx, part, parts)):
        image, channel = locate(dx, panel)
        read_run(dy, image, channel, 0, dy.pixels, narrow, 0)
        read_run(offsets, image, channel, 0, dy.pixels, narrow, second)
        clear(wide, dx.pixels)
        for window in range(dy.pixels):
            gradient, offset = load(narrow, window * LANES, LANES), load(narrow, second + window * LANES, LANES)
            for tap in range(taps):
                at = cells[window * taps + tap] * LANES
                store(wide, at, LANES, load(wide, at, LANES) + where(offset == tap, gradient, 0.0))
        write_run(dx, image, channel, 0, dx.pixels, wide, 0)


@functools.lru_cache(maxsize=16)
def _cells(windows: Any) -> Tensor:
    return windows.nearest_cells(torch.device("cpu")).int()


def _launch(kernel: Kernel, windows: Any, wide: Images, narrow: Images, offsets: Images) -> None:
    cells = table(_cells(windows)) if narrow.pixels * windows.taps <= _REMEMBERED_CELLS else _cells.__wrapped__(windows)
    launch_on_panels(
        kernel, wide, narrow, offsets, cells, Scratch(wide.pixels * LANES), Scratch(2 * narrow.pixels * LANES)
    )


@repeatable()
def window_maxima(x: Tensor, windows: Any) -> tuple[Tensor, Tensor]:
    if not suits_panels(x) or windows.taps > 1 << 24:  # offsets are counted in floats
        return NotImplemented
    shape, form = (*x.shape[:2], *windows.counts), memory_format(x)
    y, offsets = fresh(shape, form, x.dtype), fresh(shape, form, windows.offset_dtype)
    _launch(_maxima, windows, images(x), y, offsets)
    return y.data, offsets.data


@repeatable()
def route_to_maxima(dy: Tensor, offsets: Tensor, windows: Any, form: torch.memory_format) -> Tensor:
    if not suits_panels(dy) or windows.taps > 1 << 24:
        return NotImplemented
    dx = fresh((*dy.shape[:2], *windows.sizes), form, dy.dtype)
    _launch(_route, windows, dx, images(dy), images(offsets))
    return dx.data

"""Pooling in any number of dimensions, 16 channels at a time.

The geometry arrives as a table of the cells in each window, so padding, dilation and adaptive bins are all one case.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import memory_format
from torch_backprop.kernels import simd
from torch_backprop.kernels.images import Images, fresh, images, read_run, write_run
from torch_backprop.kernels.runtime import Kernel, Scratch, ceil_div, parts_for, share
from torch_backprop.kernels.simd import LANES, Array, inlined, load, store, where


@inlined
def _panels(x: Images, part: int, parts: int) -> tuple[int, int]:
    return share(x.count * ceil_div(x.channels, LANES), part, parts)


@inlined
def _locate(x: Images, panel: int) -> tuple[int, int]:
    per_image = ceil_div(x.channels, LANES)
    return panel // per_image, panel % per_image * LANES


@inlined
def _clear(panel: Array, pixels: int) -> None:
    for at in range(0, pixels * LANES, LANES):
        store(panel, at, LANES, 0.0)


@Kernel
def _maxima(
    part: int, parts: int, x: Images, y: Images, offsets: Images, cells: Array, wide: Array, narrow: Array
) -> None:
    taps, second = len(cells) // y.pixels, y.pixels * LANES
    for panel in range(*_panels(x, part, parts)):
        image, channel = _locate(x, panel)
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
    for panel in range(*_panels(dx, part, parts)):
        image, channel = _locate(dx, panel)
        read_run(dy, image, channel, 0, dy.pixels, narrow, 0)
        read_run(offsets, image, channel, 0, dy.pixels, narrow, second)
        _clear(wide, dx.pixels)
        for window in range(dy.pixels):
            gradient, offset = load(narrow, window * LANES, LANES), load(narrow, second + window * LANES, LANES)
            for tap in range(taps):
                at = cells[window * taps + tap] * LANES
                store(wide, at, LANES, load(wide, at, LANES) + where(offset == tap, gradient, 0.0))
        write_run(dx, image, channel, 0, dx.pixels, wide, 0)


@Kernel
def _means(
    part: int, parts: int, x: Images, y: Images, divisors: Array, cells: Array, wide: Array, narrow: Array
) -> None:
    taps = len(cells) // y.pixels
    store(wide, x.pixels * LANES, LANES, 0.0)  # the cell that stands for padding
    for panel in range(*_panels(x, part, parts)):
        image, channel = _locate(x, panel)
        read_run(x, image, channel, 0, x.pixels, wide, 0)
        for window in range(y.pixels):
            total = simd.splat(0.0)
            for tap in range(taps):
                total += load(wide, cells[window * taps + tap] * LANES, LANES)
            store(narrow, window * LANES, LANES, total / divisors[window])
        write_run(y, image, channel, 0, y.pixels, narrow, 0)


@Kernel
def _spread(
    part: int, parts: int, dx: Images, dy: Images, divisors: Array, cells: Array, wide: Array, narrow: Array
) -> None:
    taps = len(cells) // dy.pixels
    for panel in range(*_panels(dx, part, parts)):
        image, channel = _locate(dx, panel)
        read_run(dy, image, channel, 0, dy.pixels, narrow, 0)
        _clear(wide, dx.pixels + 1)
        for window in range(dy.pixels):
            gradient = load(narrow, window * LANES, LANES) / divisors[window]
            for tap in range(taps):
                at = cells[window * taps + tap] * LANES
                store(wide, at, LANES, load(wide, at, LANES) + gradient)
        write_run(dx, image, channel, 0, dx.pixels, wide, 0)


def _launch(kernel: Kernel, cells: Tensor, wide: Images, narrow: Images, third: Images | Tensor) -> None:
    operands = [wide, narrow, third]
    if all(operand.pixel_step == 1 for operand in operands if isinstance(operand, Images)):
        # Planes are all alike, so a vector may span images, and is full however few the channels.
        planes = wide.count * wide.channels
        operands = [each._replace(count=1, channels=planes) if isinstance(each, Images) else each for each in operands]
    panels = math.ceil(wide.channels / LANES) * wide.count
    scratch = Scratch((wide.pixels + 1) * LANES), Scratch(2 * narrow.pixels * LANES)
    kernel(parts_for(panels, wide.data.numel()), *operands, cells.int(), *scratch)


def _suits(tensor: Tensor) -> bool:
    """With only a few planes most lanes would be empty, and the panel larger than the input."""
    return tensor.shape[0] * tensor.shape[1] >= LANES // 2 or paths.forced()


def window_maxima(x: Tensor, windows: Any) -> tuple[Tensor, Tensor]:
    if not _suits(x) or windows.taps > 1 << 24:  # offsets are counted in floats
        return NotImplemented
    shape, form = (*x.shape[:2], *windows.counts), memory_format(x)
    y, offsets = fresh(shape, form), fresh(shape, form, windows.offset_dtype)
    _launch(_maxima, windows.nearest_cells(x.device), images(x), y, offsets)
    return y.data, offsets.data


def route_to_maxima(dy: Tensor, offsets: Tensor, windows: Any, form: torch.memory_format) -> Tensor:
    if not _suits(dy) or windows.taps > 1 << 24:
        return NotImplemented
    dx = fresh((*dy.shape[:2], *windows.sizes), form)
    _launch(_route, windows.nearest_cells(dy.device), dx, images(dy), images(offsets))
    return dx.data


def window_means(x: Tensor, windows: Any, divisors: Tensor) -> Tensor:
    if not _suits(x):
        return NotImplemented
    y = fresh((*x.shape[:2], *windows.counts), memory_format(x))
    _launch(_means, windows.cells(x.device), images(x), y, divisors.contiguous())
    return y.data


def spread_over_windows(dy: Tensor, windows: Any, divisors: Tensor, form: torch.memory_format) -> Tensor:
    if not _suits(dy):
        return NotImplemented
    dx = fresh((*dy.shape[:2], *windows.sizes), form)
    _launch(_spread, windows.cells(dy.device), dx, images(dy), divisors.contiguous())
    return dx.data

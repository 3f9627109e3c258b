"""Max pooling in any number of dimensions, 16 channels at a time.

The geometry arrives as each window's ends along each axis, so padding, dilation and adaptive bins are all one case.
Channels-last tensors are read where they lie, and planes go through panels.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.layout import memory_format
from torch_backprop.core.paths import in_blocks
from torch_backprop.kernels import WITH_BFLOAT16, implements
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import (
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
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.cpu.runtime.recording import recorded, table
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, inlined, load, store, where
from torch_backprop.layers.pooling import maximum as formulas
from torch_backprop.layers.pooling.windows import Windows

_REMEMBERED_WINDOWS = 1 << 12  # a longer table takes little time beside the pooling itself
_MOST_TAPS_BACKWARD = 64  # it visits every tap, where the formula visits one


class Spans(NamedTuple):
    """Three axes. `ends` has each window's first and last cell, for one axis after another."""

    ends: Any
    counts: tuple[int, ...]
    sizes: tuple[int, ...]
    reaches: tuple[int, ...]
    dilations: tuple[int, ...]
    rows: Any  # scratch: where each row under one line of windows starts, and the offset of its first cell


@inlined
def _list_rows(spans: Spans, line: int) -> int:
    ends, found = spans.ends, 0
    deep, down = 2 * (line // spans.counts[1]), 2 * (spans.counts[0] + line % spans.counts[1])
    slab, offset = ends[deep], 0
    while slab <= ends[deep + 1]:
        row, first = ends[down], offset
        while row <= ends[down + 1]:
            spans.rows[found], spans.rows[found + 1] = (slab * spans.sizes[1] + row) * spans.sizes[2], first
            row, first, found = row + spans.dilations[1], first + spans.reaches[2], found + 2
        slab, offset = slab + spans.dilations[0], offset + spans.reaches[1] * spans.reaches[2]
    return found


@inlined
def _columns(spans: Spans, window: int) -> tuple[int, int]:
    at = 2 * (spans.counts[0] + spans.counts[1] + window)
    return spans.ends[at], spans.ends[at + 1]


@inlined
def _find_maxima(x: Pixels, y: Pixels, offsets: Pixels, spans: Spans, first: int, last: int, channels: int) -> None:
    """For these lines of windows."""
    for line in range(first, last):
        found = _list_rows(spans, line)
        for across in range(spans.counts[2]):
            (left, right), window = _columns(spans, across), line * spans.counts[2] + across
            for channel in range(0, channels, LANES):
                count, best, offset = channels - channel, simd.splat(-math.inf), simd.splat(0.0)
                for row in range(0, found, 2):
                    start, column, tap = x.start + channel + spans.rows[row] * x.step, left, spans.rows[row + 1]
                    while column <= right:
                        value = load(x.data, start + column * x.step, count)
                        wins = (value > best) | (value != value)
                        best, offset = where(wins, value, best), where(wins, tap, offset)
                        column, tap = column + spans.dilations[2], tap + 1
                store(y.data, y.start + window * y.step + channel, count, best)
                store(offsets.data, offsets.start + window * offsets.step + channel, count, offset)


@inlined
def _add_to_maxima(dx: Pixels, dy: Pixels, offsets: Pixels, spans: Spans, start: int, stop: int) -> None:
    for line in range(spans.counts[0] * spans.counts[1]):
        found = _list_rows(spans, line)
        for across in range(spans.counts[2]):
            (left, right), window = _columns(spans, across), line * spans.counts[2] + across
            for channel in range(start, stop, LANES):
                count = stop - channel
                gradient = load(dy.data, dy.start + window * dy.step + channel, count)
                offset = load(offsets.data, offsets.start + window * offsets.step + channel, count)
                for row in range(0, found, 2):
                    column, tap = left, spans.rows[row + 1]
                    while column <= right:
                        at = dx.start + (spans.rows[row] + column) * dx.step + channel
                        store(dx.data, at, count, load(dx.data, at, count) + where(offset == tap, gradient, 0.0))
                        column, tap = column + spans.dilations[2], tap + 1


@Kernel
def _maxima(
    part: int, parts: int, x: Images, y: Images, offsets: Images, spans: Spans, wide: Array, narrow: Array
) -> None:
    second = y.pixels * LANES
    panels = Pixels(wide, 0, LANES), Pixels(narrow, 0, LANES), Pixels(narrow, second, LANES)
    for panel in range(*my_panels(x, part, parts)):
        image, channel = locate(x, panel)
        read_run(x, image, channel, 0, x.pixels, wide, 0)
        _find_maxima(*panels, spans, 0, y.pixels // y.width, LANES)
        write_run(y, image, channel, 0, y.pixels, narrow, 0)
        write_run(offsets, image, channel, 0, y.pixels, narrow, second)


@Kernel
def _maxima_in_place(part: int, parts: int, x: Images, y: Images, offsets: Images, spans: Spans) -> None:
    lines = y.pixels // y.width
    first, last = share(y.count * lines, part, parts)
    for image in range(first // lines, ceil_div(last, lines)):
        ends = pixels_of(x, image), pixels_of(y, image), pixels_of(offsets, image)
        _find_maxima(*ends, spans, max(first - image * lines, 0), min(last - image * lines, lines), x.channels)


@Kernel
def _route(
    part: int, parts: int, dx: Images, dy: Images, offsets: Images, spans: Spans, wide: Array, narrow: Array
) -> None:
    second = dy.pixels * LANES
    panels = Pixels(wide, 0, LANES), Pixels(narrow, 0, LANES), Pixels(narrow, second, LANES)
    for panel in range(*my_panels(dx, part, parts)):
        image, channel = locate(dx, panel)
        read_run(dy, image, channel, 0, dy.pixels, narrow, 0)
        read_run(offsets, image, channel, 0, dy.pixels, narrow, second)
        clear(wide, dx.pixels)
        _add_to_maxima(*panels, spans, 0, LANES)
        write_run(dx, image, channel, 0, dx.pixels, wide, 0)


@Kernel
def _route_in_place(part: int, parts: int, dx: Images, dy: Images, offsets: Images, spans: Spans) -> None:
    (first, last), vectors = my_panels(dx, part, parts), ceil_div(dx.channels, LANES)
    for image in range(first // vectors, ceil_div(last, vectors)):
        start, stop = max(first - image * vectors, 0) * LANES, min((last - image * vectors) * LANES, dx.channels)
        for at in range(image * dx.image_step, (image + 1) * dx.image_step, dx.pixel_step):
            for channel in range(start, stop, LANES):
                store(dx.data, at + channel, stop - channel, 0.0)
        ends = pixels_of(dx, image), pixels_of(dy, image), pixels_of(offsets, image)
        _add_to_maxima(*ends, spans, start, stop)


def _spans(windows: Windows, like: Tensor) -> Spans:
    axes = windows.axes
    pairs = [torch.stack(axis.ends(some), 1).int() for axis in axes for some in in_blocks(axis.count, 1, like)]
    ends = torch.cat([torch.zeros(3 - len(axes), 2, dtype=torch.int32, device="cpu"), *pairs])
    names = "count", "size", "reach", "dilation"
    counts, sizes, reaches, dilations = ((1, 1, *(int(getattr(axis, name)) for axis in axes))[-3:] for name in names)
    listed = table(ends) if len(ends) <= _REMEMBERED_WINDOWS else ends
    return Spans(listed, counts, sizes, reaches, dilations, Scratch(2 * reaches[0] * reaches[1], torch.int64))


def _launch(kernel: Kernel, in_place: Kernel, windows: Windows, wide: Images, narrow: Images, offsets: Images) -> None:
    batches, spans = as_planes(wide, narrow, offsets), _spans(windows, wide.data)
    parts = parts_for(panels_in(batches[0]), wide.data.numel())
    if min(each.pixel_step for each in batches) > 1 and wide.data.dtype is torch.float32:  # sums need float32
        in_place(parts, *batches, spans)
    else:
        kernel(parts, *batches, spans, Scratch(wide.pixels * LANES), Scratch(2 * narrow.pixels * LANES))


def _worth_panels(tensor: Tensor, windows: Windows) -> bool:
    """With a few huge planes and few windows, the threads' panels would be most of the peak."""
    planes, pixels = tensor.shape[0] * tensor.shape[1], math.prod(windows.sizes)
    return suits_panels(tensor) and not (planes < 4 * LANES and pixels > max(16 * math.prod(windows.counts), 1 << 16))


@implements(formulas.max_pool, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def max_pool(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    if windows.taps > 1 << 24 or max(windows.sizes) >= 1 << 31:  # offsets are counted in floats
        return NotImplemented
    shape, form = (*x.shape[:2], *windows.counts), memory_format(x)
    batches: Any = images(x), fresh(shape, form, x.dtype), fresh(shape, form, windows.offset_dtype)
    if _worth_panels(x, windows):
        _launch(_maxima, _maxima_in_place, windows, *batches)
    else:  # read where they lie, with each plane as an image of its own
        if form == torch.contiguous_format:
            planes = (images(x.contiguous()), *batches[1:])
            batches = tuple(
                each._replace(count=len(x) * x.shape[1], channels=1, image_step=each.pixels) for each in planes
            )
        _maxima_in_place(
            parts_for(math.prod(shape[:-1]), math.prod(shape) * windows.taps), *batches, _spans(windows, x)
        )
    return batches[1].data, batches[2].data


@implements(formulas.max_pool_backward, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def max_pool_backward(dy: Tensor, offsets: Tensor, windows: Windows, form: torch.memory_format) -> Tensor:
    if not _worth_panels(dy, windows) or windows.taps > _MOST_TAPS_BACKWARD or max(windows.sizes) >= 1 << 31:
        return NotImplemented
    dx = fresh((*dy.shape[:2], *windows.sizes), form, dy.dtype)
    _launch(_route, _route_in_place, windows, dx, images(dy), images(offsets))
    return dx.data

"""Average pooling, interpolation and padding, and their adjoints: each pixel is a weighted sum of others.

Channels-last tensors are read where they lie. Planes go through panels, a band of rows at a time.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.kernels import WITH_BFLOAT16, implements
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import (
    Images,
    Pixels,
    as_planes,
    fresh,
    images,
    locate,
    panels_in,
    pixels_of,
    read_run,
    suits_panels,
    write_run,
)
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.cpu.runtime.recording import recorded, table
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, inlined, load, store
from torch_backprop.layers.resampling import weighted_sum as formulas
from torch_backprop.layers.resampling.weighted_sum import Resampler

_BAND_PIXELS = 2048


class Taps(NamedTuple):
    """Line n sums the entries from `starts[n]` to `starts[n + 1]`. The three axes' lines follow one another."""

    starts: Any
    cells: Any
    weights: Any
    sizes: tuple[int, ...]
    counts: tuple[int, ...]


class Rows(NamedTuple):
    """The rows that one row of the result sums."""

    starts: Any
    weights: Any


@inlined
def _list_rows(taps: Taps, slab: int, row: int, rows: Rows) -> int:
    found, line = 0, taps.counts[0] + row
    for deep in range(taps.starts[slab], taps.starts[slab + 1]):
        for down in range(taps.starts[line], taps.starts[line + 1]):
            rows.starts[found] = (taps.cells[deep] * taps.sizes[1] + taps.cells[down]) * taps.sizes[2]
            rows.weights[found], found = taps.weights[deep] * taps.weights[down], found + 1
    return found


@inlined
def _sum_row(taps: Taps, rows: Rows, found: int, x: Pixels, y: Pixels, first: int, channels: int) -> None:
    """Up to four vectors of channels share the work of finding each tap."""
    for column in range(taps.counts[2]):
        line = taps.counts[0] + taps.counts[1] + column
        if found == 1 and taps.starts[line + 1] - taps.starts[line] == 1:  # as in padding and nearest neighbours
            entry, to = taps.starts[line], y.start + (first + column) * y.step
            weight, at = taps.weights[entry] * rows.weights[0], x.start + (rows.starts[0] + taps.cells[entry]) * x.step
            for channel in range(0, channels, LANES):
                store(y.data, to + channel, channels - channel, weight * load(x.data, at + channel, channels - channel))
            continue
        for channel in range(0, channels, 4 * LANES):
            a = b = c = d = simd.splat(0.0)
            left, to = channels - channel, y.start + (first + column) * y.step + channel
            for entry in range(taps.starts[line], taps.starts[line + 1]):
                for row in range(found):
                    weight = taps.weights[entry] * rows.weights[row]
                    at = x.start + (rows.starts[row] + taps.cells[entry]) * x.step + channel
                    a += weight * load(x.data, at, left)
                    if left > LANES:
                        b += weight * load(x.data, at + LANES, left - LANES)
                    if left > 2 * LANES:
                        c += weight * load(x.data, at + 2 * LANES, left - 2 * LANES)
                    if left > 3 * LANES:
                        d += weight * load(x.data, at + 3 * LANES, left - 3 * LANES)
            for vector in (a, b, c, d):
                if left > 0:
                    store(y.data, to, left, vector)
                to, left = to + LANES, left - LANES


@Kernel
def _in_place(part: int, parts: int, x: Images, y: Images, taps: Taps, rows: Rows) -> None:
    lines = taps.counts[0] * taps.counts[1]
    for number in range(*share(x.count * lines, part, parts)):
        image, line = number // lines, number % lines
        found = _list_rows(taps, line // taps.counts[1], line % taps.counts[1], rows)
        _sum_row(taps, rows, found, pixels_of(x, image), pixels_of(y, image), line * taps.counts[2], x.channels)


@Kernel
def _in_panels(
    part: int, parts: int, x: Images, y: Images, taps: Taps, rows: Rows, band: int, source: Array, target: Array
) -> None:
    bands, wide, narrow = ceil_div(taps.counts[0], band), taps.sizes[1] * taps.sizes[2], taps.counts[1] * taps.counts[2]
    for number in range(*share(x.count * ceil_div(x.channels, LANES) * bands, part, parts)):
        (image, channel), top = locate(x, number // bands), number % bands * band
        bottom, low, high = min(top + band, taps.counts[0]), taps.sizes[0], 0
        for entry in range(taps.starts[top], taps.starts[bottom]):
            low, high = min(low, taps.cells[entry]), max(high, taps.cells[entry] + 1)
        read_run(x, image, channel, low * wide, (high - low) * wide, source, 0)
        ends = Pixels(source, -low * wide * LANES, LANES), Pixels(target, -top * narrow * LANES, LANES)
        for slab in range(top, bottom):
            for row in range(taps.counts[1]):
                _sum_row(
                    taps, rows, _list_rows(taps, slab, row, rows), *ends, slab * narrow + row * taps.counts[2], LANES
                )
        write_run(y, image, channel, top * narrow, (bottom - top) * narrow, target, 0)


def _entries(axis: Resampler | None, adjoint: bool) -> tuple[Tensor, Tensor, Tensor]:
    """How many entries each line of the axis has, and their cells and weights. None is an axis of length 1."""
    if axis is None:
        return torch.tensor([1], device="cpu"), torch.tensor([0], device="cpu"), torch.ones(1, device="cpu").float()
    cells, weights = axis.table(torch.arange(axis.count, device="cpu"), torch.float32)
    real = cells < axis.size
    lines, cells, weights = real.nonzero()[:, 0], cells[real], weights[real]
    if not adjoint:
        return lines.bincount(minlength=axis.count), cells, weights
    order = cells.argsort(stable=True)
    return cells.bincount(minlength=axis.size), lines[order], weights[order]


@functools.lru_cache(maxsize=64)
def _taps(axes: tuple[Resampler, ...], adjoint: bool) -> tuple[Taps, int, int, int]:
    """Also the most rows in a sum, the slabs in a band, and the most slabs that a band reads."""
    three = (axes[0], *[None] * (3 - len(axes)), *axes[1:])
    sizes, counts = (tuple(getattr(axis, name, 1) for axis in three) for name in ("size", "count"))
    sizes, counts = (counts, sizes) if adjoint else (sizes, counts)
    lengths, cells, weights = zip(*(_entries(axis, adjoint) for axis in three), strict=True)
    starts = torch.constant_pad_nd(torch.cat(lengths).cumsum(0), (1, 0))
    band = max(_BAND_PIXELS * counts[0] // max(math.prod(sizes), math.prod(counts)), min(4, counts[0]))
    read = cells[0].tensor_split(starts[band : counts[0] : band].tolist())
    reach = max(int(each.max() - each.min()) + 1 if len(each) else 0 for each in read)
    most = int(lengths[0].max() * lengths[1].max())
    return Taps(starts, torch.cat(cells), torch.cat(weights), sizes, counts), most, min(band, counts[0]), reach


def _run(tensor: Tensor, axes: tuple[Any, ...], form: torch.memory_format, adjoint: bool) -> Tensor:
    entries = max(axis.count * axis.taps for axis in axes)  # listing one takes as much memory as ten floats
    if not suits_panels(tensor) or entries > max(tensor.numel() // 10, 1 << 16):
        return NotImplemented
    shape = (*tensor.shape[:2], *(axis.size if adjoint else axis.count for axis in axes))
    x, y = images(tensor), fresh(shape, form, tensor.dtype)
    taps, most, band, reach = _taps(axes, adjoint)
    for each in taps[:3]:
        table(each)
    rows, work = Rows(Scratch(most, torch.int64), Scratch(most)), max(tensor.numel(), y.data.numel())
    if min(x.pixel_step, y.pixel_step) > 1:
        _in_place(parts_for(y.count * y.pixels // taps.counts[2], work), x, y, taps, rows)
    else:
        x, y = as_planes(x, y)
        panels = Scratch(reach * x.pixels // taps.sizes[0] * LANES), Scratch(band * y.pixels // taps.counts[0] * LANES)
        _in_panels(parts_for(panels_in(x) * math.ceil(taps.counts[0] / band), work), x, y, taps, rows, band, *panels)
    return y.data


@implements(formulas.resample, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def resample(x: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    return _run(x, axes, form, adjoint=False)


@implements(formulas.resample_adjoint, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def resample_adjoint(dy: Tensor, axes: tuple[Resampler, ...], form: torch.memory_format) -> Tensor:
    return _run(dy, axes, form, adjoint=True)

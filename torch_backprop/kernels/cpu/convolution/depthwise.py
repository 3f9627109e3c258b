"""Convolution with one filter for each channel, 16 channels at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_backprop.kernels.cpu.runtime import allocation, simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import (
    Images,
    Patch,
    clear,
    filters_of,
    locate,
    my_panels,
    patch_scratch,
    read_patch,
    read_run,
    write_run,
)
from torch_backprop.kernels.cpu.runtime.launch import Kernel, parts_for
from torch_backprop.kernels.cpu.runtime.reduction import summed
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, Vector, fill, inlined, load, store
from torch_backprop.layers.convolution import Geometry

_ABREAST = 4  # columns, and as many again in the next row: sums in flight at once
_load_abreast = simd.load_each(_ABREAST)


class Axis(NamedTuple):
    taps: int
    stride: int
    padding: int
    dilation: int


def _axes(shape: Sequence[int], geometry: Geometry) -> tuple[Axis, ...]:
    """A line is an image of one row."""
    axes = zip(shape[2:], geometry.stride, geometry.padding, geometry.dilation, strict=True)
    return (Axis(1, 1, 0, 1), *(Axis(*each) for each in axes))[-2:]


def _reach(axis: Axis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1


@inlined
def _plus_times(sums: Any, values: Any, factor: Vector) -> Any:
    (a, b, c, d), (p, q, r, s) = sums, values
    return a + p * factor, b + q * factor, c + r * factor, d + s * factor


@inlined
def _store_some(panel: Array, at: int, count: int, vectors: Any) -> None:
    for place, vector in enumerate(vectors):
        if place < count:
            store(panel, at + place * LANES, LANES, vector)


@Kernel
def _convolve(
    part: int,
    parts: int,
    x: Images,
    weight: Images,
    bias: Array,
    y: Images,
    axes: Any,
    spacing: tuple[int, int],
    flip: int,
    patch: Patch,
    panel: Array,
    taps: Array,
    out: Array,
) -> None:
    """With a `spacing` above 1, x is first spread out over zeros, which makes this a transposed convolution."""
    down, across = axes
    clear(panel, patch.height * patch.width + _ABREAST * across.stride)
    for mine in range(*my_panels(x, part, parts)):
        image, channel = locate(x, mine)
        if spacing[0] == spacing[1] == 1:
            read_patch(x, image, channel, patch, panel)
        else:
            read_run(x, image, channel, 0, x.pixels, out, 0)
            for row in range(x.pixels // x.width):
                for column in range(x.width):
                    i, j = row * spacing[0] - patch.top, column * spacing[1] - patch.left
                    if 0 <= i < patch.height and 0 <= j < patch.width:
                        store(
                            panel,
                            (i * patch.width + j) * LANES,
                            LANES,
                            load(out, (row * x.width + column) * LANES, LANES),
                        )
        read_run(weight, 0, channel, 0, weight.pixels, taps, 0)
        shift, step = load(bias, channel, len(bias) - channel), across.stride * LANES
        height, width = y.pixels // y.width, y.width
        for row in range(0, height, 2):
            below = down.stride * patch.width * LANES if row + 1 < height else 0
            for column in range(0, width, _ABREAST):
                upper = lower = shift, shift, shift, shift
                number = (weight.pixels - 1) * LANES if flip else 0
                for i in range(down.taps):
                    at = ((row * down.stride + i * down.dilation) * patch.width + column * across.stride) * LANES
                    for _ in range(across.taps):
                        tap = load(taps, number, LANES)
                        upper = _plus_times(upper, _load_abreast(panel, at, step, LANES), tap)
                        lower = _plus_times(lower, _load_abreast(panel, at + below, step, LANES), tap)
                        at, number = at + across.dilation * LANES, number + (-LANES if flip else LANES)
                _store_some(out, (row * width + column) * LANES, width - column, upper)
                _store_some(out, ((row + 1) * width + column) * LANES, width - column, lower)
        write_run(y, image, channel, 0, y.pixels, out, 0)


@Kernel
def _correlate(
    part: int,
    parts: int,
    x: Images,
    dy: Images,
    dweight: Images,
    axes: Any,
    patch: Patch,
    panel: Array,
    gradients: Array,
    sums: Array,
) -> None:
    """`sums` is (vectors of channels, taps, 16), and `dweight` has an image for each thread."""
    fill(sums, 0.0)
    down, across = axes
    clear(panel, patch.height * patch.width + _ABREAST * across.dilation)
    for number in range(*my_panels(x, part, parts)):
        image, channel = locate(x, number)
        read_patch(x, image, channel, patch, panel)
        read_run(dy, image, channel, 0, dy.pixels, gradients, 0)
        zero, step = simd.splat(0.0), across.stride * LANES
        for i in range(down.taps):
            for j in range(0, across.taps, _ABREAST):  # neighbouring taps share each gradient
                corner, totals = i * down.dilation * patch.width + j * across.dilation, (zero, zero, zero, zero)
                for row in range(dy.pixels // dy.width):
                    at, first = (corner + row * down.stride * patch.width) * LANES, row * dy.width * LANES
                    line = zero, zero, zero, zero
                    for column in range(dy.width):
                        pixels = _load_abreast(panel, at + column * step, across.dilation * LANES, LANES)
                        line = _plus_times(line, pixels, load(gradients, first + column * LANES, LANES))
                    totals = _plus_times(totals, line, zero + 1.0)
                at = channel * dweight.pixels + (i * across.taps + j) * LANES
                for place, total in enumerate(totals):
                    if j + place < across.taps:
                        store(sums, at + place * LANES, LANES, load(sums, at + place * LANES, LANES) + total)
    for channel in range(0, x.channels, LANES):
        write_run(dweight, part, channel, 0, dweight.pixels, sums, channel * dweight.pixels)


def _patch(axes: tuple[Axis, ...], y: Images) -> Patch:
    return Patch(-axes[0].padding, -axes[1].padding, _reach(axes[0], y.pixels // y.width), _reach(axes[1], y.width))


def _parts(x: Images) -> int:
    return parts_for(x.count * -(-x.channels // LANES), x.data.numel())


def _run(
    x: Images, weight: Tensor, bias: Tensor, y: Images, axes: tuple[Axis, ...], spacing: tuple[int, ...], flip: bool
) -> Tensor:
    patch, filters = _patch(axes, y), filters_of(weight.contiguous())
    panel = patch_scratch(patch.height * patch.width + _ABREAST * axes[1].stride)
    scratch = panel, Scratch(filters.pixels * LANES), Scratch((max(x.pixels, y.pixels) + y.width) * LANES)
    _convolve(_parts(x), x, filters, bias, y, axes, spacing, flip, patch, *scratch)
    return y.data


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Geometry, y: Images) -> Tensor:
    return _run(x, weight, bias, y, _axes(weight.shape, geometry), (1, 1), flip=False)


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Geometry, dx: Images) -> Tensor:
    axes = tuple(
        Axis(taps, 1, (taps - 1) * gap - padding, gap) for taps, _, padding, gap in _axes(weight.shape, geometry)
    )
    return _run(dy, weight, bias, dx, axes, (1, *geometry.stride)[-2:], flip=True)


def weight_gradient(dy: Images, x: Images, shape: tuple[int, ...], geometry: Geometry) -> Tensor:
    axes, parts = _axes(shape, geometry), _parts(x)
    patch, pieces, taps = _patch(axes, dy), allocation.dense(parts * shape[0], *shape[1:]), math.prod(shape[2:])
    dweight = Images(pieces, parts, x.channels, taps, shape[-1], x.channels * taps, taps, 1)
    scratch = Scratch(dy.pixels * LANES), Scratch(math.ceil(x.channels / LANES) * taps * LANES)
    _correlate(
        parts,
        x,
        dy,
        dweight,
        axes,
        patch,
        patch_scratch(patch.height * patch.width + _ABREAST * axes[1].dilation),
        *scratch,
    )
    return summed(pieces, shape)

"""Any ungrouped convolution as a matrix product, with each block's receptive fields laid out as rows in the cache.

oneDNN does the same arithmetic, but first copies whole NCHW tensors into a layout of its own, and back afterwards.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.kernels.blocks import Block, Schedule, block_at, schedule, task_at
from torch_backprop.kernels.images import (
    Images,
    Patch,
    clear,
    patch_scratch,
    read_patch,
    summed_over_groups,
    write_patch,
)
from torch_backprop.kernels.microkernel import PANEL, Matrix, Packed, multiply, pack, packed_size, scratch_matrix
from torch_backprop.kernels.runtime import Kernel, Scratch, ceil_div, share
from torch_backprop.kernels.simd import LANES, Array, copy_transposed, device_function, inlined, load, store

_FIELD_BYTES = 400 << 10  # a block's receptive fields


class Axis(NamedTuple):
    taps: int
    stride: int
    padding: int
    dilation: int


def axes_of(shape: Any, geometry: Any) -> tuple[Axis, ...]:
    return tuple(
        Axis(*each) for each in zip(shape[2:], geometry.stride, geometry.padding, geometry.dilation, strict=True)
    )


def reach(axis: Axis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1


_reach = inlined(reach)
_POINT = (Axis(1, 1, 0, 1), Axis(1, 1, 0, 1))


@inlined
def patch_under(block: Block, down: Axis, across: Axis) -> Patch:
    top, left = block.row * down.stride - down.padding, block.column * across.stride - across.padding
    return Patch(top, left, _reach(down, block.rows), _reach(across, block.columns))


@device_function
def _read_fields(x: Images, block: Block, axes: Any, start: int, stop: int, panel: Array, fields: Matrix) -> None:
    """A row for each pixel of the block, holding channels `start` to `stop` of each tap in turn."""
    down, across = axes
    patch, channels = patch_under(block, down, across), stop - start
    clear(panel, patch.height * patch.width)
    for image in range(block.images):
        for channel in range(start, stop, LANES):
            read_patch(x, block.image + image, channel, patch, panel)
            lanes = LANES if channels < LANES else stop - channel  # with few channels the next tap covers the excess
            for row in range(block.rows):
                first = fields.start + (image * block.rows + row) * block.columns * fields.row_step + channel - start
                for i in range(down.taps):
                    for j in range(across.taps):
                        source = ((row * down.stride + i * down.dilation) * patch.width + j * across.dilation) * LANES
                        target = first + (i * across.taps + j) * channels
                        for column in range(block.columns):
                            value = load(panel, source + column * across.stride * LANES, LANES)
                            store(fields.data, target + column * fields.row_step, lanes, value)


@device_function
def _write_pixels(y: Images, block: Block, start: int, stop: int, bias: Array, panel: Array, products: Array) -> None:
    patch, pixels = Patch(block.row, block.column, block.rows, block.columns), block.rows * block.columns
    for image in range(block.images):
        for channel in range(start, stop, LANES):
            shift, first = load(bias, channel, len(bias) - channel), image * pixels * PANEL + channel - start
            for pixel in range(pixels):
                store(panel, pixel * LANES, LANES, load(products, first + pixel * PANEL, LANES) + shift)
            write_patch(y, block.image + image, channel, patch, panel)


@Kernel
def _convolve(
    part: int,
    parts: int,
    x: Images,
    weight: Array,
    bias: Array,
    y: Images,
    axes: Any,
    plan: Schedule,
    panel: Array,
    fields: Matrix,
    filters: Array,
    products: Array,
) -> None:
    """`weight` is (outputs, taps, inputs)."""
    depth = len(weight) // y.channels
    for job in range(*share(plan.slices * plan.groups, part, parts)):
        start, stop, _, first, last = task_at(plan, job, y.channels)
        pack(Matrix(weight, start * depth, 1, depth), depth, stop - start, filters)
        for number in range(first, last):
            block = block_at(plan, number)
            pixels = block.images * block.rows * block.columns
            _read_fields(x, block, axes, 0, x.channels, panel, fields)
            for channel in range(start, stop, PANEL):
                width = min(PANEL, stop - channel)
                multiply(
                    fields,
                    Packed(filters, (channel - start) * depth, 0),
                    Matrix(products, 0, PANEL, 1),
                    pixels,
                    depth,
                    width,
                    False,
                )
                _write_pixels(y, block, channel, channel + width, bias, panel, products)


@Kernel
def _correlate(
    part: int,
    parts: int,
    x: Images,
    dy: Images,
    dweight: Array,
    axes: Any,
    point: Any,
    plan: Schedule,
    panel: Array,
    fields: Matrix,
    sums: Array,
    gradients: Array,
) -> None:
    """`dweight` is (groups of blocks, outputs, taps, inputs)."""
    depth = len(dweight) // (plan.groups * dy.channels)
    for job in range(*share(plan.slices * plan.groups, part, parts)):
        start, stop, group, first, last = task_at(plan, job, dy.channels)
        for number in range(first, last):
            block = block_at(plan, number)
            pixels = block.images * block.rows * block.columns
            _read_fields(x, block, axes, 0, x.channels, panel, fields)
            for channel in range(start, stop, PANEL):
                width = min(PANEL, stop - channel)
                _read_fields(
                    dy,
                    block,
                    point,
                    channel,
                    channel + ceil_div(width, LANES) * LANES,
                    panel,
                    Matrix(gradients, 0, PANEL, 1),
                )
                a, c = Matrix(fields.data, 0, 1, fields.row_step), Matrix(sums, (channel - start) * depth, PANEL, 1)
                multiply(a, Packed(gradients, 0, 0), c, depth, pixels, width, number > first)
        for column in range(0, stop - start, LANES):
            for row in range(0, depth, LANES):
                source, target = (
                    (column // PANEL * depth + row) * PANEL + column % PANEL,
                    (group * dy.channels + start + column) * depth + row,
                )
                copy_transposed(
                    sums,
                    source,
                    PANEL,
                    (depth - row, LANES),
                    (stop - start - column, depth - row),
                    dweight,
                    target,
                    depth,
                )


@Kernel
def _scatter(
    part: int,
    parts: int,
    dy: Images,
    weight: Array,
    bias: Array,
    dx: Images,
    axes: Any,
    point: Any,
    plan: Schedule,
    panel: Array,
    rows: Matrix,
    filters: Array,
    shares: Matrix,
    planes: Array,
) -> None:
    """`weight` is (outputs, taps, inputs). A block is whole images, whose padded gradients add up in `planes`."""
    down, across = axes
    taps, height = down.taps * across.taps, dx.pixels // dx.width
    patch = Patch(
        -down.padding,
        -across.padding,
        max(_reach(down, plan.rows), height + down.padding),
        max(_reach(across, plan.columns), dx.width + across.padding),
    )
    plane, band = (
        (patch.height * patch.width + 1) * LANES,
        len(shares.data) // (shares.row_step * plan.block_images * plan.columns),
    )
    for job in range(*share(plan.slices * plan.groups, part, parts)):
        start, stop, _, first, last = task_at(plan, job, dx.channels)
        width = stop - start
        size = dy.channels * ceil_div(width, PANEL) * PANEL
        for tap in range(taps):
            pack(
                Matrix(weight, tap * dx.channels + start, taps * dx.channels, 1),
                dy.channels,
                width,
                filters[tap * size :],
            )
        vectors = ceil_div(width, LANES)
        for number in range(first, last):
            whole = block_at(plan, number)
            for which in range(whole.images * vectors):
                channel = start + which % vectors * LANES
                shift = load(bias, channel, len(bias) - channel)
                for at in range(which * plane, (which + 1) * plane, LANES):
                    store(planes, at, LANES, shift)
            for top in range(0, plan.rows, band):
                block = Block(whole.image, whole.images, top, min(band, plan.rows - top), 0, plan.columns)
                _read_fields(dy, block, point, 0, dy.channels, panel, rows)
                for tap in range(taps):
                    b = Packed(filters, tap * size, dy.channels * PANEL)
                    multiply(rows, b, shares, block.images * block.rows * block.columns, dy.channels, width, False)
                    corner = (
                        top * down.stride + tap // across.taps * down.dilation
                    ) * patch.width + tap % across.taps * across.dilation
                    for which in range(block.images * vectors):
                        for row in range(block.rows):
                            source = (
                                which // vectors * block.rows + row
                            ) * block.columns * shares.row_step + which % vectors * LANES
                            target = which * plane + (corner + row * down.stride * patch.width) * LANES
                            for column in range(block.columns):
                                at = target + column * across.stride * LANES
                                store(
                                    planes,
                                    at,
                                    LANES,
                                    load(planes, at, LANES)
                                    + load(shares.data, source + column * shares.row_step, LANES),
                                )
            for which in range(whole.images * vectors):
                # A patch's spare room is the next plane, so they are written last to first.
                mine = whole.images * vectors - 1 - which
                write_patch(
                    dx, whole.image + mine // vectors, start + mine % vectors * LANES, patch, planes[mine * plane :]
                )


def _taps_then_inputs(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).contiguous()


def _plan(y: Images, depth: int, axes: tuple[Axis, ...]) -> tuple[Schedule, Scratch, Matrix, Scratch, Scratch]:
    most = min(max(_FIELD_BYTES // (4 * depth), 96), 256)
    plan = schedule((y.count, y.pixels // y.width, y.width), most, y.channels, depth, torch.get_num_threads())
    panel = patch_scratch(reach(axes[0], plan.block_rows) * reach(axes[1], plan.block_columns))
    return (
        plan,
        panel,
        scratch_matrix(plan.tiles, depth + LANES - 1),
        Scratch(packed_size(depth, plan.slice_width)),
        Scratch(plan.tiles * PANEL),
    )


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Any, y: Images) -> Tensor:
    axes = axes_of(weight.shape, geometry)
    plan = _plan(y, weight[0].numel(), axes)
    _convolve(plan[0].parts(torch.get_num_threads()), x, _taps_then_inputs(weight), bias, y, axes, *plan)
    return y.data


def weight_gradient(dy: Images, x: Images, shape: tuple[int, ...], geometry: Any) -> Tensor:
    axes = axes_of(shape, geometry)
    plan = _plan(dy, math.prod(shape[1:]), axes)
    with_groups = x.data.new_empty(plan[0].groups * shape[0], *shape[2:], shape[1])
    _correlate(plan[0].parts(torch.get_num_threads()), x, dy, with_groups, axes, _POINT, *plan)
    return summed_over_groups(with_groups, (shape[0], *shape[2:], shape[1])).movedim(-1, 1)


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Any, dx: Images) -> Tensor:
    axes, height, taps = axes_of(weight.shape, geometry), dy.pixels // dy.width, weight[0, 0].numel()
    padded = math.prod(
        max(reach(axis, outputs), size + axis.padding)
        for axis, outputs, size in zip(axes, (height, dy.width), (dx.pixels // dx.width, dx.width), strict=True)
    )
    # Counting each image as one tile keeps it whole. The planes of a slice must stay small too.
    plan = schedule(
        (dy.count, 1, 1),
        max(96 // dy.pixels, 1),
        dx.channels,
        max(taps * dy.channels, 8 * padded),
        torch.get_num_threads(),
        dy.pixels,
    )
    plan = plan._replace(rows=height, columns=dy.width, block_rows=height, block_columns=dy.width)
    pixels = plan.block_images * dy.width * min(max(128 // dy.width, 1), height)
    planes = Scratch((plan.block_images * plan.slice_width // LANES + 1) * (padded + 1) * LANES)
    scratch = (
        patch_scratch(pixels),
        scratch_matrix(pixels, dy.channels),
        Scratch(taps * packed_size(dy.channels, plan.slice_width)),
        scratch_matrix(pixels, plan.slice_width),
        planes,
    )
    _scatter(plan.parts(torch.get_num_threads()), dy, _taps_then_inputs(weight), bias, dx, axes, _POINT, plan, *scratch)
    return dx.data

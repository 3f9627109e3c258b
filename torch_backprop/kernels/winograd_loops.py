"""The loops of Winograd convolution.

A thread takes a block of tiles small enough to stay in its cache, transforms it, does 36 matrix products over the
channels, and transforms back. Work is split by blocks and by slices of the output channels, so threads share nothing.
"""

from typing import Any, NamedTuple

from torch_backprop.kernels import simd
from torch_backprop.kernels.images import Images, clear, read_run, write_run
from torch_backprop.kernels.microkernel import PANEL, multiply
from torch_backprop.kernels.runtime import Kernel, ceil_div, share
from torch_backprop.kernels.simd import LANES, Array, device_function, inlined, load, store
from torch_backprop.kernels.winograd_transforms import (
    recover_filter,
    recover_tile,
    transform_filter,
    transform_gradient,
    transform_patch,
)

TILE, POINTS = 4, 36


class Matrices(NamedTuple):
    """36 matrices, one for each point of a transformed tile, with their columns in panels."""

    data: Any
    point_step: int
    row_step: int
    panel_step: int


class Schedule(NamedTuple):
    """How the tiles (images x rows x columns) are cut into blocks, and the blocks and channels into tasks."""

    images: int
    rows: int
    columns: int
    block_images: int
    block_rows: int
    block_columns: int
    blocks: int
    groups: int  # of blocks
    slices: int  # of output channels
    slice_width: int
    top_padding: int
    left_padding: int


class Block(NamedTuple):
    image: int
    images: int
    row: int
    rows: int
    column: int
    columns: int


@device_function
def _block(plan: Schedule, number: int) -> Block:
    across, down = ceil_div(plan.columns, plan.block_columns), ceil_div(plan.rows, plan.block_rows)
    image = number // (across * down) * plan.block_images
    row, column = number // across % down * plan.block_rows, number % across * plan.block_columns
    images, rows = min(plan.block_images, plan.images - image), min(plan.block_rows, plan.rows - row)
    return Block(image, images, row, rows, column, min(plan.block_columns, plan.columns - column))


@inlined
def _place(matrices: Matrices, row: int, column: int) -> tuple[int, int, int]:
    """Where the 6x6 transformed values of one row and 16 columns lie."""
    start = row * matrices.row_step + column // PANEL * matrices.panel_step + column % PANEL
    return start, 6 * matrices.point_step, matrices.point_step


def _tile_reader(transform: Any, overlap: int) -> Any:
    @device_function
    def read_tiles(
        source: Images, block: Block, padding: tuple[int, int], channels: tuple[int, int], panel: Array, out: Matrices
    ) -> None:
        """Transform a block's tiles into the rows of `out`."""
        top, left = block.row * TILE - padding[0], block.column * TILE - padding[1]
        height, width = block.rows * TILE + overlap, block.columns * TILE + overlap
        first, last = max(left, 0), min(left + width, source.width)
        inside = range(max(top, 0), min(top + height, source.pixels // source.width))
        clear(panel, height * width)
        for image in range(block.images):
            for channel in range(channels[0], channels[1], LANES):
                for y in inside:
                    at = ((y - top) * width + first - left) * LANES
                    read_run(source, block.image + image, channel, y * source.width + first, last - first, panel, at)
                for row in range(block.rows):
                    for column in range(block.columns):
                        place = _place(out, (image * block.rows + row) * block.columns + column, channel - channels[0])
                        transform(panel, ((row * width + column) * TILE * LANES, width * LANES, LANES), out.data, place)

    return read_tiles


_read_patches = _tile_reader(transform_patch, 2)
_read_gradients = _tile_reader(transform_gradient, 0)


@device_function
def _write_tiles(y: Images, block: Block, start: int, stop: int, bias: Array, panel: Array, products: Matrices) -> bool:
    """Transform channels `start` to `stop` of a block back. False if a value is not finite."""
    top, left, width = block.row * TILE, block.column * TILE, block.columns * TILE
    rows, columns = min(block.rows * TILE, y.pixels // y.width - top), min(width, y.width - left)
    broken = simd.first_lanes(0)
    for image in range(block.images):
        for channel in range(start, stop, LANES):
            for row in range(block.rows):
                for column in range(block.columns):
                    place = _place(products, (image * block.rows + row) * block.columns + column, channel - start)
                    recover_tile(
                        products.data, place, panel, ((row * width + column) * TILE * LANES, width * LANES, LANES)
                    )
            shift = load(bias, channel, len(bias) - channel)
            for row in range(rows):
                for at in range(row * width * LANES, (row * width + columns) * LANES, LANES):
                    value = load(panel, at, LANES) + shift
                    store(panel, at, LANES, value)
                    broken |= value - value != 0.0
                pixel = (top + row) * y.width + left
                write_run(y, block.image + image, channel, pixel, columns, panel, row * width * LANES)
    return simd.mask_bits(broken) == 0


@device_function
def _read_filters(weight: Images, flip: bool, start: int, stop: int, panel: Array, out: Matrices) -> bool:
    """Transform the filters of output channels `start` to `stop`. `weight` has an image for each input channel.

    False if a quarter of some filter is zeros or round numbers, as in an identity, pruned or Sobel filter. Direct
    convolution gives those exact zeros and ties on inputs that differ, which nothing here can reproduce.
    """
    place = (8 * LANES, -3 * LANES, -LANES) if flip else (0, 3 * LANES, LANES)
    for channel in range(start, stop, LANES):
        round_numbers, nonzero = simd.splat(0.0), simd.first_lanes(0)
        for row in range(weight.count):
            read_run(weight, row, channel, 0, 9, panel, 0)
            transform_filter(panel, place, out.data, _place(out, row, channel - start))
            for tap in range(9):
                value = load(panel, tap * LANES, LANES)
                round_numbers += simd.reinterpreted(value) & 0xFFFFF == 0
                nonzero |= value != 0.0
        if simd.mask_bits(nonzero & (4 * round_numbers >= 9 * weight.count)):
            return False
    return True


@Kernel
def convolve(
    part: int,
    parts: int,
    x: Images,
    weight: Images,
    flip: int,
    bias: Array,
    y: Images,
    plan: Schedule,
    panel: Array,
    filters: Matrices,
    patches: Matrices,
    products: Matrices,
    declined: Array,
) -> None:
    for task in range(*share(plan.slices * plan.groups, part, parts)):
        start = task // plan.groups * plan.slice_width
        stop = min(start + plan.slice_width, y.channels)
        if not _read_filters(weight, flip != 0, start, stop, panel, filters):
            declined[0] = 1
            return
        for number in range(*share(plan.blocks, task % plan.groups, plan.groups)):
            block = _block(plan, number)
            tiles = block.images * block.rows * block.columns
            _read_patches(x, block, (plan.top_padding, plan.left_padding), (0, x.channels), panel, patches)
            for channel in range(start, stop, PANEL):
                for point in range(POINTS):
                    filters_at = (channel - start) // PANEL * filters.panel_step + point * filters.point_step
                    places = (point * patches.point_step, patches.row_step, 1, filters_at, point * products.point_step)
                    multiply(
                        patches.data, filters.data, products.data, places, tiles, x.channels, stop - channel, False
                    )
                if not _write_tiles(y, block, channel, min(channel + PANEL, stop), bias, panel, products):
                    declined[0] = 1
                    return


@Kernel
def correlate(
    part: int,
    parts: int,
    x: Images,
    dy: Images,
    dweight: Images,
    plan: Schedule,
    panel: Array,
    sums: Matrices,
    patches: Matrices,
    gradients: Matrices,
    declined: Array,
) -> None:
    """The weight gradient. `dweight` has `dy.channels` channels for each group of blocks, to be added up afterwards."""
    for task in range(*share(plan.slices * plan.groups, part, parts)):
        start, group = task // plan.groups * plan.slice_width, task % plan.groups
        stop = min(start + plan.slice_width, dy.channels)
        first, last = share(plan.blocks, group, plan.groups)
        for number in range(first, last):
            block = _block(plan, number)
            tiles = block.images * block.rows * block.columns
            _read_patches(x, block, (plan.top_padding, plan.left_padding), (0, x.channels), panel, patches)
            for channel in range(start, stop, PANEL):
                _read_gradients(dy, block, (0, 0), (channel, min(channel + PANEL, stop)), panel, gradients)
                for point in range(POINTS):
                    sums_at = (channel - start) // PANEL * sums.panel_step + point * sums.point_step
                    places = (point * patches.point_step, 1, patches.row_step, point * gradients.point_step, sums_at)
                    multiply(
                        patches.data,
                        gradients.data,
                        sums.data,
                        places,
                        x.channels,
                        tiles,
                        stop - channel,
                        number > first,
                    )
        offset = group * dy.channels
        mine = Images(dweight.data, dweight.count, offset + stop, 9, 3, dweight.image_step, dweight.channel_step, 1)
        broken = simd.first_lanes(0)
        for channel in range(start, stop, LANES):
            for row in range(x.channels):
                recover_filter(sums.data, _place(sums, row, channel - start), panel, (0, 3 * LANES, LANES))
                write_run(mine, row, offset + channel, 0, 9, panel, 0)
                for tap in range(9):
                    value = load(panel, tap * LANES, LANES)
                    broken |= value - value != 0.0
        if simd.mask_bits(broken):
            declined[0] = 1

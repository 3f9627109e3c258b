"""The loops of Winograd convolution.

A thread takes a block of tiles, transforms it, does 36 matrix products over the channels, and transforms back.
"""

from typing import Any, NamedTuple

from torch_backprop.kernels import simd
from torch_backprop.kernels.blocks import Block, Schedule, block_at, task_at
from torch_backprop.kernels.images import (
    Images,
    Patch,
    clear,
    read_patch,
    read_run,
    with_channels,
    write_patch,
    write_run,
)
from torch_backprop.kernels.microkernel import PANEL, Matrix, Packed, multiply
from torch_backprop.kernels.runtime import Kernel, share
from torch_backprop.kernels.simd import LANES, Array, Vector, device_function, inlined, load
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


@inlined
def _place(matrices: Matrices, row: int, column: int) -> tuple[int, int, int]:
    """Where the 6x6 transformed values of one row and 16 columns lie."""
    start = row * matrices.row_step + column // PANEL * matrices.panel_step + column % PANEL
    return start, 6 * matrices.point_step, matrices.point_step


@inlined
def _is_finite(check: Vector) -> bool:
    return simd.mask_bits(check - check != 0.0) == 0


def _tile_reader(transform: Any, overlap: int) -> Any:
    @device_function
    def read_tiles(
        source: Images, block: Block, padding: tuple[int, int], start: int, stop: int, panel: Array, out: Matrices
    ) -> None:
        """Transform channels `start` to `stop` of a block's tiles into the rows of `out`."""
        height, width = block.rows * TILE + overlap, block.columns * TILE + overlap
        patch = Patch(block.row * TILE - padding[0], block.column * TILE - padding[1], height, width)
        clear(panel, height * width)
        for image in range(block.images):
            for channel in range(start, stop, LANES):
                read_patch(source, block.image + image, channel, patch, panel)
                for row in range(block.rows):
                    for column in range(block.columns):
                        place = _place(out, (image * block.rows + row) * block.columns + column, channel - start)
                        transform(panel, ((row * width + column) * TILE * LANES, width * LANES, LANES), out.data, place)

    return read_tiles


_read_patches = _tile_reader(transform_patch, 2)
_read_gradients = _tile_reader(transform_gradient, 0)


@device_function
def _write_tiles(y: Images, block: Block, start: int, stop: int, bias: Array, panel: Array, products: Matrices) -> bool:
    """Transform channels `start` to `stop` of a block back. False if a value is not finite."""
    patch = Patch(block.row * TILE, block.column * TILE, block.rows * TILE, block.columns * TILE)
    check = simd.splat(0.0)
    for image in range(block.images):
        for channel in range(start, stop, LANES):
            shift = load(bias, channel, len(bias) - channel)
            for row in range(block.rows):
                for column in range(block.columns):
                    place = _place(products, (image * block.rows + row) * block.columns + column, channel - start)
                    target = ((row * patch.width + column) * TILE * LANES, patch.width * LANES, LANES)
                    check += recover_tile(products.data, place, panel, target, shift)
            write_patch(y, block.image + image, channel, patch, panel)
    return _is_finite(check)


@device_function
def _read_filters(weight: Images, flip: bool, start: int, stop: int, panel: Array, out: Matrices) -> bool:
    """Transform the filters of output channels `start` to `stop`. `weight` has an image for each input channel.

    False if a quarter of some filter is zeros or round numbers, as in an identity, pruned or Sobel filter. Direct
    convolution gives those exact zeros and ties on inputs that differ, which nothing here can reproduce.
    """
    together = LANES if weight.image_step == 9 else 1  # consecutive images then read as one long one
    for channel in range(start, stop, LANES):
        round_numbers, nonzero = simd.splat(0.0), simd.count_from(0) & 0
        for row in range(weight.count):
            at = row % together * 9 * LANES
            if together == 1:  # the rows are far apart, which the processor does not foresee
                for tap in range(10):
                    simd.fetch_ahead(
                        weight.data, (row + 6) * weight.image_step + channel * weight.channel_step + tap * LANES
                    )
            if at == 0:
                read_run(weight, row, channel, 0, 9 * min(together, weight.count - row), panel, 0)
            place = (at + 8 * LANES, -3 * LANES, -LANES) if flip else (at, 3 * LANES, LANES)
            transform_filter(panel, place, out.data, _place(out, row, channel - start))
            for tap in range(9):
                bits = simd.reinterpreted(load(panel, at + tap * LANES, LANES))
                round_numbers += bits & 0xFFFFF == 0
                nonzero |= bits << 1
        if simd.mask_bits((nonzero != 0) & (4 * round_numbers >= 9 * weight.count)):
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
    padding: tuple[int, int],
    plan: Schedule,
    panel: Array,
    filters: Matrices,
    patches: Matrices,
    products: Matrices,
) -> bool:
    for job in range(*share(plan.slices * plan.groups, part, parts)):
        start, stop, _, first, last = task_at(plan, job, y.channels)
        if not _read_filters(weight, flip != 0, start, stop, panel, filters):
            return True
        for number in range(first, last):
            block = block_at(plan, number)
            tiles = block.images * block.rows * block.columns
            _read_patches(x, block, padding, 0, x.channels, panel, patches)
            for channel in range(start, stop, PANEL):
                width = min(PANEL, stop - channel)
                for point in range(POINTS):
                    a = Matrix(patches.data, point * patches.point_step, patches.row_step, 1)
                    b = Packed(filters.data, _place(filters, 0, channel - start)[0] + point * filters.point_step, 0)
                    multiply(
                        a,
                        b,
                        Matrix(products.data, point * products.point_step, PANEL, 1),
                        tiles,
                        x.channels,
                        width,
                        False,
                    )
                if not _write_tiles(y, block, channel, channel + width, bias, panel, products):
                    return True
    return False


@Kernel
def correlate(
    part: int,
    parts: int,
    x: Images,
    dy: Images,
    dweight: Images,
    padding: tuple[int, int],
    plan: Schedule,
    panel: Array,
    sums: Matrices,
    patches: Matrices,
    gradients: Matrices,
) -> bool:
    """The weight gradient. `dweight` has `dy.channels` channels for each group of blocks, to be added up afterwards."""
    for job in range(*share(plan.slices * plan.groups, part, parts)):
        start, stop, group, first, last = task_at(plan, job, dy.channels)
        for number in range(first, last):
            block = block_at(plan, number)
            tiles = block.images * block.rows * block.columns
            _read_patches(x, block, padding, 0, x.channels, panel, patches)
            for channel in range(start, stop, PANEL):
                width = min(PANEL, stop - channel)
                _read_gradients(dy, block, (0, 0), channel, channel + width, panel, gradients)
                for point in range(POINTS):
                    a = Matrix(patches.data, point * patches.point_step, 1, patches.row_step)
                    c = Matrix(sums.data, _place(sums, 0, channel - start)[0] + point * sums.point_step, PANEL, 1)
                    multiply(
                        a,
                        Packed(gradients.data, point * gradients.point_step, 0),
                        c,
                        x.channels,
                        tiles,
                        width,
                        number > first,
                    )
        offset, check = group * dy.channels, simd.splat(0.0)
        mine = with_channels(dweight, offset + stop)
        for channel in range(start, stop, LANES):
            for row in range(x.channels):
                place = (row % LANES * 9 * LANES, 3 * LANES, LANES)
                check += recover_filter(sums.data, _place(sums, row, channel - start), panel, place, simd.splat(0.0))
                if row % LANES == LANES - 1 or row == x.channels - 1:
                    write_run(mine, row - row % LANES, offset + channel, 0, 9 * (row % LANES + 1), panel, 0)
        if not _is_finite(check):
            return True
    return False

"""The loops of Winograd convolution.

A thread takes a block of tiles, transforms it, does a matrix product over the channels for each point, and
transforms back.

Transformed filters are four times the size. With many blocks a thread makes them once and keeps them. With few it makes
`chunk` input channels' worth at a time, which never leave the cache.
"""

import functools
from typing import Any, NamedTuple

from torch_backprop.kernels import simd
from torch_backprop.kernels.blocks import Block, Schedule, block_at, task_at
from torch_backprop.kernels.images import (
    Images,
    Patch,
    clear,
    read_patch,
    read_run,
    wish_patch,
    with_channels,
    write_patch,
    write_run,
)
from torch_backprop.kernels.microkernel import PANEL, Matrix, Packed, multiply
from torch_backprop.kernels.runtime import Kernel, share
from torch_backprop.kernels.simd import LANES, Array, Vector, device_function, inlined, load, store
from torch_backprop.kernels.winograd_transforms import Algorithm, transforms
from torch_backprop.kernels.wishes import forget


class Matrices(NamedTuple):
    """A matrix for each point of a transformed tile, with its columns in panels."""

    data: Any
    side: int  # points along one axis
    point_step: int
    row_step: int
    panel_step: int


@inlined
def _place(matrices: Matrices, row: int, column: int) -> tuple[int, int, int]:
    """Where the transformed values of one row and 16 columns lie."""
    start = row * matrices.row_step + column // PANEL * matrices.panel_step + column % PANEL
    return start, matrices.side * matrices.point_step, matrices.point_step


@inlined
def _is_finite(check: Vector) -> bool:
    return simd.mask_bits(check - check != 0.0) == 0


@inlined
def _patch(block: Block, advance: int, size: int, padding: tuple[int, int]) -> Patch:
    """What the block's tiles cover, if each has this size and starts so much after the one before."""
    top, left = block.row * advance - padding[0], block.column * advance - padding[1]
    return Patch(top, left, (block.rows - 1) * advance + size, (block.columns - 1) * advance + size)


def _tile_reader(transform: Any, advance: int, size: int) -> Any:
    @device_function
    def read_tiles(
        source: Images, block: Block, padding: tuple[int, int], start: int, stop: int, panel: Array, out: Matrices
    ) -> None:
        """Transform channels `start` to `stop` of a block's tiles into the rows of `out`."""
        patch = _patch(block, advance, size, padding)
        clear(panel, patch.height * patch.width)
        for image in range(block.images):
            for channel in range(start, stop, LANES):
                read_patch(source, block.image + image, channel, patch, panel)
                for row in range(block.rows):
                    for column in range(block.columns):
                        pixels = (row * patch.width + column) * advance * LANES, patch.width * LANES, LANES
                        place = _place(out, (image * block.rows + row) * block.columns + column, channel - start)
                        transform(panel, pixels, out.data, place)

    return read_tiles


def _tile_writer(recover: Any, tile: int) -> Any:
    @device_function
    def write_tiles(
        y: Images, block: Block, start: int, stop: int, bias: Array, panel: Array, products: Matrices
    ) -> bool:
        """Transform channels `start` to `stop` of a block back. False if a value is not finite."""
        patch, check = _patch(block, tile, tile, (0, 0)), simd.splat(0.0)
        for image in range(block.images):
            for channel in range(start, stop, LANES):
                shift = load(bias, channel, len(bias) - channel)
                for row in range(block.rows):
                    for column in range(block.columns):
                        place = _place(products, (image * block.rows + row) * block.columns + column, channel - start)
                        target = ((row * patch.width + column) * tile * LANES, patch.width * LANES, LANES)
                        check += recover(products.data, place, panel, target, shift)
                write_patch(y, block.image + image, channel, patch, panel)
        return _is_finite(check)

    return write_tiles


def _filter_reader(transform: Any, taps: int) -> Any:
    area = taps * taps

    @device_function
    def read_filters(
        weight: Images,
        flip: bool,
        start: int,
        stop: int,
        top: int,
        bottom: int,
        panel: Array,
        tally: Array,
        out: Matrices,
    ) -> bool:
        """Transform the filters from inputs `top` to `bottom`, each an image of `weight`, to outputs `start` to `stop`.

        False if a quarter of some output's filter is zeros or round numbers, as in an identity, pruned or Sobel filter.
        Direct convolution gives those exact zeros and ties on inputs that differ, which nothing here can reproduce.
        """
        together = LANES if weight.image_step == area else 1  # consecutive images then read as one long one
        for channel in range(start, stop, LANES):
            counts = 2 * ((channel - start) % PANEL)
            round_numbers = load(tally, counts, LANES if top else 0)
            nonzero = simd.reinterpreted(load(tally, counts + LANES, LANES if top else 0))
            for row in range(top, bottom):
                lane = row % together
                at = lane * area * LANES
                # The pieces lie far apart, so the processor does not foresee them.
                ahead = (row - lane + max(together, 6)) * weight.image_step + (channel + lane) * weight.channel_step
                for line in range(area):
                    simd.fetch_ahead(weight.data, ahead + line * LANES)
                if at == 0:
                    read_run(weight, row, channel, 0, area * min(together, bottom - row), panel, 0)
                place = (at + (area - 1) * LANES, -taps * LANES, -LANES) if flip else (at, taps * LANES, LANES)
                transform(panel, place, out.data, _place(out, row - top, channel - start))
                for tap in range(area):
                    bits = simd.reinterpreted(load(panel, at + tap * LANES, LANES))
                    round_numbers += bits & 0xFFFFF == 0
                    nonzero |= bits << 1
            store(tally, counts, LANES, round_numbers)
            store(tally, counts + LANES, LANES, simd.reinterpreted(nonzero))
            if bottom == weight.count and simd.mask_bits((nonzero != 0) & (4 * round_numbers >= area * bottom)):
                return False
        return True

    return read_filters


def _filter_writer(recover: Any, taps: int) -> Any:
    area = taps * taps

    @device_function
    def write_filters(
        dweight: Images, start: int, stop: int, top: int, bottom: int, panel: Array, sums: Matrices
    ) -> bool:
        """The inverse of `read_filters`. False if a value is not finite."""
        check, mine = simd.splat(0.0), with_channels(dweight, stop)
        for channel in range(start, stop, LANES):
            for row in range(top, bottom):
                place = (row % LANES * area * LANES, taps * LANES, LANES)
                check += recover(sums.data, _place(sums, row - top, channel - start), panel, place, simd.splat(0.0))
                if row % LANES == LANES - 1 or row == bottom - 1:
                    write_run(mine, row - row % LANES, channel, 0, area * (row % LANES + 1), panel, 0)
        return _is_finite(check)

    return write_filters


@inlined
def _filter_point(filters: Matrices, down: int, across: int) -> int:
    """A single tap's one matrix serves all its points."""
    return (min(down, filters.side - 1) * filters.side + min(across, filters.side - 1)) * filters.point_step


@inlined
def _apply_filters(
    patches: Matrices,
    top: int,
    filters: Matrices,
    start: int,
    products: Matrices,
    sizes: tuple[int, int, int],
    wishes: Array,
) -> None:
    for down in range(patches.side):
        for across in range(patches.side):
            point = down * patches.side + across
            a = Matrix(patches.data, point * patches.point_step + top, patches.row_step, 1)
            b = Packed(filters.data, start + _filter_point(filters, down, across), 0)
            multiply(a, b, Matrix(products.data, point * products.point_step, PANEL, 1), *sizes, top > 0, wishes)


@inlined
def _sum_over_tiles(
    patches: Matrices,
    top: int,
    dy: Matrices,
    sums: Matrices,
    start: int,
    sizes: tuple[int, int, int],
    adding: bool,
    wishes: Array,
) -> None:
    for down in range(patches.side):
        for across in range(patches.side):
            point = down * patches.side + across
            a = Matrix(patches.data, point * patches.point_step + top, 1, patches.row_step)
            c = Matrix(sums.data, start + _filter_point(sums, down, across), PANEL, 1)
            again = adding or max(down, across) >= sums.side
            multiply(a, Packed(dy.data, point * dy.point_step, 0), c, *sizes, again, wishes)


@functools.cache
def kernels(algorithm: Algorithm) -> tuple[Kernel, Kernel]:
    maps, taps, tile = transforms(algorithm), algorithm.taps, algorithm.tile
    advance, size = algorithm.advance, algorithm.patch
    read_patches, read_gradients = _tile_reader(maps.patch, advance, size), _tile_reader(maps.gradient, tile, tile)
    read_filters, write_filters = _filter_reader(maps.filter, taps), _filter_writer(maps.recover_filter, taps)
    write_tiles = _tile_writer(maps.recover_tile, tile)

    def convolve(
        part: int,
        parts: int,
        x: Images,
        weight: Images,
        flip: int,
        bias: Array,
        y: Images,
        tally: Array,
        padding: tuple[int, int],
        plan: Schedule,
        chunk: int,
        panel: Array,
        filters: Matrices,
        patches: Matrices,
        products: Matrices,
        wishes: Array,
    ) -> bool:
        for job in range(*share(plan.slices * plan.groups, part, parts)):
            start, stop, _, first, last = task_at(plan, job, y.channels)
            if not (chunk or read_filters(weight, flip != 0, start, stop, 0, x.channels, panel, tally, filters)):
                return True
            for number in range(first, last):
                block, ahead = block_at(plan, number), block_at(plan, number + 1)
                tiles = block.images * block.rows * block.columns
                read_patches(x, block, padding, 0, x.channels, panel, patches)
                for channel in range(start, stop, PANEL):
                    end, kept = min(channel + PANEL, stop), 0 if chunk else _place(filters, 0, channel - start)[0]
                    forget(wishes)
                    wish_patch(wishes, y, block.image, block.images, channel, end, _patch(block, tile, tile, (0, 0)))
                    if end == stop and number + 1 < last:
                        wish_patch(
                            wishes, x, ahead.image, ahead.images, 0, x.channels, _patch(ahead, advance, size, padding)
                        )
                    for top in range(0, x.channels, chunk or x.channels):
                        bottom = min(top + (chunk or x.channels), x.channels)
                        if chunk and not read_filters(
                            weight, flip != 0, channel, end, top, bottom, panel, tally, filters
                        ):
                            return True
                        _apply_filters(
                            patches, top, filters, kept, products, (tiles, bottom - top, end - channel), wishes
                        )
                    if not write_tiles(y, block, channel, end, bias, panel, products):
                        return True
        return False

    def correlate(
        part: int,
        parts: int,
        x: Images,
        dy: Images,
        dweight: Images,
        padding: tuple[int, int],
        plan: Schedule,
        chunk: int,
        panel: Array,
        sums: Matrices,
        patches: Matrices,
        gradients: Matrices,
        wishes: Array,
    ) -> bool:
        """The weight gradient, with `dy.channels` channels for each group of blocks. A `chunk` needs groups of one."""
        for job in range(*share(plan.slices * plan.groups, part, parts)):
            start, stop, group, first, last = task_at(plan, job, dy.channels)
            offset = group * dy.channels
            for number in range(first, last):
                block, ahead = block_at(plan, number), block_at(plan, number + 1)
                tiles = block.images * block.rows * block.columns
                read_patches(x, block, padding, 0, x.channels, panel, patches)
                for channel in range(start, stop, PANEL):
                    end, kept = min(channel + PANEL, stop), 0 if chunk else _place(sums, 0, channel - start)[0]
                    read_gradients(dy, block, (0, 0), channel, end, panel, gradients)
                    forget(wishes)
                    if end == stop and number + 1 < last:
                        wish_patch(
                            wishes, x, ahead.image, ahead.images, 0, x.channels, _patch(ahead, advance, size, padding)
                        )
                    if end < stop:
                        wish_patch(
                            wishes,
                            dy,
                            block.image,
                            block.images,
                            end,
                            min(end + PANEL, stop),
                            _patch(block, tile, tile, (0, 0)),
                        )
                    elif number + 1 < last:
                        wish_patch(
                            wishes,
                            dy,
                            ahead.image,
                            ahead.images,
                            start,
                            min(start + PANEL, stop),
                            _patch(ahead, tile, tile, (0, 0)),
                        )
                    for top in range(0, x.channels, chunk or x.channels):
                        bottom = min(top + (chunk or x.channels), x.channels)
                        sizes = bottom - top, tiles, end - channel
                        _sum_over_tiles(patches, top, gradients, sums, kept, sizes, number > first, wishes)
                        if chunk and not write_filters(
                            dweight, offset + channel, offset + end, top, bottom, panel, sums
                        ):
                            return True
            if not (chunk or write_filters(dweight, offset + start, offset + stop, 0, x.channels, panel, sums)):
                return True
        return False

    return Kernel(convolve, identity=str(algorithm)), Kernel(correlate, identity=str(algorithm))

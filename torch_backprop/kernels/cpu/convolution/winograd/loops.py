"""The loops of Winograd convolution.

A thread takes a block of tiles, transforms it, does a matrix product over the channels for each point, and
transforms back.

Transformed filters are four times the size. With many blocks a thread makes them once and keeps them. With few it makes
`chunk` input channels' worth at a time, which never leave the cache.
"""

import functools

from torch_backprop.kernels.cpu.convolution.winograd.blocks import Schedule, block_at, task_at
from torch_backprop.kernels.cpu.convolution.winograd.levels import Levels, Meter, note_magnitude
from torch_backprop.kernels.cpu.convolution.winograd.tiles import (
    Matrices,
    filter_reader,
    filter_writer,
    place_of,
    prefetch_block,
    tile_reader,
    tile_writer,
)
from torch_backprop.kernels.cpu.convolution.winograd.transforms import Algorithm, transforms
from torch_backprop.kernels.cpu.matmul.microkernel import PANEL, Matrix, Packed, multiply
from torch_backprop.kernels.cpu.runtime.images import Images
from torch_backprop.kernels.cpu.runtime.launch import Kernel, share
from torch_backprop.kernels.cpu.runtime.prefetch import clear_queue
from torch_backprop.kernels.cpu.runtime.simd import Array, fill, inlined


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
    queue: Array,
) -> None:
    for down in range(patches.side):
        for across in range(patches.side):
            point = down * patches.side + across
            a = Matrix(patches.data, point * patches.point_step + top, patches.row_step, 1)
            b = Packed(filters.data, start + _filter_point(filters, down, across), 0)
            multiply(a, b, Matrix(products.data, point * products.point_step, PANEL, 1), *sizes, top > 0, queue)


@inlined
def _sum_over_tiles(
    patches: Matrices,
    top: int,
    dy: Matrices,
    sums: Matrices,
    start: int,
    sizes: tuple[int, int, int],
    adding: bool,
    queue: Array,
) -> None:
    for down in range(patches.side):
        for across in range(patches.side):
            point = down * patches.side + across
            a = Matrix(patches.data, point * patches.point_step + top, 1, patches.row_step)
            c = Matrix(sums.data, start + _filter_point(sums, down, across), PANEL, 1)
            again = adding or max(down, across) >= sums.side
            multiply(a, Packed(dy.data, point * dy.point_step, 0), c, *sizes, again, queue)


@functools.cache
def kernels(algorithm: Algorithm) -> tuple[Kernel, Kernel]:
    maps, taps, tile = transforms(algorithm), algorithm.taps, algorithm.tile
    advance, size = algorithm.advance, algorithm.patch
    read_patches, read_gradients = tile_reader(maps.patch, advance, size), tile_reader(maps.gradient, tile, tile)
    read_filters = filter_reader(maps.filter, taps)
    write_filters = filter_writer(maps.recover_filter, maps.filter_noise, taps)
    write_tiles = tile_writer(maps.recover_tile, tile)

    def convolve(
        part: int,
        parts: int,
        x: Images,
        weight: Images,
        flip: int,
        bias: Array,
        y: Images,
        levels: Levels,
        meter: Meter,
        padding: tuple[int, int],
        plan: Schedule,
        chunk: int,
        panel: Array,
        filters: Matrices,
        patches: Matrices,
        products: Matrices,
        queue: Array,
    ) -> bool:
        patching, tiling = (advance, size, padding), (tile, tile, (0, 0))
        fill(meter.tiles, 0.0)
        for job in range(*share(plan.slices * plan.groups, part, parts)):
            start, stop, _, first, last = task_at(plan, job, y.channels)
            if not (chunk or read_filters(weight, flip != 0, start, stop, 0, x.channels, panel, meter, filters)):
                return True
            for number in range(first, last):
                block, ahead = block_at(plan, number), block_at(plan, number + 1)
                tiles = block.images * block.rows * block.columns
                measure = number % plan.slices == job // plan.groups  # the slices take turns
                read_patches(x, block, padding, 0, x.channels, panel, patches, levels, meter.sums, measure)
                for channel in range(start, stop, PANEL):
                    end, kept = min(channel + PANEL, stop), 0 if chunk else place_of(filters, 0, channel - start)[0]
                    clear_queue(queue)
                    prefetch_block(queue, y, block, channel, end, tiling)
                    if end == stop and number + 1 < last:
                        prefetch_block(queue, x, ahead, 0, x.channels, patching)
                    for top in range(0, x.channels, chunk or x.channels):
                        bottom = min(top + (chunk or x.channels), x.channels)
                        if chunk and not read_filters(
                            weight, flip != 0, channel, end, top, bottom, panel, meter, filters
                        ):
                            return True
                        _apply_filters(
                            patches, top, filters, kept, products, (tiles, bottom - top, end - channel), queue
                        )
                    if not write_tiles(y, block, channel, end, bias, panel, products, meter):
                        return True
                note_magnitude(levels.magnitude, meter.tiles, plan, block, job // plan.groups)
        return False

    def correlate(
        part: int,
        parts: int,
        x: Images,
        dy: Images,
        dweight: Images,
        noises: Array,
        padding: tuple[int, int],
        plan: Schedule,
        chunk: int,
        panel: Array,
        sums: Matrices,
        patches: Matrices,
        gradients: Matrices,
        queue: Array,
    ) -> bool:
        """The weight gradient, with `dy.channels` channels for each group of blocks. A `chunk` needs groups of one."""
        patching, tiling = (advance, size, padding), (tile, tile, (0, 0))
        for job in range(*share(plan.slices * plan.groups, part, parts)):
            start, stop, group, first, last = task_at(plan, job, dy.channels)
            offset = group * dy.channels
            noise = Matrix(noises, offset * x.channels - offset, dy.channels, 1)
            for number in range(first, last):
                block, ahead = block_at(plan, number), block_at(plan, number + 1)
                tiles = block.images * block.rows * block.columns
                read_patches(x, block, padding, 0, x.channels, panel, patches)
                for channel in range(start, stop, PANEL):
                    end, kept = min(channel + PANEL, stop), 0 if chunk else place_of(sums, 0, channel - start)[0]
                    read_gradients(dy, block, (0, 0), channel, end, panel, gradients)
                    clear_queue(queue)
                    if end == stop and number + 1 < last:
                        prefetch_block(queue, x, ahead, 0, x.channels, patching)
                    if end < stop:
                        prefetch_block(queue, dy, block, end, min(end + PANEL, stop), tiling)
                    elif number + 1 < last:
                        prefetch_block(queue, dy, ahead, start, min(start + PANEL, stop), tiling)
                    for top in range(0, x.channels, chunk or x.channels):
                        bottom = min(top + (chunk or x.channels), x.channels)
                        sizes = bottom - top, tiles, end - channel
                        _sum_over_tiles(patches, top, gradients, sums, kept, sizes, number > first, queue)
                        if chunk and not write_filters(
                            dweight, noise, offset + channel, offset + end, top, bottom, panel, sums
                        ):
                            return True
            if not (chunk or write_filters(dweight, noise, offset + start, offset + stop, 0, x.channels, panel, sums)):
                return True
        return False

    return Kernel(convolve, "", str(algorithm), frugal=False), Kernel(correlate, "", str(algorithm), frugal=False)

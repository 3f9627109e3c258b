"""Moving tiles and filters between tensors and their transforms, by way of a panel."""

from typing import Any, NamedTuple

from torch_backprop.kernels.cpu.convolution.winograd.blocks import Block
from torch_backprop.kernels.cpu.convolution.winograd.levels import (
    Levels,
    Meter,
    add_channels,
    has_exact_results,
    has_faint_tap,
    inverse_of_typical,
    note_levels,
    tally_size,
    tally_weights,
)
from torch_backprop.kernels.cpu.matmul.microkernel import PANEL, Matrix
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.images import (
    Images,
    Patch,
    clear,
    prefetch_patch,
    read_patch,
    read_run,
    with_channels,
    write_patch,
    write_run,
)
from torch_backprop.kernels.cpu.runtime.simd import (
    LANES,
    Array,
    Vector,
    device_function,
    fill,
    inlined,
    load,
    store,
    where,
)


class Matrices(NamedTuple):
    """A matrix for each point of a transformed tile, with its columns in panels."""

    data: Any
    side: int  # points along one axis
    point_step: int
    row_step: int
    panel_step: int


@inlined
def place_of(matrices: Matrices, row: int, column: int) -> tuple[int, int, int]:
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


@inlined
def prefetch_block(queue: Array, batch: Images, block: Block, start: int, stop: int, tiling: Any) -> None:
    prefetch_patch(queue, batch, block.image, block.images, start, stop, _patch(block, *tiling))


def tile_reader(transform: Any, advance: int, size: int) -> Any:
    @device_function
    def read_tiles(
        source: Images,
        block: Block,
        padding: tuple[int, int],
        start: int,
        stop: int,
        panel: Array,
        out: Matrices,
        levels: Levels | None = None,
        sums: Array = None,
        measure: bool = False,
    ) -> None:
        """Transform channels `start` to `stop` of a block's tiles into the rows of `out`."""
        patch = _patch(block, advance, size, padding)
        clear(panel, patch.height * patch.width)
        for image in range(block.images):
            for channel in range(start, stop, LANES):
                read_patch(source, block.image + image, channel, patch, panel)
                if levels is not None and measure:
                    add_channels(sums, panel, patch, channel == start)
                for row in range(block.rows):
                    for column in range(block.columns):
                        pixels = (row * patch.width + column) * advance * LANES, patch.width * LANES, LANES
                        place = place_of(out, (image * block.rows + row) * block.columns + column, channel - start)
                        transform(panel, pixels, out.data, place)
            if levels is not None and measure:
                note_levels(levels, sums, source, block.image + image, patch)

    return read_tiles


def tile_writer(recover: Any, tile: int) -> Any:
    @device_function
    def write_tiles(
        y: Images, block: Block, start: int, stop: int, bias: Array, panel: Array, products: Matrices, meter: Meter
    ) -> bool:
        """Transform channels `start` to `stop` of a block back. False if a value is not finite."""
        patch, check = _patch(block, tile, tile, (0, 0)), simd.splat(0.0)
        for image in range(block.images):
            for channel in range(start, stop, LANES):
                shift, inverse = load(bias, channel, len(bias) - channel), load(meter.inverses, channel, LANES)
                for row in range(block.rows):
                    for column in range(block.columns):
                        number = (image * block.rows + row) * block.columns + column
                        target = ((row * patch.width + column) * tile * LANES, patch.width * LANES, LANES)
                        size = recover(products.data, place_of(products, number, channel - start), panel, target, shift)
                        check, before = check + size, load(meter.tiles, number * LANES, LANES)
                        store(
                            meter.tiles, number * LANES, LANES, where(size * inverse > before, size * inverse, before)
                        )
                write_patch(y, block.image + image, channel, patch, panel)
        return _is_finite(check)

    return write_tiles


def filter_reader(transform: Any, taps: int) -> Any:
    area, counts_size = taps * taps, tally_size(taps)

    @device_function
    def read_filters(
        weight: Images,
        flip: bool,
        start: int,
        stop: int,
        top: int,
        bottom: int,
        panel: Array,
        meter: Meter,
        out: Matrices,
    ) -> bool:
        """Transform the filters from inputs `top` to `bottom`, each an image of `weight`, to outputs `start` to `stop`.

        False if only direct convolution suits them.
        """
        tally = meter.tally
        together = LANES if weight.image_step == area else 1  # consecutive images then read as one long one
        for channel in range(start, stop, LANES):
            counts = (channel - start) % PANEL // LANES * counts_size
            if top == 0:
                fill(tally[counts : counts + counts_size], 0.0)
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
                transform(panel, place, out.data, place_of(out, row - top, channel - start))
                tally_weights(panel, at, area, tally, counts)
            if bottom == weight.count:
                if has_exact_results(tally, counts, area * bottom) or has_faint_tap(tally, counts, area, bottom):
                    return False
                store(meter.inverses, channel, LANES, inverse_of_typical(tally, counts, area, bottom))
        return True

    return read_filters


def filter_writer(recover: Any, noise_of: Any, taps: int) -> Any:
    area = taps * taps

    @device_function
    def write_filters(
        dweight: Images, noise: Matrix, start: int, stop: int, top: int, bottom: int, panel: Array, sums: Matrices
    ) -> bool:
        """The inverse of `read_filters`. `noise` gets each filter's measure for `sums.py`.

        False if a value is not finite.
        """
        check, mine = simd.splat(0.0), with_channels(dweight, stop)
        for channel in range(start, stop, LANES):
            for row in range(top, bottom):
                source, place = place_of(sums, row - top, channel - start), row % LANES * area * LANES
                recover(sums.data, source, panel, (place, taps * LANES, LANES), simd.splat(0.0))
                size = noise_of(sums.data, source)
                check = check + size
                store(noise.data, noise.start + row * noise.row_step + channel, stop - channel, size)
                if row % LANES == LANES - 1 or row == bottom - 1:
                    write_run(mine, row - row % LANES, channel, 0, area * (row % LANES + 1), panel, 0)
        return _is_finite(check)

    return write_filters

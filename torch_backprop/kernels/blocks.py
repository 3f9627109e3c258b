"""Cutting a convolution into blocks of tiles that fit a thread's cache, and into tasks that share nothing."""

import functools
import math
from typing import NamedTuple

from torch_backprop.kernels.microkernel import PANEL
from torch_backprop.kernels.runtime import ceil_div, share
from torch_backprop.kernels.simd import device_function

_SLICE_BYTES = 10 << 20  # of prepared filters, per thread


class Schedule(NamedTuple):
    """The tiles are images x rows x columns. A task is one group of blocks and one slice of the output channels."""

    images: int
    rows: int
    columns: int
    block_images: int
    block_rows: int
    block_columns: int
    blocks: int
    groups: int
    slices: int
    slice_width: int

    @property
    def tiles(self) -> int:
        return self.block_images * self.block_rows * self.block_columns

    def parts(self, threads: int) -> int:
        return min(threads, self.groups * self.slices)


class Block(NamedTuple):
    image: int
    images: int
    row: int
    rows: int
    column: int
    columns: int


class Task(NamedTuple):
    start: int  # channels
    stop: int
    group: int
    first: int  # blocks
    last: int


def _even_cut(total: int, most: int) -> int:
    """The size of pieces, at most `most`, that cut `total` as evenly as can be."""
    return math.ceil(total / math.ceil(total / max(most, 1)))


@functools.lru_cache(maxsize=512)
def schedule(tiles: tuple[int, int, int], most: int, outputs: int, filter_size: int, threads: int) -> Schedule:
    """For blocks of up to `most` tiles, and filters of `filter_size` elements."""
    count, rows, columns = tiles
    most = min(most, math.ceil(math.prod(tiles) / threads)) if outputs <= PANEL else most
    block_columns = _even_cut(columns, most)
    block_rows = _even_cut(rows, most // block_columns)
    block_images = _even_cut(count, most // (block_rows * block_columns))
    blocks = math.ceil(count / block_images) * math.ceil(rows / block_rows) * math.ceil(columns / block_columns)

    def duration(width: int, groups: int) -> float:
        """Each slice prepares the input again, and each group the filters. The constants are those costs."""
        my_tiles = math.ceil(blocks / groups) * block_images * block_rows * block_columns
        return math.ceil(math.ceil(outputs / width) * groups / threads) * (my_tiles * (width + 24) + 32 * width)

    widest = max(PANEL, _SLICE_BYTES // (4 * filter_size))
    widths = range(PANEL, min(widest, outputs + PANEL - 1) + 1, PANEL)
    options = [(width, groups) for groups in range(1, min(blocks, threads) + 1) for width in widths]
    width, groups = min(options, key=lambda option: duration(*option))
    return Schedule(*tiles, block_images, block_rows, block_columns, blocks, groups, math.ceil(outputs / width), width)


@device_function
def block_at(plan: Schedule, number: int) -> Block:
    across, down = ceil_div(plan.columns, plan.block_columns), ceil_div(plan.rows, plan.block_rows)
    image = number // (across * down) * plan.block_images
    row, column = number // across % down * plan.block_rows, number % across * plan.block_columns
    images, rows = min(plan.block_images, plan.images - image), min(plan.block_rows, plan.rows - row)
    return Block(image, images, row, rows, column, min(plan.block_columns, plan.columns - column))


@device_function
def task_at(plan: Schedule, number: int, channels: int) -> Task:
    start, group = number // plan.groups * plan.slice_width, number % plan.groups
    first, last = share(plan.blocks, group, plan.groups)
    return Task(start, min(start + plan.slice_width, channels), group, first, last)

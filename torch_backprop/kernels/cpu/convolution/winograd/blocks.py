"""Cutting a convolution into blocks of tiles that fit a thread's cache, and into tasks that share nothing."""

import functools
import math
from typing import NamedTuple

from torch_backprop.kernels.cpu.matmul.microkernel import PANEL
from torch_backprop.kernels.cpu.runtime.launch import share
from torch_backprop.kernels.cpu.runtime.simd import device_function

_SLICE_BYTES = 10 << 20  # of prepared filters, per thread


class Schedule(NamedTuple):
    """The tiles are images x rows x columns. A task is one group of blocks and one slice of the output channels."""

    images: int
    rows: int
    columns: int
    cuts: tuple[int, int, int]  # into how many pieces each of those is cut
    groups: int
    slices: int
    slice_width: int

    @property
    def blocks(self) -> int:
        return math.prod(self.cuts)

    @property
    def largest_block(self) -> tuple[int, ...]:
        return tuple(math.ceil(size / cuts) for size, cuts in zip(self[:3], self.cuts, strict=True))

    @property
    def tiles(self) -> int:
        return math.prod(self.largest_block)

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


def _cuts(tiles: tuple[int, int, int], most: int, threads: int) -> tuple[int, int, int]:
    cuts = [1, 1, 1]
    for axis in (2, 1, 0):
        cuts[axis] = math.ceil(tiles[axis] / max(most, 1))
        most //= math.ceil(tiles[axis] / cuts[axis])
    for axis in (0, 1):  # as many blocks for each thread, where that costs little
        more = math.ceil(cuts[axis] / threads) * threads
        if math.prod(cuts) % threads and more <= min(tiles[axis], cuts[axis] * 4 // 3):
            cuts[axis] = more
    return cuts[0], cuts[1], cuts[2]


@functools.lru_cache(maxsize=512)
def schedule(tiles: tuple[int, int, int], most: int, outputs: int, filter_size: int, threads: int) -> Schedule:
    """For blocks of up to `most` tiles, and filters of `filter_size` elements."""
    most = min(most, math.ceil(math.prod(tiles) / threads)) if outputs <= PANEL else most
    cuts = _cuts(tiles, most, threads)
    blocks, largest = math.prod(cuts), Schedule(*tiles, cuts, 1, 1, outputs).tiles

    def duration(width: int, groups: int) -> float:
        """Each slice prepares the input again, and each group the filters. The constants are those costs."""
        my_tiles = min(math.ceil(blocks / groups) * largest, math.prod(tiles))
        return math.ceil(math.ceil(outputs / width) * groups / threads) * (my_tiles * (width + 24) + 32 * width)

    widest = max(PANEL, _SLICE_BYTES // (4 * filter_size))
    widths = range(PANEL, min(widest, outputs + PANEL - 1) + 1, PANEL)
    options = [(width, groups) for groups in range(1, min(blocks, threads) + 1) for width in widths]
    width, groups = min(options, key=lambda option: duration(*option))
    return Schedule(*tiles, cuts, groups, math.ceil(outputs / width), width)


@device_function
def block_at(plan: Schedule, number: int) -> Block:
    deep, down, across = plan.cuts
    image, last = share(plan.images, number // (across * down), deep)
    (top, bottom) = share(plan.rows, number // across % down, down)
    (left, right) = share(plan.columns, number % across, across)
    return Block(image, last - image, top, bottom - top, left, right - left)


@device_function
def task_at(plan: Schedule, number: int, channels: int) -> Task:
    start, group = number // plan.groups * plan.slice_width, number % plan.groups
    first, last = share(plan.cuts[0] * plan.cuts[1] * plan.cuts[2], group, plan.groups)
    return Task(start, min(start + plan.slice_width, channels), group, first, last)

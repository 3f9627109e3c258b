"""3x3 convolution and its two gradients with a quarter of the multiplications: when to use it, and how to split it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import joint_format, layout_in
from torch_backprop.kernels import memory, ties, winograd_loops
from torch_backprop.kernels.images import Images, fresh, images
from torch_backprop.kernels.microkernel import PANEL
from torch_backprop.kernels.runtime import Scratch
from torch_backprop.kernels.simd import LANES
from torch_backprop.kernels.winograd_loops import POINTS, TILE, Matrices, Schedule

_BLOCK_TILES = 32
_SLICE_BYTES = 5 << 20  # of transformed filters, per thread


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _even_cut(total: int, most: int) -> int:
    """The size of pieces, at most `most`, that cut `total` as evenly as can be."""
    return math.ceil(total / math.ceil(total / max(most, 1)))


@functools.lru_cache(maxsize=256)
def _schedule(shape: tuple[int, ...], inputs: int, padding: tuple[int, int], tiles: int, threads: int) -> Schedule:
    """Cut the work for an output of this shape."""
    count, outputs, rows, columns = shape[0], shape[1], math.ceil(shape[2] / TILE), math.ceil(shape[3] / TILE)
    block_columns = _even_cut(columns, tiles // 2)
    block_rows = _even_cut(rows, tiles // block_columns)
    block_images = _even_cut(count, tiles // (block_rows * block_columns))
    blocks = math.ceil(count / block_images) * math.ceil(rows / block_rows) * math.ceil(columns / block_columns)

    def duration(width: int, groups: int) -> float:
        """In vector multiplications. Each slice transforms the input again, and each group the filters."""
        my_tiles = math.ceil(blocks / groups) * block_images * block_rows * block_columns
        task = my_tiles * inputs * (width + 32) + 48 * inputs * width
        return math.ceil(math.ceil(outputs / width) * groups / threads) * task

    widest = max(PANEL, _SLICE_BYTES // (4 * POINTS * inputs))
    widths = range(PANEL, min(widest, _round_up(outputs, PANEL)) + 1, PANEL)
    options = [(width, groups) for groups in range(1, min(blocks, threads) + 1) for width in widths]
    width, groups = min(options, key=lambda option: duration(*option))
    cuts = (block_images, block_rows, block_columns, blocks, groups, math.ceil(outputs / width), width)
    return Schedule(count, rows, columns, *cuts, *padding)


def _panels(rows: int, columns: int) -> Matrices:
    point_step = _round_up(rows, 2) * PANEL + LANES  # the extra vector keeps the 36 apart in the cache
    return Matrices(Scratch(math.ceil(columns / PANEL) * POINTS * point_step), point_step, PANEL, POINTS * point_step)


def _scratch(plan: Schedule, inputs: int) -> tuple[Scratch, Matrices, Matrices, Matrices]:
    """A panel of pixels, and the matrices for a slice's filters, a block's patches and a block's outputs."""
    tiles = plan.block_images * plan.block_rows * plan.block_columns
    row_step = _round_up(inputs, LANES) + (LANES if inputs % 128 == 0 else 0)
    point_step = _round_up(tiles, 2) * row_step + LANES
    patches = Matrices(Scratch(POINTS * point_step), point_step, row_step, PANEL)
    panel = Scratch((plan.block_rows * TILE + 2) * (plan.block_columns * TILE + 2) * LANES)
    return panel, _panels(inputs, plan.slice_width), patches, _panels(tiles, PANEL)


def _suits(weight_shape: tuple[int, ...], output_shape: tuple[int, ...], geometry: Any) -> bool:
    if weight_shape[2:] != (3, 3) or (*geometry.stride, *geometry.dilation, geometry.groups) != (1,) * 5:
        return False
    count, _, height, width = output_shape
    tiles = count * math.ceil(height / TILE) * math.ceil(width / TILE)
    filled = count * height * width / (tiles * TILE * TILE)
    return paths.forced() or (tiles >= 16 and filled > 0.45)


def _run(kernel: Any, plan: Schedule, inputs: int, *arguments: Any) -> bool:
    """False if the kernel met values that only direct convolution handles."""
    declined = torch.zeros(1, dtype=torch.int32, device="cpu")
    parts = min(torch.get_num_threads(), plan.slices * plan.groups)
    kernel(parts, *arguments, plan, *_scratch(plan, inputs), declined)
    return not declined.item()


def _convolve(x: Tensor, filters: Images, flip: bool, bias: Tensor | None, padding: Any, y: Images) -> Tensor:
    source = images(x)
    bias = x.new_empty(0) if bias is None else bias.contiguous()
    plan = _schedule(tuple(y.data.shape), source.channels, padding, _BLOCK_TILES, torch.get_num_threads())
    if not _run(winograd_loops.convolve, plan, source.channels, source, filters, flip, bias, y):
        return NotImplemented
    ties.restore(source, bias, padding, y)
    return y.data


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
    shape = geometry.output_shape(x.shape, weight.shape)
    if not _suits(tuple(weight.shape), shape, geometry):
        return NotImplemented
    outputs, inputs = weight.shape[:2]
    filters = Images(weight.contiguous(), inputs, outputs, 9, 3, 9, 9 * inputs, 1)
    return _convolve(x, filters, False, bias, geometry.padding, fresh(shape, joint_format(x, weight)))


def convolve_transposed(
    dy: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple[int, ...], geometry: Any
) -> Tensor:
    """A convolution too: of `dy`, with the filters flipped and their two channel dimensions swapped."""
    if not _suits(tuple(weight.shape), tuple(shape), geometry):
        return NotImplemented
    padding = tuple(2 - side for side in geometry.padding)
    return _convolve(dy, images(weight), True, bias, padding, fresh(tuple(shape), joint_format(dy, weight)))


def weight_gradient(dy: Tensor, x: Tensor, shape: tuple[int, ...], geometry: Any) -> Tensor:
    if not _suits(tuple(shape), tuple(dy.shape), geometry):
        return NotImplemented
    outputs, inputs = shape[:2]
    plan = _schedule(tuple(dy.shape), inputs, geometry.padding, _BLOCK_TILES, torch.get_num_threads())
    partial = memory.empty(layout_in(torch.contiguous_format, (plan.groups * outputs, *shape[1:])))
    target = Images(partial, inputs, plan.groups * outputs, 9, 3, 9, 9 * inputs, 1)
    if not _run(winograd_loops.correlate, plan, inputs, images(x), images(dy), target):
        return NotImplemented
    return partial if plan.groups == 1 else partial.view(plan.groups, *shape).sum(0)

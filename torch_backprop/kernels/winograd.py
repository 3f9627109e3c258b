"""3x3 convolution and its two gradients with a quarter of the multiplications."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.kernels import memory, ties, winograd_loops
from torch_backprop.kernels.blocks import Schedule, schedule
from torch_backprop.kernels.images import Images, filters_of, images, patch_scratch
from torch_backprop.kernels.microkernel import PANEL, row_length
from torch_backprop.kernels.runtime import Scratch
from torch_backprop.kernels.simd import LANES
from torch_backprop.kernels.totals import summed
from torch_backprop.kernels.winograd_loops import POINTS, TILE, Matrices

_BLOCK_TILES = 48


def suits(weight_shape: Any, output_shape: Any, geometry: Any) -> bool:
    if tuple(weight_shape[2:]) != (3, 3) or (*geometry.stride, *geometry.dilation, geometry.groups) != (1,) * 5:
        return False
    count, _, height, width = output_shape
    tiles = count * math.ceil(height / TILE) * math.ceil(width / TILE)
    # Roughly the cycles for each pair of channels. Transforming the filters costs the same however few the tiles.
    return paths.forced() or 1.5 * tiles + 28 < 0.33 * count * height * width


def _schedule(y: Images, inputs: int) -> Schedule:
    tiles = (y.count, math.ceil(y.pixels // y.width / TILE), math.ceil(y.width / TILE))
    return schedule(tiles, _BLOCK_TILES, y.channels, POINTS * inputs, torch.get_num_threads())


def _panels(rows: int, columns: int) -> Matrices:
    point_step = rows * PANEL + LANES  # the extra vector keeps the 36 apart in the cache
    return Matrices(Scratch(math.ceil(columns / PANEL) * POINTS * point_step), point_step, PANEL, POINTS * point_step)


def _run(kernel: Any, plan: Schedule, inputs: int, *arguments: Any) -> bool:
    """False if the kernel met values that only direct convolution handles."""
    row_step = row_length(inputs) if inputs > 64 else math.ceil(inputs / LANES) * LANES
    point_step = (plan.tiles * row_step // LANES | 1) * LANES
    patches = Matrices(Scratch(POINTS * point_step), point_step, row_step, PANEL)
    panel = patch_scratch(max((plan.block_rows * TILE + 2) * (plan.block_columns * TILE + 2), 9 * LANES))
    scratch = panel, _panels(inputs, plan.slice_width), patches, _panels(plan.tiles, PANEL)
    return kernel(plan.parts(torch.get_num_threads()), *arguments, plan, *scratch)


def _convolve(x: Images, filters: Images, flip: bool, bias: Tensor, padding: tuple[int, ...], y: Images) -> Tensor:
    if not _run(winograd_loops.convolve, _schedule(y, x.channels), x.channels, x, filters, flip, bias, y, padding):
        return NotImplemented
    ties.restore(x, bias, padding, y)
    return y.data


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Any, y: Images) -> Tensor:
    return _convolve(x, filters_of(weight.contiguous()), False, bias, geometry.padding, y)


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Any, dx: Images) -> Tensor:
    """A convolution too, with the filters flipped and their two channel dimensions swapped."""
    filters = images(weight.contiguous() if weight.shape[1] == 1 else weight)
    return _convolve(dy, filters, True, bias, tuple(2 - side for side in geometry.padding), dx)


def weight_gradient(dy: Images, x: Images, shape: tuple[int, ...], geometry: Any) -> Tensor:
    plan = _schedule(dy, x.channels)
    with_groups = memory.dense(plan.groups * shape[0], *shape[1:])
    finished = _run(winograd_loops.correlate, plan, x.channels, x, dy, filters_of(with_groups), geometry.padding)
    return summed(with_groups, shape) if finished else NotImplemented

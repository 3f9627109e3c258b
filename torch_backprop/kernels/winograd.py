"""3x3 and 5x5 convolution, and their two gradients, with a quarter and a third of the multiplications."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.kernels import memory, ties
from torch_backprop.kernels.blocks import Schedule, schedule
from torch_backprop.kernels.images import Images, filters_of, images, patch_scratch
from torch_backprop.kernels.microkernel import PANEL, row_length
from torch_backprop.kernels.runtime import Scratch
from torch_backprop.kernels.simd import LANES
from torch_backprop.kernels.totals import summed
from torch_backprop.kernels.winograd_loops import POINTS, Matrices, kernels

_BLOCK_TILES = 48
_CHUNK = 32


def _tiles(count: int, height: int, width: int, taps: int) -> tuple[int, int, int]:
    return count, math.ceil(height / (7 - taps)), math.ceil(width / (7 - taps))


def suits(weight_shape: Any, output_shape: Any, geometry: Any) -> bool:
    if (
        tuple(weight_shape[2:]) not in ((3, 3), (5, 5))
        or max(*geometry.stride, *geometry.dilation, geometry.groups) > 1
    ):
        return False
    (count, _, height, width), (outputs, inputs, taps, _) = output_shape, weight_shape

    # Roughly the cycles. Channels come in whole vectors, and the filters cost the same however few the tiles.
    wide_inputs, wide_outputs = (math.ceil(channels / LANES) * LANES for channels in (inputs, outputs))
    each_tile = 1.15 * inputs * wide_outputs + 12 * (wide_inputs + wide_outputs)
    cost = math.prod(_tiles(count, height, width, taps)) * each_tile + 12 * inputs * wide_outputs
    direct_cost = count * height * width * taps**2 * inputs * (outputs + 16) / 30
    return paths.forced() or (inputs >= LANES // 2 and cost < direct_cost)


def _schedule(y: Images, inputs: int, taps: int, summing: bool) -> tuple[Schedule, int]:
    """Also the chunk, or 0 to keep the filters. Sums over several blocks must be kept."""
    tiles, threads = _tiles(y.count, y.pixels // y.width, y.width, taps), torch.get_num_threads()
    if inputs * y.channels > 2 * _CHUNK * PANEL:
        plan = schedule(tiles, 2 * _BLOCK_TILES if summing else _BLOCK_TILES, y.channels, 1, threads)
        if plan.blocks <= plan.groups * (1 if summing else 3):
            return plan, _CHUNK
    return schedule(tiles, _BLOCK_TILES, y.channels, POINTS * inputs, threads), 0


def _panels(rows: int, columns: int) -> Matrices:
    point_step = rows * PANEL + LANES  # the extra vector keeps the 36 apart in the cache
    return Matrices(Scratch(math.ceil(columns / PANEL) * POINTS * point_step), point_step, PANEL, POINTS * point_step)


def _run(kernel: Any, plan: Schedule, chunk: int, inputs: int, taps: int, *arguments: Any) -> bool:
    """False if the kernel met values that only direct convolution handles."""
    row_step = row_length(inputs) if inputs > 64 else math.ceil(inputs / LANES) * LANES
    point_step = (plan.tiles * row_step // LANES | 1) * LANES
    patches = Matrices(Scratch(POINTS * point_step), point_step, row_step, PANEL)
    pixels = math.prod(tiles * (7 - taps) + taps - 1 for tiles in (plan.block_rows, plan.block_columns))
    filters = _panels(chunk, PANEL) if chunk else _panels(inputs, plan.slice_width)
    scratch = patch_scratch(max(pixels, taps**2 * LANES)), filters, patches, _panels(plan.tiles, PANEL)
    return kernel(plan.parts(torch.get_num_threads()), *arguments, plan, chunk, *scratch)


def _convolve(x: Images, filters: Images, flip: bool, bias: Tensor, padding: tuple[int, ...], y: Images) -> Tensor:
    taps, arguments = filters.width, (x, filters, flip, bias, y, Scratch(2 * PANEL), padding)
    if not _run(kernels(taps)[0], *_schedule(y, x.channels, taps, summing=False), x.channels, taps, *arguments):
        return NotImplemented
    ties.restore(x, bias, padding, y, taps)
    return y.data


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Any, y: Images) -> Tensor:
    return _convolve(x, filters_of(weight.contiguous()), False, bias, geometry.padding, y)


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Any, dx: Images) -> Tensor:
    """A convolution too, with the filters flipped and their two channel dimensions swapped."""
    filters = images(weight.contiguous() if weight.shape[1] == 1 else weight)
    return _convolve(dy, filters, True, bias, tuple(filters.width - 1 - side for side in geometry.padding), dx)


def weight_gradient(dy: Images, x: Images, shape: tuple[int, ...], geometry: Any) -> Tensor:
    plan, chunk = _schedule(dy, x.channels, shape[2], summing=True)
    pieces = memory.dense(plan.groups * shape[0], *shape[1:], dtype=x.data.dtype if plan.groups == 1 else torch.float32)
    finished = _run(
        kernels(shape[2])[1], plan, chunk, x.channels, shape[2], x, dy, filters_of(pieces), geometry.padding
    )
    return summed(pieces, shape) if finished else NotImplemented

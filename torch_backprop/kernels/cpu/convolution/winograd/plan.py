"""Convolution and its two gradients with fewer multiplications: 3x3 and 5x5, or with stride 2, 3x3 and 4x4."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.kernels.cpu.convolution.winograd import guard, sums, ties
from torch_backprop.kernels.cpu.convolution.winograd.blocks import Schedule, schedule
from torch_backprop.kernels.cpu.convolution.winograd.levels import Levels, Meter, tally_size
from torch_backprop.kernels.cpu.convolution.winograd.loops import kernels
from torch_backprop.kernels.cpu.convolution.winograd.tiles import Matrices
from torch_backprop.kernels.cpu.convolution.winograd.transforms import Algorithm
from torch_backprop.kernels.cpu.matmul.microkernel import PANEL, row_length
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import Images, filters_of, images, patch_scratch
from torch_backprop.kernels.cpu.runtime.prefetch import prefetch_queue
from torch_backprop.kernels.cpu.runtime.reduction import summed
from torch_backprop.kernels.cpu.runtime.simd import LANES
from torch_backprop.layers.convolution import Geometry

_BLOCK_TILES = {1: 48, 2: 32}  # by stride
_CHUNK = 32


def _tiles(count: int, height: int, width: int, algorithm: Algorithm) -> tuple[int, int, int]:
    return count, math.ceil(height / algorithm.tile), math.ceil(width / algorithm.tile)


def suits(weight_shape: Sequence[int], output_shape: Sequence[int], geometry: Geometry) -> bool:
    sizes: Any = {(1, 1): ((3, 3), (5, 5)), (2, 2): ((3, 3), (4, 4)) if geometry.padding == (1, 1) else ()}
    if tuple(weight_shape[2:]) not in sizes.get(geometry.stride, ()) or max(*geometry.dilation, geometry.groups) > 1:
        return False
    (count, _, height, width), (outputs, inputs, taps, _) = output_shape, weight_shape
    algorithm = Algorithm(taps, geometry.stride[0])

    # Roughly the cycles. Channels come in whole vectors, and the filters cost the same however few the tiles.
    wide_inputs, wide_outputs = (math.ceil(channels / LANES) * LANES for channels in (inputs, outputs))
    each_tile = algorithm.points**2 * (inputs * wide_outputs / 31 + (wide_inputs + wide_outputs) / 3)
    filters = algorithm.filter_points**2 * inputs * wide_outputs / 3
    cost = math.prod(_tiles(count, height, width, algorithm)) * each_tile + filters
    direct_cost = count * height * width * taps**2 * inputs * (outputs + 16) / 30
    return paths.forced() or (inputs >= LANES // 2 and cost < direct_cost)


def _schedule(y: Images, inputs: int, algorithm: Algorithm, summing: bool) -> tuple[Schedule, int]:
    """Also the chunk, or 0 to keep the filters. Sums over several blocks must be kept."""
    tiles, threads = _tiles(y.count, y.pixels // y.width, y.width, algorithm), torch.get_num_threads()
    most = _BLOCK_TILES[algorithm.stride]
    if inputs * y.channels > 2 * _CHUNK * PANEL:
        plan = schedule(tiles, 2 * most if summing else most, y.channels, 1, threads)
        if plan.blocks <= plan.groups * (1 if summing else 3):
            return plan, _CHUNK
    most = most * 4 // 3 if inputs <= 128 and algorithm.stride == 1 else most
    return schedule(tiles, most, y.channels, algorithm.filter_points**2 * inputs, threads), 0


def _panels(side: int, rows: int, columns: int) -> Matrices:
    point_step = rows * PANEL + LANES  # the extra vector keeps the points apart in the cache
    panel_step = side**2 * point_step
    return Matrices(Scratch(math.ceil(columns / PANEL) * panel_step), side, point_step, PANEL, panel_step)


def _block_pixels(plan: Schedule, algorithm: Algorithm) -> int:
    return math.prod(
        max((tiles - 1) * algorithm.advance + algorithm.patch, tiles * algorithm.tile)
        for tiles in plan.largest_block[1:]
    )


def _run(algorithm: Algorithm, summing: bool, plan: Schedule, chunk: int, inputs: int, *arguments: Any) -> bool:
    """False if the kernel met values that only direct convolution handles."""
    side, row_step = algorithm.points, row_length(inputs) if inputs > 64 else math.ceil(inputs / LANES) * LANES
    point_step = (plan.tiles * row_step // LANES | 1) * LANES
    patches = Matrices(Scratch(side**2 * point_step), side, point_step, row_step, PANEL)
    panel = patch_scratch(max(_block_pixels(plan, algorithm), algorithm.taps**2 * LANES))
    filters = _panels(algorithm.filter_points, *((chunk, PANEL) if chunk else (inputs, plan.slice_width)))
    scratch = panel, filters, patches, _panels(side, plan.tiles, PANEL), prefetch_queue()
    return kernels(algorithm)[summing](plan.parts(torch.get_num_threads()), *arguments, plan, chunk, *scratch)


def _convolve(x: Images, filters: Images, flip: bool, bias: Tensor, y: Images, fields: ties.Fields) -> Tensor:
    algorithm = Algorithm(filters.width, max(fields.stride, fields.spacing), fields.spacing > 1)
    padding = tuple(side // fields.spacing for side in fields.padding)
    plan, chunk = _schedule(y, x.channels, algorithm, summing=False)
    pixels = x.count * x.pixels
    levels = Levels(
        allocation.dense(pixels), allocation.dense(pixels), allocation.dense(plan.slices * math.prod(plan[:3]))
    )
    vectors = _block_pixels(plan, algorithm) + LANES, tally_size(filters.width) * PANEL // LANES**2
    meter = Meter(*[Scratch(count * LANES) for count in (*vectors, math.ceil(y.channels / LANES), plan.tiles)])
    operands = x, filters, flip, bias, y
    if not (
        _run(algorithm, False, plan, chunk, x.channels, *operands, levels, meter, padding)
        and guard.repair(*operands, fields, algorithm.tile, levels)
    ):
        return NotImplemented
    ties.restore(x, bias, y, fields)
    return y.data


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Geometry, y: Images) -> Tensor:
    fields = ties.Fields(weight.shape[2], geometry.padding, geometry.stride[0], 1)
    return _convolve(x, filters_of(weight.contiguous()), False, bias, y, fields)


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Geometry, dx: Images) -> Tensor:
    """A convolution too, with the filters flipped and their two channel dimensions swapped."""
    filters, taps = images(weight.contiguous() if weight.shape[1] == 1 else weight), weight.shape[2]
    fields = ties.Fields(taps, tuple(taps - 1 - side for side in geometry.padding), 1, geometry.stride[0])
    return _convolve(dy, filters, True, bias, dx, fields)


def weight_gradient(dy: Images, x: Images, shape: tuple[int, ...], geometry: Geometry) -> Tensor:
    algorithm = Algorithm(shape[2], geometry.stride[0])
    plan, chunk = _schedule(dy, x.channels, algorithm, summing=True)
    pieces = allocation.dense(
        plan.groups * shape[0], *shape[1:], dtype=x.data.dtype if plan.groups == 1 else torch.float32
    )
    noise = allocation.dense(plan.groups * shape[0] * shape[1])
    if not _run(algorithm, True, plan, chunk, x.channels, x, dy, filters_of(pieces), noise, geometry.padding):
        return NotImplemented
    dweight = summed(pieces, shape)
    return dweight if sums.repair(x, dy, dweight, noise, geometry) else NotImplemented

"""Any convolution of NCHW tensors as a matrix product, with a block of receptive fields unfolded in the cache.

Vectors run along the pixels, and the filters are read where they lie. oneDNN does the same arithmetic, but first copies
both into layouts of its own, and the result back afterwards.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_backprop.kernels.cpu.convolution.im2col import loops
from torch_backprop.kernels.cpu.convolution.im2col.loops import Split
from torch_backprop.kernels.cpu.convolution.im2col.unfolding import Axes, axes_of, one_tap, unfolded
from torch_backprop.kernels.cpu.matmul.microkernel import PANEL, packed_size, scratch_matrix
from torch_backprop.kernels.cpu.pointwise import producers
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import Images
from torch_backprop.kernels.cpu.runtime.launch import parts_for
from torch_backprop.kernels.cpu.runtime.prefetch import prefetch_queue
from torch_backprop.kernels.cpu.runtime.reduction import summed
from torch_backprop.kernels.cpu.runtime.simd import LANES
from torch_backprop.layers.convolution import Geometry

_CACHE = 80 << 10  # elements of one scratch matrix
_DEPTH = 256  # of a product, which then outweighs reading and writing its sums


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of pieces, at most about `most`, that cut `total` evenly."""
    return math.ceil(total / math.ceil(total / max(most, multiple)) / multiple) * multiple


def _threads(y: Images, weight_shape: Sequence[int]) -> int:
    work = y.count * y.pixels * math.prod(weight_shape[1:]) * (weight_shape[0] + 16)
    return parts_for(torch.get_num_threads(), work, grain=1 << 19)


def _divided(ways: int, channels: int, units: int, by_channels: bool) -> tuple[int, int]:
    """Slices of the channels and pieces of the columns, which come in `units`, to occupy this many threads."""
    uneven = math.ceil(units / ways) * ways > 1.15 * units
    if (by_channels or uneven) and channels >= 4 * ways:
        return ways, 1
    return min(math.ceil(ways / units), channels), min(ways, units)


def _ways(threads: int, groups: int) -> int:
    return threads // math.gcd(threads, groups)


def _blocks(y: Images, pieces: int, most: int, capacity: int, multiple: int) -> tuple[int, int]:
    """The columns in a block, about `most` and within `capacity`, and the unit that pieces are cut by.

    Blocks of whole images all have the same runs, which are then listed once.
    """
    images = math.ceil(y.count / pieces)
    columns = _even(images, max(most // y.pixels, 1)) * y.pixels
    full = columns >= 0.94 * math.ceil(columns / LANES) * LANES and images * pieces <= 1.06 * y.count
    if full and columns <= max(most, capacity):
        return columns, y.pixels
    return _even(math.ceil(y.count * y.pixels / pieces), most, multiple), multiple


def _is_padded(axes: Axes) -> bool:
    return any(axis.padding for axis in axes)


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Geometry, y: Images) -> Tensor:
    axes, groups = axes_of(x.data.shape, y.data.shape, weight.shape, geometry), geometry.groups
    inputs, outputs, total, taps = weight.shape[1], len(weight) // groups, y.count * y.pixels, weight[0, 0].numel()
    threads = _threads(y, weight.shape)
    slices, pieces = _divided(_ways(threads, groups), outputs, math.ceil(total / PANEL), outputs > 2 * total)
    slices *= math.ceil(outputs / slices / 512)
    rows, channels = math.ceil(outputs / slices), _even(inputs, 256 // taps)
    capacity = _CACHE // max(rows, channels * taps)
    columns, unit = _blocks(y, pieces, min(capacity, 512) // PANEL * PANEL, capacity, PANEL)
    split = Split(groups, inputs, outputs, slices, pieces, columns, channels, _is_padded(axes), unit)
    scratch = unfolded(axes, channels, columns, True), unfolded(one_tap(y.pixels), rows, columns, False)
    loops.convolve(threads, x, weight.contiguous(), bias, y, split, *scratch, prefetch_queue())
    return y.data


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Geometry, dx: Images) -> Tensor:
    axes, groups = axes_of(dx.data.shape, dy.data.shape, weight.shape, geometry), geometry.groups
    inputs, outputs, total, taps = weight.shape[1], len(weight) // groups, dy.count * dy.pixels, weight[0, 0].numel()
    threads = _threads(dy, weight.shape)
    slices, pieces = _divided(_ways(threads, groups), inputs, dy.count, inputs * taps > total)
    channels = _even(math.ceil(inputs / slices), 96 // taps if taps == 1 else 144 // taps)
    most = min(max(_CACHE // outputs, min(_DEPTH, 5 * _CACHE // outputs), 2 * PANEL), 512) // PANEL * PANEL
    columns, _ = _blocks(dy._replace(count=math.ceil(dy.count / pieces)), 1, most, 0, PANEL)
    split = Split(groups, inputs, outputs, slices, pieces, columns, channels, False, dy.pixels, _even(outputs, _DEPTH))
    gradients, fields = unfolded(one_tap(dy.pixels), outputs, columns, True), unfolded(axes, channels, columns, False)
    scratch = gradients, scratch_matrix(split.rows, channels * taps), fields, prefetch_queue()
    loops.scatter(threads, dy, weight.contiguous(), bias, dx, split, axes != one_tap(dx.pixels), *scratch)
    return dx.data


def weight_gradient(
    dy: Images, x: Images, shape: tuple[int, ...], geometry: Geometry, producer: Tensor | None = None
) -> Tensor:
    axes, groups = axes_of(x.data.shape, dy.data.shape, shape, geometry), geometry.groups
    inputs, outputs, total, taps = shape[1], shape[0] // groups, dy.count * dy.pixels, math.prod(shape[2:])
    threads = _threads(dy, shape)
    slices, pieces = _divided(_ways(threads, groups), inputs, math.ceil(total / LANES), 4 * inputs * taps > total)

    def waste(channels: int) -> float:
        """Each step fills whole vectors, and reads the gradients again."""
        return math.ceil(math.ceil(inputs / channels) / slices) * (math.ceil(channels * taps / 32) * 32 + 12)

    rows = _even(outputs, 144, 6) if outputs > _DEPTH // 2 else outputs
    widest = max(min(_CACHE // rows, 320 if rows == outputs else _DEPTH), PANEL) // taps
    channels = min(range(1, min(max(widest, 1), inputs) + 1), key=waste)
    capacity = _CACHE // max(rows, 2 * channels * taps, PANEL)
    columns, unit = _blocks(dy, pieces, _DEPTH, capacity, LANES)
    split = Split(
        groups, inputs, outputs, slices, pieces, columns, channels, _is_padded(axes), unit, min(rows, outputs)
    )
    scratch = unfolded(axes, channels, columns, False), unfolded(one_tap(dy.pixels), rows, columns, False)
    dweight, packed = allocation.dense(pieces * shape[0], *shape[1:]), Scratch(packed_size(columns, channels * taps))
    is_whole = channels * taps % LANES == inputs * taps % LANES == 0
    sums = scratch_matrix(0 if is_whole and outputs * channels * taps > _CACHE else outputs, channels * taps)
    loops.correlate(
        threads, x, dy, dweight, split, *scratch, packed, sums, prefetch_queue(), producers.or_none(producer)
    )
    return summed(dweight, shape)

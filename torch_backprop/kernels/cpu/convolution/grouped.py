"""Convolution in narrow groups, of which depthwise is the narrowest, 16 channels at a time.

A term is one tap of the filter on one channel of the group. Tables say where each pixel and each term lies in a panel,
so one loop serves every stride and dilation, and all three formulas.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from torch_backprop.kernels.cpu.pointwise import producers
from torch_backprop.kernels.cpu.pointwise.producers import produce
from torch_backprop.kernels.cpu.runtime import allocation, simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import (
    Images,
    Patch,
    clear,
    locate,
    my_panels,
    panels_in,
    patch_scratch,
    read_patch,
    read_run,
    write_run,
)
from torch_backprop.kernels.cpu.runtime.launch import Kernel, parts_for
from torch_backprop.kernels.cpu.runtime.recording import table
from torch_backprop.kernels.cpu.runtime.reduction import summed
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, inlined, load, store
from torch_backprop.layers.convolution import Geometry

WIDTHS = (1, 2, 4, 8, 16)  # channels in a group, which must lie within one vector

_ABREAST = 10 if simd.AVX512 else 5  # sums in flight at once, as many as the registers hold
_RUN = 128  # pixels that are summed before they join a total


class Walk(NamedTuple):
    """A phase is the outputs that have the same terms. Only a strided transposed convolution has more than one."""

    patch: Patch
    phases: Array  # for each: its last term and one, its first pixel, and its rows and columns
    offsets: Array  # of each term in the panel, from its pixel's place
    weights: Array  # of each term, from the first of its channel's weights
    channel_step: int  # between the weights of a group's channels
    reading: tuple[int, int]  # from one output to the next, down and across, in the panel
    writing: tuple[int, int]  # and in the result


def _walk(shape: Sequence[int], geometry: Geometry, y: Images, transposed: bool) -> Walk:
    """A line is an image of one row."""
    width, (rows, columns) = shape[1], (1, *shape[2:])[-2:]
    strides, gaps = (1, *geometry.stride)[-2:], (1, *geometry.dilation)[-2:]
    reading, writing = ((1, 1), strides) if transposed else (strides, (1, 1))

    def phases_along(axis: int, taps: int, padding: int, size: int) -> list[tuple[int, int, dict[int, int]]]:
        """Each one's first output, its length, and how far each of its taps reads from that output's place."""
        step, found = writing[axis], []
        for first in range(min(step, size)):
            reaches = [tap * gaps[axis] - padding for tap in range(taps)]
            reaches = [first - each for each in reaches] if transposed else reaches
            reads = {tap: each // step for tap, each in enumerate(reaches) if each % step == 0}
            found.append((first, len(range(first, size, step)), reads))
        return found

    def span(axis: int) -> tuple[int, int]:
        reads = [(at, length) for _, length, taps in axes[axis] for at in taps.values()] or [(0, 1)]
        start = min(at for at, _ in reads)
        return start, max(at + (length - 1) * reading[axis] for at, length in reads) + 1 - start

    sizes = y.pixels // y.width, y.width
    axes = list(map(phases_along, range(2), (rows, columns), (0, *geometry.padding)[-2:], sizes))
    (top, height), (left, breadth) = span(0), span(1)
    steps = (width * rows * columns, rows * columns)[:: -1 if transposed else 1]
    phases, offsets, weights = list[int](), list[int](), list[int]()
    for (row, tall, down), (column, wide, across) in itertools.product(*axes):
        for channel, i, j in itertools.product(range(width), down, across):
            offsets.append(((down[i] - top) * breadth + across[j] - left) * LANES + channel)
            weights.append(channel * steps[1] + i * columns + j)
        phases += len(offsets), row * y.width + column, tall, wide
    tables = [table(torch.tensor(each, dtype=torch.int64, device="cpu")) for each in (phases, offsets, weights)]
    moves = (reading[0] * breadth, reading[1]), (writing[0] * y.width, writing[1])
    return Walk(Patch(top, left, height, breadth), tables[0], tables[1], tables[2], steps[0], *moves)


def _summer(width: int) -> Any:
    @intrinsic
    def sums_abreast(
        typer: Any, panel: Any, places: Any, which: Any, offsets: Any, run: Any, factors: Any, at: Any
    ) -> Any:
        """For each of the next few places in the range `which`: the sum, over the range `run`, of a vector of factors
        times what the panel has at that offset from the place. Every lane of a group gets the group's first.
        """

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def entry(slot: int, number: Any) -> Any:
                return builder.load(simd.address(context, builder, signature.args[slot], args[slot], number, one))

            def vector(slot: int, start: Any) -> Any:
                return simd.load_floats(context, builder, signature.args[slot], args[slot], start, simd.index(LANES))

            one, floats, firsts = simd.index(1), context.get_value_type(simd.FLOATS), range(0, LANES, width)
            (first, stop), sums, starts = cgutils.unpack_tuple(builder, args[2]), [], []
            for number in (builder.add(first, simd.index(each)) for each in range(_ABREAST)):
                starts.append(entry(1, builder.select(builder.icmp_signed("<", number, stop), number, first)))
                sums.append(cgutils.alloca_once_value(builder, floats(None)))
            with cgutils.for_range_slice(builder, *cgutils.unpack_tuple(builder, args[4]), one) as (number, _):
                factor = vector(5, builder.add(args[6], builder.mul(number, simd.index(LANES))))
                for start, total in zip(starts, sums, strict=True):
                    read = vector(0, builder.add(start, entry(3, number)))
                    read = builder.shuffle_vector(read, read, simd.lane_numbers(sorted([*firsts] * width)))
                    terms = [read, factor, builder.load(total)]
                    builder.store(simd.call_llvm(builder, "fmuladd.v16f32", floats, terms), total)
            return context.make_tuple(builder, signature.return_type, list(map(builder.load, sums)))

        pair = types.UniTuple(types.intp, 2)
        return types.UniTuple(simd.FLOATS, _ABREAST)(panel, places, pair, offsets, pair, factors, types.intp), generate

    return sums_abreast


@inlined
def _list_pixels(walk: Walk, sources: Array, targets: Array) -> None:
    """Where each output reads and where it goes, a phase at a time."""
    number = 0
    for phase in range(0, len(walk.phases), 4):
        for row in range(walk.phases[phase + 2]):
            for column in range(walk.phases[phase + 3]):
                sources[number] = (row * walk.reading[0] + column * walk.reading[1]) * LANES
                targets[number] = (walk.phases[phase + 1] + row * walk.writing[0] + column * walk.writing[1]) * LANES
                number += 1


@inlined
def _add(array: Array, at: int, vector: Any) -> None:
    store(array, at, LANES, load(array, at, LANES) + vector)


@functools.cache
def _kernels(width: int) -> tuple[Kernel, Kernel]:
    sums_abreast = _summer(width)

    def convolve(
        part: int, parts: int, x: Images, weight: Array, bias: Array, y: Images, walk: Walk, scratch: Any
    ) -> None:
        (panel, sources, targets, factors, out), terms = scratch, len(walk.offsets)
        clear(panel, walk.patch.height * walk.patch.width + 1)
        _list_pixels(walk, sources, targets)
        simd.fill(factors, 0.0)
        for channel in range(x.channels):
            start = channel // width * width * (len(weight) // x.channels) + channel % width * walk.channel_step
            at = channel // LANES * terms * LANES + channel % LANES
            for term in range(terms):
                factors[at + term * LANES] = simd.load_one(weight, start + walk.weights[term])
        for mine in range(*my_panels(x, part, parts)):
            image, channel = locate(x, mine)
            read_patch(x, image, channel, walk.patch, panel)
            shift, pixels, run = load(bias, channel, len(bias) - channel), (0, 0), (0, 0)
            for phase in range(0, len(walk.phases), 4):
                pixels = pixels[1], pixels[1] + walk.phases[phase + 2] * walk.phases[phase + 3]
                run = run[1], walk.phases[phase]
                for first in range(pixels[0], pixels[1], _ABREAST):
                    sums = sums_abreast(panel, sources, (first, pixels[1]), walk.offsets, run, factors, channel * terms)
                    for place, total in enumerate(sums):
                        if first + place < pixels[1]:
                            store(out, targets[first + place], LANES, total + shift)
            write_run(y, image, channel, 0, y.pixels, out, 0)

    def correlate(part: int, parts: int, x: Images, dy: Images, dweight: Images, walk: Walk, scratch: Any) -> None:
        """`dweight` has an image for each thread. `totals` is (vectors of channels, terms, 16)."""
        (panel, sources, targets, totals, gradients, own, planes, producer), terms = scratch, len(walk.offsets)
        clear(panel, walk.patch.height * walk.patch.width + 1)
        _list_pixels(walk, sources, targets)
        simd.fill(totals, 0.0)
        for mine in range(*my_panels(x, part, parts)):
            image, channel = locate(x, mine)
            source, corner = x, (image, channel)
            if len(producer):
                count = min(x.channels - channel, LANES)
                produce(producer, image * x.image_step + channel * x.pixels, count * x.pixels, 1, 0, planes, 0, 0)
                source, corner = Images(planes, 1, count, x.pixels, x.width, 0, x.pixels, 1), (0, 0)
            read_patch(source, corner[0], corner[1], walk.patch, panel)
            read_run(dy, image, channel, 0, dy.pixels, gradients, 0)
            clear(own, terms)
            for start in range(0, dy.pixels, _RUN):
                run = start, min(start + _RUN, dy.pixels)
                for first in range(0, terms, _ABREAST):
                    sums = sums_abreast(panel, walk.offsets, (first, terms), sources, run, gradients, 0)
                    for place, total in enumerate(sums):
                        if first + place < terms:
                            _add(own, (first + place) * LANES, total)
            for at in range(0, terms * LANES, LANES):
                _add(totals, channel * terms + at, load(own, at, LANES))
        for channel in range(0, x.channels, LANES):
            write_run(dweight, part, channel, 0, terms, totals, channel * terms)

    return Kernel(convolve, identity=str(width)), Kernel(correlate, identity=str(width))


def _parts(x: Images, weight_shape: Sequence[int]) -> int:
    return parts_for(panels_in(x), x.data.numel() * weight_shape[1])


def _scratch(walk: Walk, y: Images) -> tuple[Scratch, ...]:
    """A panel, the tables of pixels, a vector for each term of each 16 channels, and one for each output."""
    panel, pixels = patch_scratch(walk.patch.height * walk.patch.width + 1), Scratch(y.pixels, torch.int64)
    terms = Scratch(math.ceil(y.channels / LANES) * len(walk.offsets) * LANES)
    return panel, pixels, pixels, terms, Scratch(y.pixels * LANES)


def convolve(
    x: Images, weight: Tensor, bias: Tensor, geometry: Geometry, y: Images, transposed: bool = False
) -> Tensor:
    walk, kernel = _walk(weight.shape, geometry, y, transposed), _kernels(weight.shape[1])[0]
    kernel(_parts(x, weight.shape), x, weight.contiguous(), bias, y, walk, _scratch(walk, y))
    return y.data


convolve_transposed = functools.partial(convolve, transposed=True)


def weight_gradient(
    dy: Images, x: Images, shape: tuple[int, ...], geometry: Geometry, producer: Tensor | None = None
) -> Tensor:
    walk, parts, terms = _walk(shape, geometry, dy, False), _parts(x, shape), math.prod(shape[1:])
    pieces = allocation.dense(parts * shape[0], *shape[1:])
    dweight = Images(pieces, parts, x.channels, terms, shape[-1], x.channels * terms, terms, 1)
    planes = Scratch(0 if producer is None else LANES * x.pixels, x.data.dtype)
    scratch = *_scratch(walk, dy), Scratch(terms * LANES), planes, producers.or_none(producer)
    _kernels(shape[1])[1](parts, x, dy, dweight, walk, scratch)
    return summed(pieces, shape)

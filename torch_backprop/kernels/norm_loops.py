"""The loops of the norms. Sums are made in float32 vectors, and join float64 totals every few hundred elements."""

import math
from typing import Any, NamedTuple

from torch_backprop.kernels import simd
from torch_backprop.kernels.elementwise_loops import add_by_lane
from torch_backprop.kernels.runtime import Kernel, share
from torch_backprop.kernels.simd import LANES, Array, Vector, device_function, fill, inlined, load, store, where

_STRETCH = 64 * LANES
_ROWS = 16


class Shape(NamedTuple):
    samples: int
    rows: int
    channels: int
    length: int
    pooled: int
    centred: int


class Rows(NamedTuple):
    """Element (sample, row, channel, place) is data[(sample * rows + row) * step + channel * length + place]."""

    data: Any
    step: int


class Moving(NamedTuple):
    """The running averages, which are empty if there are none."""

    mean: Any
    variance: Any
    momentum: float


@device_function
def _sum_runs(
    a: Rows, b: Rows, row: int, rows: int, start: int, length: int, p: float, q: float
) -> tuple[float, float]:
    """sum((a - p) (b - q)) and sum(a - p), over one stretch of each of some rows."""
    product, total, pending = 0.0, 0.0, 0
    products = more_products = totals = simd.splat(0.0)
    for each in range(row, row + rows):
        left, right = each * a.step + start, each * b.step + start
        for first in range(0, length, _STRETCH):
            last = min(first + _STRETCH, length)
            pairs = last - (last - first) % (2 * LANES)
            for at in range(first, pairs, 2 * LANES):  # two sums in flight
                one, other = load(a.data, left + at, LANES) - p, load(a.data, left + at + LANES, LANES) - p
                products += one * (load(b.data, right + at, LANES) - q)
                more_products += other * (load(b.data, right + at + LANES, LANES) - q)
                totals += one + other
            for at in range(pairs, last, LANES):
                one = where(simd.first_lanes(last - at), load(a.data, left + at, last - at) - p, 0.0)
                products, totals = products + one * (load(b.data, right + at, last - at) - q), totals + one
            pending += last - first + LANES
            if pending > _STRETCH:
                product, total = product + simd.lane_sum(products + more_products), total + simd.lane_sum(totals)
                products = more_products = totals = simd.splat(0.0)
                pending = 0
    return product + simd.lane_sum(products + more_products), total + simd.lane_sum(totals)


@inlined
def _size(shape: Shape) -> int:
    return shape.rows * shape.pooled * shape.length


@inlined
def _finish(at: int, variance: float, shape: Shape, means: Array, rstds: Array, eps: float, moving: Moving) -> None:
    rstd = 1 / math.sqrt(variance + eps)
    for each in range(at, at + shape.pooled):
        means[each], rstds[each] = means[at], rstd
    if len(moving.mean):
        unbiased = variance * _size(shape) / (_size(shape) - 1)
        moving.mean[at] = (1 - moving.momentum) * moving.mean[at] + moving.momentum * means[at]
        moving.variance[at] = (1 - moving.momentum) * moving.variance[at] + moving.momentum * unbiased


@Kernel
def measure_runs(
    part: int, parts: int, x: Rows, shape: Shape, means: Array, rstds: Array, eps: float, moving: Moving
) -> None:
    for group in range(*share(len(means) // shape.pooled, part, parts)):
        at = group * shape.pooled
        place = (
            at // shape.channels * shape.rows,
            shape.rows,
            at % shape.channels * shape.length,
            shape.pooled * shape.length,
        )
        means[at] = _sum_runs(x, x, *place, simd.ZERO, simd.ZERO)[1] / _size(shape) if shape.centred else 0.0
        _finish(at, _sum_runs(x, x, *place, means[at], means[at])[0] / _size(shape), shape, means, rstds, eps, moving)


@Kernel
def sum_columns(
    part: int,
    parts: int,
    a: Rows,
    b: Rows,
    means: Array,
    centre_a: int,
    centre_b: int,
    shape: Shape,
    pieces: int,
    totals: Array,
) -> None:
    """sum(a b) and sum(a) for each channel of each piece, where either factor may have its mean taken off."""
    channels = shape.channels
    for job in range(*share(shape.samples * pieces, part, parts)):
        sample, (top, bottom) = job // pieces, share(shape.rows, job % pieces, pieces)
        fill(totals[2 * job * channels : 2 * (job + 1) * channels], 0.0)
        for first in range(top, bottom, _ROWS):
            for at in range(0, channels, LANES):
                mean = load(means, sample * channels + at, channels - at)
                products = sums = simd.splat(0.0)
                p, q = mean if centre_a else sums, mean if centre_b else sums
                for row in range(sample * shape.rows + first, sample * shape.rows + min(first + _ROWS, bottom)):
                    left = load(a.data, row * a.step + at, channels - at) - p
                    products += left * (load(b.data, row * b.step + at, channels - at) - q)
                    sums += left
                add_by_lane(totals, 2 * job * channels + at, channels, channels - at, (products, sums))


@inlined
def _over_pieces(totals: Array, pieces: int, shape: Shape, sample: int, column: int) -> float:
    total = 0.0
    for job in range(sample * pieces, (sample + 1) * pieces):
        total += totals[2 * job * shape.channels + column]
    return total


@Kernel
def measure_columns(
    part: int,
    parts: int,
    totals: Array,
    pieces: int,
    about_mean: int,
    shape: Shape,
    means: Array,
    rstds: Array,
    eps: float,
    moving: Moving,
) -> None:
    for sample in range(shape.samples):
        for first in range(0, shape.channels, shape.pooled):
            total, at = 0.0, sample * shape.channels + first
            for channel in range(first, first + shape.pooled):
                total += _over_pieces(totals, pieces, shape, sample, channel + (0 if about_mean else shape.channels))
            if about_mean:
                _finish(at, total / _size(shape), shape, means, rstds, eps, moving)
            else:
                fill(means[at : at + shape.pooled], total / _size(shape))


@Kernel
def recall(part: int, parts: int, mean: Array, variance: Array, eps: float, means: Array, rstds: Array) -> None:
    for at in range(len(mean)):
        means[at], rstds[at] = mean[at], 1 / math.sqrt(variance[at] + eps)


@inlined
def _dx(dz: Vector, z: Vector, rstd: Any, mean_dz_z: Any, mean_dz: Any, own: int) -> Vector:
    return rstd * (dz - mean_dz - z * mean_dz_z) if own else rstd * dz


@inlined
def _weight_of(weight: Array, channel: int) -> float:
    return weight[channel] if len(weight) else simd.ONE


@inlined
def _weights_at(weight: Array, at: int) -> Vector:
    return load(weight, at, len(weight) - at) if len(weight) else simd.splat(1.0)


@Kernel
def differentiate_runs(
    part: int,
    parts: int,
    dy: Rows,
    x: Rows,
    weight: Array,
    means: Array,
    rstds: Array,
    dx: Array,
    shape: Shape,
    own: int,
    totals: Array,
) -> None:
    channels, length = shape.channels, shape.length
    for group in range(*share(len(rstds) // shape.pooled, part, parts)):
        sample, first = group * shape.pooled // channels, group * shape.pooled % channels
        mean, rstd, sum_dz_z, sum_dz = means[group * shape.pooled], rstds[group * shape.pooled], 0.0, 0.0
        for channel in range(first, first + shape.pooled):
            product, total = _sum_runs(
                dy, x, sample * shape.rows, shape.rows, channel * length, length, simd.ZERO, mean
            )
            totals[2 * sample * channels + channel], totals[(2 * sample + 1) * channels + channel] = (
                product * rstd,
                total,
            )
            sum_dz_z, sum_dz = (
                sum_dz_z + _weight_of(weight, channel) * product * rstd,
                sum_dz + _weight_of(weight, channel) * total,
            )
        mean_dz_z, mean_dz = simd.splat(sum_dz_z / _size(shape)), simd.splat(sum_dz / _size(shape))
        for channel in range(first, first + shape.pooled):
            scale, stop = _weight_of(weight, channel), (channel + 1) * length
            for row in range(sample * shape.rows, (sample + 1) * shape.rows):
                for at in range(channel * length, stop, LANES):
                    dz = load(dy.data, row * dy.step + at, stop - at) * scale
                    z = (load(x.data, row * x.step + at, stop - at) - mean) * rstd
                    store(dx, row * channels * length + at, stop - at, _dx(dz, z, rstd, mean_dz_z, mean_dz, own))


@Kernel
def average_columns(
    part: int, parts: int, totals: Array, pieces: int, weight: Array, rstds: Array, shape: Shape, means: Array
) -> None:
    """Turn sum(dy (x - mean)) into sum(dy z), and fill `means` with mean(dz z) and mean(dz)."""
    channels = shape.channels
    for sample in range(shape.samples):
        for job in range(sample * pieces, (sample + 1) * pieces):
            for channel in range(channels):
                totals[2 * job * channels + channel] *= rstds[sample * channels + channel]
        for first in range(0, 2 * channels, shape.pooled):
            total, at = 0.0, 2 * sample * channels + first
            for column in range(first, first + shape.pooled):
                scale = _weight_of(weight, column - channels if column >= channels else column)
                total += scale * _over_pieces(totals, pieces, shape, sample, column)
            fill(means[at : at + shape.pooled], total / _size(shape))


@Kernel
def differentiate_columns(
    part: int,
    parts: int,
    dy: Rows,
    x: Rows,
    weight: Array,
    means: Array,
    rstds: Array,
    dx: Array,
    shape: Shape,
    own: int,
    averages: Array,
) -> None:
    channels = shape.channels
    for row in range(*share(shape.samples * shape.rows, part, parts)):
        start = row // shape.rows * channels if shape.samples > 1 else 0
        for at in range(0, channels, LANES):
            count = channels - at
            rstd, dz = (
                load(rstds, start + at, count),
                load(dy.data, row * dy.step + at, count) * _weights_at(weight, at),
            )
            z = (load(x.data, row * x.step + at, count) - load(means, start + at, count)) * rstd
            mean_dz_z, mean_dz = load(averages, 2 * start + at, count), load(averages, 2 * start + channels + at, count)
            store(dx, row * channels + at, count, _dx(dz, z, rstd, mean_dz_z, mean_dz, own))


@Kernel
def differentiate_rows(
    part: int,
    parts: int,
    dy: Rows,
    x: Rows,
    weight: Array,
    means: Array,
    rstds: Array,
    dx: Array,
    shape: Shape,
    totals: Array,
    recent: Array,
) -> None:
    """For a weight that varies along the length. `recent` has the parameters' gradients from the last few rows."""
    length, mine = shape.length, totals[part * len(totals) // parts : (part + 1) * len(totals) // parts]
    top, bottom = share(shape.samples, part, parts)
    fill(mine, 0.0)
    fill(recent, 0.0)
    for row in range(top, bottom):
        mean, rstd, sum_dz_z, sum_dz = means[row] if shape.centred else simd.ZERO, rstds[row], 0.0, 0.0
        for first in range(0, length, _STRETCH):
            products = sums = simd.splat(0.0)
            for at in range(first, min(first + _STRETCH, length), LANES):
                count = length - at
                gradient = load(dy.data, row * length + at, count)
                product = gradient * ((load(x.data, row * length + at, count) - mean) * rstd)
                store(recent, at, count, load(recent, at, count) + product)
                store(recent, length + at, count, load(recent, length + at, count) + gradient)
                products, sums = products + product * _weights_at(weight, at), sums + gradient * _weights_at(weight, at)
            sum_dz_z, sum_dz = sum_dz_z + simd.lane_sum(products), sum_dz + simd.lane_sum(sums)
        mean_dz_z, mean_dz = simd.splat(sum_dz_z / length), simd.splat(sum_dz / length if shape.centred else 0.0)
        for at in range(row * length, (row + 1) * length, LANES):
            count = (row + 1) * length - at
            dz, z = (
                load(dy.data, at, count) * _weights_at(weight, at - row * length),
                (load(x.data, at, count) - mean) * rstd,
            )
            store(dx, at, count, _dx(dz, z, rstd, mean_dz_z, mean_dz, 1))
        if row % (2 * _ROWS) == 0 or row == bottom - 1:
            for at in range(2 * length):
                mine[at], recent[at] = mine[at] + recent[at], 0.0

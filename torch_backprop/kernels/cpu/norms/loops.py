"""The norms' sums and backward loops. Sums in float32 vectors join float64 totals every few hundred elements.

dx may be dy's own memory. With a `producer`, dy is dense, and is filled a block at a time just before it is read.
"""

from typing import Any, NamedTuple

from torch_backprop.kernels.cpu.pointwise.loops import add_by_lane
from torch_backprop.kernels.cpu.pointwise.producers import produce
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, share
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

_STRETCH = 64 * LANES
_ROWS = 16
_SMALL = 1 << 14  # elements of a statistic; the next one then fits in the cache too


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


@inlined
def _ahead(rows: Rows, count: int, length: int) -> int:
    """How far ahead to prefetch. The processor does not foresee the jump from one row's run to the next."""
    return 512 if count == 1 else length if count * length <= _SMALL else rows.step * ceil_div(512, length)


@inlined
def sum_runs(a: Rows, b: Rows, row: int, rows: int, start: int, length: int, p: float, q: float) -> tuple[float, float]:
    """sum((a - p) (b - q)) and sum(a - p), over one run of each of some rows."""
    product, total, together = 0.0, 0.0, ceil_div(_STRETCH, length + LANES)
    a_ahead, b_ahead = _ahead(a, rows, length), _ahead(b, rows, length)
    for top in range(row, row + rows, together):
        for first in range(0, length, _STRETCH):
            last = min(first + _STRETCH, length)
            whole, products, totals = last - last % LANES, simd.splat(0.0), simd.splat(0.0)
            for each in range(top, min(top + together, row + rows)):
                left, right = each * a.step + start, each * b.step + start
                for at in range(first, whole, LANES):
                    simd.fetch_ahead(a.data, left + at + a_ahead), simd.fetch_ahead(b.data, right + at + b_ahead)
                    one = load(a.data, left + at, LANES) - p
                    products, totals = products + one * (load(b.data, right + at, LANES) - q), totals + one
                if whole < last:
                    one = where(simd.first_lanes(last - whole), load(a.data, left + whole, last - whole) - p, 0.0)
                    products, totals = products + one * (load(b.data, right + whole, last - whole) - q), totals + one
            product, total = product + simd.lane_sum(products), total + simd.lane_sum(totals)
    return product, total


@inlined
def size_of(shape: Shape) -> int:
    return shape.rows * shape.pooled * shape.length


@device_function
def sum_columns(
    a: Rows, b: Rows, top: int, bottom: int, centres: Array, centre_a: bool, channels: int, totals: Array
) -> None:
    """Add on sum(a b) and sum(a) for each channel, with the centres taken off b, and perhaps off a."""
    for first in range(top, bottom, _ROWS):
        for at in range(0, channels, LANES):
            products = sums = simd.splat(0.0)
            q, last = load(centres, at, channels - at), min(first + _ROWS, bottom)
            p = q if centre_a else sums
            for row in range(first, last):
                ahead = at * _ROWS + (row - first) * LANES  # the next rows, in the order of memory
                simd.fetch_ahead(a.data, last * a.step + ahead), simd.fetch_ahead(b.data, last * b.step + ahead)
                left = load(a.data, row * a.step + at, channels - at) - p
                products += left * (load(b.data, row * b.step + at, channels - at) - q)
                sums += left
            add_by_lane(totals, at, channels, channels - at, (products, sums))


@inlined
def piece_of(shape: Shape, pieces: int, job: int) -> tuple[int, int]:
    top, bottom = share(shape.rows, job % pieces, pieces)
    return job // pieces * shape.rows + top, job // pieces * shape.rows + bottom


@Kernel
def sum_gradients(
    part: int, parts: int, dy: Rows, producer: Array, x: Rows, means: Array, shape: Shape, pieces: int, totals: Array
) -> None:
    """sum(dy (x - mean)) and sum(dy) for each channel of each piece."""
    channels = shape.channels
    for job in range(*share(shape.samples * pieces, part, parts)):
        mine = totals[2 * job * channels : 2 * (job + 1) * channels]
        (top, bottom), height = piece_of(shape, pieces, job), ceil_div(_SMALL, _ROWS * channels) * _ROWS
        fill(mine, 0.0)
        for first in range(top, bottom, height):
            last = min(first + height, bottom)
            if len(producer):
                produce(producer, first * channels, (last - first) * channels, 1, 0, dy.data, first * channels, 0)
            sum_columns(dy, x, first, last, means[job // pieces * channels :], False, channels, mine)


@inlined
def _over_pieces(totals: Array, pieces: int, shape: Shape, sample: int, column: int) -> float:
    total = 0.0
    for job in range(sample * pieces, (sample + 1) * pieces):
        total += totals[2 * job * shape.channels + column]
    return total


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
    producer: Array,
) -> None:
    channels, length = shape.channels, shape.length
    (produced, end), together = share(len(rstds) // shape.pooled, part, parts), ceil_div(_SMALL, size_of(shape))
    ahead, step = together * shape.pooled * length, channels * length
    for group in range(produced, end):
        sample, first = group * shape.pooled // channels, group * shape.pooled % channels
        if len(producer) and group == produced:
            produced = min(group + together, end, (sample + 1) * channels // shape.pooled)
            start, count = sample * shape.rows * step + first * length, (produced - group) * shape.pooled * length
            produce(producer, start, count, shape.rows, step, dy.data, start, step)
        mean, rstd, sum_dz_z, sum_dz = means[group * shape.pooled], rstds[group * shape.pooled], 0.0, 0.0
        for channel in range(first, first + shape.pooled):
            product, total = sum_runs(dy, x, sample * shape.rows, shape.rows, channel * length, length, simd.ZERO, mean)
            totals[2 * sample * channels + channel] = product * rstd
            totals[(2 * sample + 1) * channels + channel] = total
            sum_dz_z = sum_dz_z + _weight_of(weight, channel) * product * rstd
            sum_dz = sum_dz + _weight_of(weight, channel) * total
        mean_dz_z, mean_dz = simd.splat(sum_dz_z / size_of(shape)), simd.splat(sum_dz / size_of(shape))
        for channel in range(first, first + shape.pooled):
            scale, stop = _weight_of(weight, channel), (channel + 1) * length
            for row in range(sample * shape.rows, (sample + 1) * shape.rows):
                for at in range(channel * length, stop, LANES):
                    count = stop - at
                    simd.fetch_ahead(dx, row * step + at + ahead), simd.fetch_ahead(x.data, row * x.step + at + ahead)
                    dz = load(dy.data, row * dy.step + at, count) * scale
                    z = (load(x.data, row * x.step + at, count) - mean) * rstd
                    store(dx, row * step + at, count, _dx(dz, z, rstd, mean_dz_z, mean_dz, own))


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
            fill(means[at : at + shape.pooled], total / size_of(shape))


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
            rstd = load(rstds, start + at, count)
            dz = load(dy.data, row * dy.step + at, count) * _weights_at(weight, at)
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
    producer: Array,
) -> None:
    """For a weight that varies along the length. `recent` has the parameters' gradients from the last few rows."""
    length, mine = shape.length, totals[part * len(totals) // parts : (part + 1) * len(totals) // parts]
    top, bottom = share(shape.samples, part, parts)
    fill(mine, 0.0)
    fill(recent, 0.0)
    for row in range(top, bottom):
        if len(producer):
            produce(producer, row * length, length, 1, 0, dy.data, row * length, 0)
        mean, rstd, sum_dz_z, sum_dz = means[row] if shape.centred else simd.ZERO, rstds[row], 0.0, 0.0
        for first in range(0, length, _STRETCH):
            products = sums = simd.splat(0.0)
            for at in range(first, min(first + _STRETCH, length), LANES):
                count = length - at
                simd.fetch_ahead(dx, row * length + at)
                gradient = load(dy.data, row * length + at, count)
                product = gradient * ((load(x.data, row * length + at, count) - mean) * rstd)
                store(recent, at, count, load(recent, at, count) + product)
                store(recent, length + at, count, load(recent, length + at, count) + gradient)
                products, sums = products + product * _weights_at(weight, at), sums + gradient * _weights_at(weight, at)
            sum_dz_z, sum_dz = sum_dz_z + simd.lane_sum(products), sum_dz + simd.lane_sum(sums)
        mean_dz_z, mean_dz = simd.splat(sum_dz_z / length), simd.splat(sum_dz / length if shape.centred else 0.0)
        for at in range(row * length, (row + 1) * length, LANES):
            count = (row + 1) * length - at
            simd.fetch_ahead(dy.data, at + length), simd.fetch_ahead(x.data, at + length)
            dz = load(dy.data, at, count) * _weights_at(weight, at - row * length)
            z = (load(x.data, at, count) - mean) * rstd
            store(dx, at, count, _dx(dz, z, rstd, mean_dz_z, mean_dz, 1))
        if row % (2 * _ROWS) == 0 or row == bottom - 1:
            for at in range(0, 2 * length, LANES):
                add_by_lane(mine, at, 0, 2 * length - at, (load(recent, at, 2 * length - at),))
            fill(recent, 0.0)

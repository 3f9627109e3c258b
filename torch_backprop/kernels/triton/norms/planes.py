"""BatchNorm, GroupNorm and InstanceNorm of contiguous images. A plane is one channel of one sample.

The planes that share statistics are a set. Plane p of set s is number `s * per_set + p * plane_step` in memory, and its
statistics are number `s * per_set + p * channel_step`. A program takes a share of one set's planes.
"""

import triton.language as tl

from torch_backprop.kernels.triton.launch import kernel
from torch_backprop.kernels.triton.norms.moments import SUMMING, WRITING, across_lanes, affine, joined, move_average

MOST_SHARES = tl.constexpr(64)


@kernel("x y", warps=8)
def planes_forward(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    partial: tl.tensor,
    planes: int,
    pixels: int,
    channels: int,
    per_set: int,
    plane_step: int,
    channel_step: int,
    eps: float,
    momentum: float,
    phase: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`partial` is (sets, shares, 3)."""
    pixels = pixels // VECTOR * VECTOR
    origin = tl.program_id(0) * per_set
    first = tl.program_id(1) * ROWS
    step = tl.num_programs(1) * ROWS
    partial += tl.program_id(0) * tl.num_programs(1) * 3
    if phase != WRITING:
        counts = tl.zeros((ROWS, COLUMNS), tl.float32)
        centres = tl.zeros((ROWS, COLUMNS), tl.float32)
        spreads = tl.zeros((ROWS, COLUMNS), tl.float32)
        for top in range(first, planes, step):
            plane = top + tl.arange(0, ROWS)[:, None]
            for left in range(0, pixels, COLUMNS):
                pixel = left + tl.arange(0, COLUMNS)[None, :]
                inside = (plane < planes) & (pixel < pixels)
                values = tl.load(x + (origin + plane * plane_step) * pixels + pixel, inside, 0).to(tl.float32)
                counts, centres, spreads = joined(counts, centres, spreads, inside.to(tl.float32), values, 0.0)
        count, mean, squares = across_lanes(counts, centres, spreads, None)
    else:
        share = tl.arange(0, MOST_SHARES)
        known = share < tl.num_programs(1)
        theirs = partial + share * 3
        more = tl.load(theirs, known, 0)
        count, mean, squares = across_lanes(more, tl.load(theirs + 1, known, 0), tl.load(theirs + 2, known, 0), None)
    if phase == SUMMING:
        tl.store(partial + tl.program_id(1) * 3, count)
        tl.store(partial + tl.program_id(1) * 3 + 1, mean)
        tl.store(partial + tl.program_id(1) * 3 + 2, squares)
    else:
        rstd = tl.rsqrt(squares / count + eps)
        if running_mean is not None:
            move_average(running_mean + origin, mean, momentum, first == 0)
            move_average(running_variance + origin, squares / (count - 1), momentum, first == 0)
        places = tl.where(channel_step == 0, 1, planes)
        for top in range(first, places, step):
            place = top + tl.arange(0, ROWS)
            tl.store(means + origin + place * channel_step, mean, place < places)
            tl.store(rstds + origin + place * channel_step, rstd, place < places)
        for top in range(first, planes, step):
            plane = top + tl.arange(0, ROWS)[:, None]
            statistic = origin + plane * channel_step
            for left in range(0, pixels, COLUMNS):
                pixel = left + tl.arange(0, COLUMNS)[None, :]
                inside = (plane < planes) & (pixel < pixels)
                at = (origin + plane * plane_step) * pixels + pixel
                z = (tl.load(x + at, inside, 0).to(tl.float32) - mean) * rstd
                tl.store(y + at, affine(z, weight, bias, statistic % channels, plane < planes), inside)


@kernel("dy x dx", warps=8)
def planes_backward(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    sums: tl.tensor,
    planes: int,
    pixels: int,
    channels: int,
    per_set: int,
    plane_step: int,
    channel_step: int,
    phase: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`sums` gets each plane's sum(dy z) and sum(dy), side by side. `dweight` and `dbias` get each set's."""
    pixels = pixels // VECTOR * VECTOR
    origin = tl.program_id(0) * per_set
    first = tl.program_id(1) * ROWS
    step = tl.num_programs(1) * ROWS
    mean = tl.load(means + origin)
    rstd = tl.load(rstds + origin)
    if phase != WRITING:
        for top in range(first, planes, step):
            plane = top + tl.arange(0, ROWS)[:, None]
            number = origin + plane * plane_step
            sums_dy = tl.zeros((ROWS, COLUMNS), tl.float32)
            sums_dy_z = tl.zeros((ROWS, COLUMNS), tl.float32)
            for left in range(0, pixels, COLUMNS):
                pixel = left + tl.arange(0, COLUMNS)[None, :]
                inside = (plane < planes) & (pixel < pixels)
                given = tl.load(dy + number * pixels + pixel, inside, 0).to(tl.float32)
                sums_dy += given
                sums_dy_z += given * (tl.load(x + number * pixels + pixel, inside, 0).to(tl.float32) - mean) * rstd
            tl.store(sums + number * 2, tl.sum(sums_dy_z, 1)[:, None], plane < planes)
            tl.store(sums + number * 2 + 1, tl.sum(sums_dy, 1)[:, None], plane < planes)
    tl.debug_barrier()  # the program's other threads are about to read those
    if phase != SUMMING:
        all_dy = tl.zeros((256,), tl.float32)
        all_dy_z = tl.zeros((256,), tl.float32)
        all_dz = tl.zeros((256,), tl.float32)
        all_dz_z = tl.zeros((256,), tl.float32)
        for start in range(0, planes, 256):
            other = start + tl.arange(0, 256)
            channel = (origin + other * channel_step) % channels
            one_dy_z = tl.load(sums + (origin + other * plane_step) * 2, other < planes, 0)
            one_dy = tl.load(sums + (origin + other * plane_step) * 2 + 1, other < planes, 0)
            all_dy += one_dy
            all_dy_z += one_dy_z
            all_dz += affine(one_dy, weight, None, channel, other < planes)
            all_dz_z += affine(one_dy_z, weight, None, channel, other < planes)
        tl.store(dweight + tl.program_id(0), tl.sum(all_dy_z), first == 0)
        tl.store(dbias + tl.program_id(0), tl.sum(all_dy), first == 0)
        mean_dz = tl.sum(all_dz) / (planes * pixels)
        mean_dz_z = tl.sum(all_dz_z) / (planes * pixels)
        for top in range(first, planes, step):
            plane = top + tl.arange(0, ROWS)[:, None]
            mine = (origin + plane * channel_step) % channels
            for left in range(0, pixels, COLUMNS):
                pixel = left + tl.arange(0, COLUMNS)[None, :]
                inside = (plane < planes) & (pixel < pixels)
                at = (origin + plane * plane_step) * pixels + pixel
                dz = affine(tl.load(dy + at, inside, 0).to(tl.float32), weight, None, mine, plane < planes)
                z = (tl.load(x + at, inside, 0).to(tl.float32) - mean) * rstd
                tl.store(dx + at, rstd * (dz - mean_dz - z * mean_dz_z), inside)

"""BatchNorm with the channels last: statistics down each column. A program takes a share of some columns."""

import triton.language as tl

from torch_backprop.kernels.triton.launch import kernel
from torch_backprop.kernels.triton.norms.moments import SUMMING, WRITING, across_lanes, affine, joined, move_average


@kernel("x y", warps=8)
def columns_forward(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    partial: tl.tensor,
    rows: int,
    width: int,
    eps: float,
    momentum: float,
    phase: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`partial` is (shares, 3, width)."""
    width = width // VECTOR * VECTOR
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    real = column < width
    first = tl.program_id(1) * ROWS
    step = tl.num_programs(1) * ROWS
    counts = tl.zeros((ROWS, COLUMNS), tl.float32)
    centres = tl.zeros((ROWS, COLUMNS), tl.float32)
    spreads = tl.zeros((ROWS, COLUMNS), tl.float32)
    if phase != WRITING:
        for top in range(first, rows, step):
            row = top + tl.arange(0, ROWS)[:, None]
            inside = (row < rows) & real[None, :]
            values = tl.load(x + row * width + column[None, :], inside, 0).to(tl.float32)
            counts, centres, spreads = joined(counts, centres, spreads, inside.to(tl.float32), values, 0.0)
    else:
        for top in range(0, tl.num_programs(1), ROWS):
            share = top + tl.arange(0, ROWS)[:, None]
            known = (share < tl.num_programs(1)) & real[None, :]
            theirs = partial + share * 3 * width + column[None, :]
            more = tl.load(theirs, known, 0)
            centre = tl.load(theirs + width, known, 0)
            counts, centres, spreads = joined(
                counts, centres, spreads, more, centre, tl.load(theirs + 2 * width, known, 0)
            )
    count, mean, squares = across_lanes(counts, centres, spreads, 0)
    if phase == SUMMING:
        mine = partial + tl.program_id(1) * 3 * width + column
        tl.store(mine, count, real)
        tl.store(mine + width, mean, real)
        tl.store(mine + 2 * width, squares, real)
    else:
        rstd = tl.rsqrt(squares / rows + eps)
        reports = column < tl.where(tl.program_id(1) == 0, width, 0)
        tl.store(means + column, mean, reports)
        tl.store(rstds + column, rstd, reports)
        if running_mean is not None:
            move_average(running_mean + column, mean, momentum, reports)
            move_average(running_variance + column, squares / (rows - 1), momentum, reports)
        for top in range(first, rows, step):
            row = top + tl.arange(0, ROWS)[:, None]
            inside = (row < rows) & real[None, :]
            at = row * width + column[None, :]
            z = (tl.load(x + at, inside, 0).to(tl.float32) - mean[None, :]) * rstd[None, :]
            tl.store(y + at, affine(z, weight, bias, column[None, :], real[None, :]), inside)


@kernel("dy x dx", warps=8)
def columns_backward(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    partial: tl.tensor,
    rows: int,
    width: int,
    phase: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`partial` is (shares, 2, width)."""
    width = width // VECTOR * VECTOR
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = column < width
    first = tl.program_id(1) * ROWS
    step = tl.num_programs(1) * ROWS
    mean = tl.load(means + column, real, 0)
    rstd = tl.load(rstds + column, real, 0)
    sums_dy = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums_dy_z = tl.zeros((ROWS, COLUMNS), tl.float32)
    if phase != WRITING:
        for top in range(first, rows, step):
            row = top + tl.arange(0, ROWS)[:, None]
            inside = (row < rows) & real
            given = tl.load(dy + row * width + column, inside, 0).to(tl.float32)
            sums_dy += given
            sums_dy_z += given * (tl.load(x + row * width + column, inside, 0).to(tl.float32) - mean) * rstd
    else:
        for top in range(0, tl.num_programs(1), ROWS):
            share = top + tl.arange(0, ROWS)[:, None]
            known = (share < tl.num_programs(1)) & real
            sums_dy_z += tl.load(partial + share * 2 * width + column, known, 0)
            sums_dy += tl.load(partial + (share * 2 + 1) * width + column, known, 0)
    sum_dy = tl.sum(sums_dy, 0)[None, :]
    sum_dy_z = tl.sum(sums_dy_z, 0)[None, :]
    if phase == SUMMING:
        tl.store(partial + tl.program_id(1) * 2 * width + column, sum_dy_z, real)
        tl.store(partial + (tl.program_id(1) * 2 + 1) * width + column, sum_dy, real)
    else:
        if tl.program_id(1) == 0:
            tl.store(dweight + column, sum_dy_z, real)
            tl.store(dbias + column, sum_dy, real)
        scale = affine(rstd, weight, None, column, real)
        mean_dy = sum_dy / rows
        mean_dy_z = sum_dy_z / rows
        for top in range(first, rows, step):
            row = top + tl.arange(0, ROWS)[:, None]
            inside = (row < rows) & real
            at = row * width + column
            z = (tl.load(x + at, inside, 0).to(tl.float32) - mean) * rstd
            tl.store(dx + at, scale * (tl.load(dy + at, inside, 0).to(tl.float32) - mean_dy - z * mean_dy_z), inside)

"""LayerNorm and RMSNorm: statistics along each row, and a weight for each column. RMSNorm has no `means`."""

import triton.language as tl

from torch_backprop.kernels.triton.launch import kernel
from torch_backprop.kernels.triton.norms.moments import affine


@kernel("x y")
def rows_forward(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: int,
    width: int,
    eps: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A row's later passes read it from the cache."""
    width = width // VECTOR * VECTOR
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = row.to(tl.int64) * width
    mean = tl.zeros((ROWS, 1), tl.float32)
    if means is not None:
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for left in range(0, width, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            sums += tl.load(x + start + column, (row < rows) & (column < width), 0).to(tl.float32)
        mean = tl.sum(sums, 1)[:, None] / width
        tl.store(means + row, mean, row < rows)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        deviation = tl.where(inside, tl.load(x + start + column, inside, 0).to(tl.float32) - mean, 0.0)
        squares += deviation * deviation
    rstd = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)
    tl.store(rstds + row, rstd, row < rows)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        z = (tl.load(x + start + column, inside, 0).to(tl.float32) - mean) * rstd
        tl.store(y + start + column, affine(z, weight, bias, column, column < width), inside)


@kernel("dy x dx", warps=8)
def rows_backward(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    sums: tl.tensor,
    rows: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`sums` gets this program's share of dweight, and of dbias."""
    width = width // VECTOR * VECTOR
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = row.to(tl.int64) * width
    rstd = tl.load(rstds + row, row < rows, 0)
    mean = tl.zeros((ROWS, 1), tl.float32) if means is None else tl.load(means + row, row < rows, 0)
    sum_dz = tl.zeros((ROWS, COLUMNS), tl.float32)
    sum_dz_z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        given = tl.load(dy + start + column, inside, 0).to(tl.float32)
        z = tl.where(inside, (tl.load(x + start + column, inside, 0).to(tl.float32) - mean) * rstd, 0.0)
        dz = affine(given, weight, None, column, column < width)
        sum_dz += dz
        sum_dz_z += dz * z
        if sums is not None:
            mine = sums + tl.program_id(0).to(tl.int64) * 2 * width + column
            tl.store(mine, tl.sum(given * z, 0)[None, :], column < width)
            tl.store(mine + width, tl.sum(given, 0)[None, :], column < width)
    mean_dz = tl.zeros((ROWS, 1), tl.float32) if means is None else tl.sum(sum_dz, 1)[:, None] / width
    mean_dz_z = tl.sum(sum_dz_z, 1)[:, None] / width
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        dz = affine(tl.load(dy + start + column, inside, 0).to(tl.float32), weight, None, column, column < width)
        z = (tl.load(x + start + column, inside, 0).to(tl.float32) - mean) * rstd
        tl.store(dx + start + column, rstd * (dz - mean_dz - z * mean_dz_z), inside)

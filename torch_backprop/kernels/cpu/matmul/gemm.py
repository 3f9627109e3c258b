"""A matrix product that packs its operands a cache's worth at a time.

oneDNN's, as PyTorch offers it, first copies the whole right operand into fresh memory, and the left one if it is
transposed. Unless every side is long, those copies show in both the time and the peak memory of a step.
"""

import math

from torch import Tensor

from torch_backprop.kernels.cpu.matmul.microkernel import (
    PANEL,
    Matrix,
    Packed,
    copy_rows,
    multiply,
    pack,
    packed_size,
    scratch_matrix,
)
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array

_ROWS, _DEPTH, _COLUMNS = 192, 512, 256


@Kernel
def _product(
    part: int,
    parts: int,
    a: Matrix,
    b: Matrix,
    bias: Array,
    c: Array,
    sizes: tuple[int, int, int],
    down: int,
    steps: tuple[int, int, int],
    left: Matrix,
    right: Array,
    edge: Matrix,
) -> None:
    rows, depth, columns = sizes
    top, bottom = share(rows, part % down, down)
    first, last = share(ceil_div(columns, PANEL), part // down, parts // down)
    for start in range(first * PANEL, min(last * PANEL, columns), steps[2]):
        width = min(steps[2], min(last * PANEL, columns) - start)
        whole = width // LANES * LANES
        for done in range(0, depth, steps[1]):
            deep = min(steps[1], depth - done)
            block = Matrix(b.data, done * b.row_step + start * b.column_step, b.row_step, b.column_step)
            packed = pack(block, deep, width, right)
            for row in range(top, bottom, steps[0]):
                height = min(steps[0], bottom - row)
                source = Matrix(a.data, row * a.row_step + done * a.column_step, a.row_step, a.column_step)
                if a.column_step != 1:
                    copy_rows(Matrix(a.data, source.start, a.column_step, 1), left, deep, height, 1.0)
                    source = Matrix(left.data, 0, 1, left.row_step)
                target, adding = Matrix(c, row * columns + start, columns, 1), done > 0 or len(bias) > 0
                if done == 0 and adding:
                    copy_rows(Matrix(bias, start, 0, 1), target, height, width, 1.0)
                multiply(source, packed, target, height, deep, whole, adding)
                if whole < width:  # the last few columns do not fill a vector
                    rest = Matrix(c, target.start + whole, columns, 1)
                    if adding:
                        copy_rows(rest, edge, height, width - whole, 1.0)
                    last_panel = Packed(right, whole // PANEL * packed.panel_step + whole % PANEL, 0)
                    multiply(source, last_panel, edge, height, deep, LANES, adding)
                    copy_rows(edge, rest, height, width - whole, 1.0)


def multiply_into(c: Tensor, a: Matrix, b: Matrix, bias: Tensor | None, sizes: tuple[int, int, int]) -> Tensor:
    """`sizes` are the rows, the depth and the columns. The rows follow one another in `c`.

    Each operand has a step of 1, along its rows or its columns.
    """
    rows, depth, columns = sizes
    panels = math.ceil(columns / PANEL)
    parts = parts_for(rows * panels, rows * depth * columns, grain=1 << 20)

    def duration(down: int) -> int:
        """Threads that split the rows each pack the same columns."""
        return (math.ceil(rows / down) + 24) * math.ceil(panels / (parts // down))

    down = min((each for each in range(1, parts + 1) if parts % each == 0), key=duration)
    # A transposed left operand is copied too, and the two copies share the cache.
    height, width = (_ROWS, _COLUMNS) if a.column_step == 1 else (_ROWS // 2, _COLUMNS * 3 // 4)
    steps = height, math.ceil(depth / math.ceil(depth / _DEPTH)), width
    left = scratch_matrix(0 if a.column_step == 1 else steps[1], height)
    scratch = left, Scratch(packed_size(steps[1], min(columns, width))), scratch_matrix(_ROWS, LANES)
    bias = c.new_empty(0) if bias is None else bias.contiguous()
    _product(parts, a, b, bias, c, sizes, down, steps, *scratch)
    return c

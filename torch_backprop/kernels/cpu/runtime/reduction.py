"""Adding up the sums that threads made apart."""

from typing import Any

from torch import Tensor

from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.launch import Kernel, parts_for, share
from torch_backprop.kernels.cpu.runtime.simd import Array

_STRETCH = 2048  # stays in the cache while every row is added to it


@Kernel
def add_rows(part: int, parts: int, totals: Array, row: int, divisor: int, outs: Any) -> None:
    """In each row of `totals` the results follow one another. The first row is overwritten."""
    for result, out in enumerate(outs):
        first, last = share(len(out), part, parts)
        for start in range(first, last, _STRETCH):
            mine, at = out[start : min(start + _STRETCH, last)], result * len(out) + start
            total = totals[at : at + len(mine)]
            for other in range(at + row, len(totals), row):
                addend = totals[other : other + len(mine)]
                for place in range(len(mine)):
                    total[place] += addend[place]
            for place in range(len(mine)):
                mine[place] = total[place] / divisor


def summed(pieces: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`pieces` holds one or more tensors of this shape, one after another."""
    if len(pieces) == shape[0]:
        return pieces
    total = allocation.dense(*shape)
    add_rows(parts_for(total.numel(), pieces.numel(), grain=1 << 15), pieces, total.numel(), 1, (total,))
    return total

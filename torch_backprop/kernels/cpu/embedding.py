"""EmbeddingBag's sums and their adjoint, without a copy of the rows that are looked up."""

from typing import Any, NamedTuple

from torch import Tensor

from torch_backprop.kernels import FLOAT32, implements
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, parts_for, share
from torch_backprop.kernels.cpu.runtime.recording import recorded
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, fill, load, store
from torch_backprop.layers import embedding as formulas
from torch_backprop.layers.embedding import Table


class Bags(NamedTuple):
    ids: Any
    starts: Any
    factors: Any  # empty for none
    padding: int
    mean: int


@Kernel
def _add_rows(part: int, parts: int, source: Array, target: Array, bags: Bags, width: int, adjoint: int) -> bool:
    """Each thread has its own rows of the target: bags, or for the adjoint, rows of the table."""
    top, bottom = share(len(target) // width, part, parts)
    fill(target[top * width : bottom * width], 0.0)
    for bag in range(0 if adjoint else top, len(bags.starts) if adjoint else bottom):
        first, last = bags.starts[bag], bags.starts[bag + 1] if bag + 1 < len(bags.starts) else len(bags.ids)
        if not 0 <= first <= last <= len(bags.ids):
            return True
        size = 0
        for entry in range(first, last):
            size += bags.ids[entry] != bags.padding
        for entry in range(first, last):
            row = bags.ids[entry]
            if not 0 <= row * width < len(target if adjoint else source):
                return True
            at, to = (bag, row) if adjoint else (row, bag)
            if row != bags.padding and top <= to < bottom:
                factor = bags.factors[entry] if len(bags.factors) else 1 / size if bags.mean else 1.0
                for vector in range(ceil_div(width, LANES)):
                    count, place = width - vector * LANES, to * width + vector * LANES
                    addend = factor * load(source, at * width + vector * LANES, count)
                    store(target, place, count, load(target, place, count) + addend)
    return False


def _run(
    source: Tensor, rows: int, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table, adjoint: bool
) -> Any:
    factors, padding = source.new_empty(0) if factors is None else factors.contiguous(), table.padding
    bags = Bags(ids.contiguous(), starts.contiguous(), factors, -1 if padding is None else int(padding), mean)
    target, width = allocation.dense(rows, source.shape[1]), source.shape[1]
    done = _add_rows(parts_for(rows, len(ids) * width), source.contiguous(), target, bags, width, adjoint)
    return target if done else NotImplemented


@implements(formulas.bag_sums, device="cpu", dtypes=FLOAT32, least=1 << 13)
@recorded
def bag_sums(weight: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    if not weight.is_contiguous():  # a copy of the whole table would cost more than the formula
        return NotImplemented
    return _run(weight, len(starts), ids, starts, factors, mean, table, adjoint=False)


@implements(formulas.bag_sums_backward, device="cpu", dtypes=FLOAT32, least=1 << 13)
@recorded
def bag_sums_backward(dy: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    return NotImplemented if table.sparse else _run(dy, table.rows, ids, starts, factors, mean, table, adjoint=True)

"""Bags on PyTorch's own op, which makes no copy of the rows that it looks up."""

from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.paths import in_blocks
from torch_backprop.kernels import implements
from torch_backprop.layers.embedding import (
    Table,
    bag_factors_backward,
    bag_maxima,
    bag_of_each,
    bag_sums,
    bag_sums_backward,
    shares_of,
)

_SUM, _MEAN, _MAX = range(3)


def _bags(weight: Tensor, ids: Tensor, starts: Tensor, mode: int, factors: Any, padding: int | None) -> Any:
    return torch.embedding_bag(weight, ids, starts, False, mode, False, factors, False, padding)


@implements(bag_sums)
def sums(weight: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    return _bags(weight, ids, starts, _MEAN if mean else _SUM, factors, table.padding)[0]


@implements(bag_sums_backward, least=1 << 10)
def sums_backward(dy: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    """Each row of the table is a bag too: that of the bags which looked it up."""
    if table.sparse:
        return NotImplemented
    bags, (rows, order) = bag_of_each(ids, starts, table), ids.sort(stable=True)
    firsts = torch.searchsorted(rows, torch.arange(table.rows, dtype=ids.dtype, device=ids.device))
    factors = None if factors is None else factors[order]
    return _bags(shares_of(dy, bags, mean), bags[order], firsts, _SUM, factors, None)[0]


@implements(bag_factors_backward, least=1 << 10)
def factors_backward_in_blocks(shares: Tensor, bags: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    blocks = in_blocks(len(ids), weight.shape[1], ids)
    return torch.cat([bag_factors_backward.function(shares, bags[some], weight, ids[some]) for some in blocks])


@implements(bag_maxima)
def maxima(weight: Tensor, ids: Tensor, starts: Tensor, table: Table) -> tuple[Tensor, Tensor]:
    y, _, sizes, winners = _bags(weight, ids, starts, _MAX, None, table.padding)
    return y, torch.where(sizes.unsqueeze(1) > 0, winners.int(), -1)

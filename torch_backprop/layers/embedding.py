"""Looking up rows of a table. weight is (rows, features), and `ids` name rows."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula, widen
from torch_backprop.core.layout import reshaped, zeros_for


class Table(NamedTuple):
    rows: int
    padding: int | None  # the row that never learns
    scale_by_frequency: bool
    sparse: bool


@formula
def table_gradient(drows: Tensor, ids: Tensor, table: Table) -> Tensor:
    """Add each looked-up row's gradient to the row that it came from."""
    shape = table.rows, drows.shape[1]
    if table.sparse:
        learning = slice(None) if table.padding is None else ids != table.padding
        return torch.sparse_coo_tensor(
            ids[learning].unsqueeze(0).long(), drows[learning], shape, check_invariants=False
        )
    wide = widen(drows)
    dweight = zeros_for(shape, wide, ids).index_add_(0, ids, wide)
    if table.scale_by_frequency:
        dweight /= counts(ids, table.rows)
    if table.padding is not None:
        dweight[table.padding] = 0
    return dweight.to(drows.dtype)


def counts(ids: Tensor, rows: int) -> Tensor:
    """A column that says how often each row is named, and 1 for never."""
    return ids.new_zeros(rows).index_add(0, ids, torch.ones_like(ids)).clamp(min=1).unsqueeze(1)


class EmbeddingFunction(Function):
    """y = weight[ids]. A row that is looked up several times is copied, so its gradients add up. Saves the ids."""

    family = "embedding"

    @staticmethod
    def forward(ctx: Context, weight: Tensor, ids: Tensor, table: Table) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        return reshaped(weight.index_select(0, ids.reshape(-1)), (*ids.shape, weight.shape[1]))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        return table_gradient(dy.reshape(-1, dy.shape[-1]), ids.reshape(-1), ctx.table), None, None


def bag_of_each(ids: Tensor, starts: Tensor, table: Table) -> Tensor:
    """Which bag each id falls in. Padding goes to one more bag, which is thrown away."""
    bags = torch.searchsorted(starts, torch.arange(len(ids), dtype=starts.dtype, device=ids.device), right=True) - 1
    return bags if table.padding is None else torch.where(ids == table.padding, len(starts), bags)


@formula
def bag_sums(weight: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    bags, rows = bag_of_each(ids, starts, table), widen(weight.index_select(0, ids))
    rows = rows if factors is None else rows * factors.unsqueeze(1)
    y = zeros_for((len(starts) + 1, weight.shape[1]), rows, bags).index_add_(0, bags, rows)
    return (y / counts(bags, len(y)) if mean else y)[:-1].to(weight.dtype, copy=True)


def shares_of(dy: Tensor, bags: Tensor, mean: bool) -> Tensor:
    """What each bag, and the one that is thrown away, gives to every one of its rows."""
    dy = torch.constant_pad_nd(dy, (0, 0, 0, 1))
    return dy / counts(bags, len(dy)) if mean else dy


@formula
def bag_sums_backward(dy: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    bags = bag_of_each(ids, starts, table)
    drows = shares_of(dy, bags, mean).index_select(0, bags)
    return table_gradient(drows if factors is None else drows * factors.unsqueeze(1), ids, table)


@formula
def bag_factors_backward(shares: Tensor, bags: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return (shares.index_select(0, bags) * weight.index_select(0, ids)).sum(1)


class EmbeddingBagFunction(Function):
    """y is the sum or mean of each bag's rows, each times its own factor if there are `factors`.

    Every row of a bag gets the bag's dy, times its factor or divided by the bag's size. A factor gets dy . row.
    Saves the ids and where the bags start.
    """

    family = "embeddingbag"

    @staticmethod
    def forward(
        ctx: Context, weight: Tensor, ids: Tensor, starts: Tensor, factors: Tensor | None, mean: bool, table: Table
    ) -> Tensor:
        ctx.save_for_backward(weight if ctx.needs_input_grad[3] else None, ids, starts, factors)
        ctx.mean, ctx.table = mean, table
        return bag_sums(weight, ids, starts, factors, mean, table)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, ids, starts, factors = ctx.saved_tensors
        needs_dweight, _, _, needs_dfactors = ctx.needs_input_grad[:4]
        dweight = bag_sums_backward(dy, ids, starts, factors, ctx.mean, ctx.table) if needs_dweight else None
        dfactors = None
        if needs_dfactors:
            bags = bag_of_each(ids, starts, ctx.table)
            dfactors = bag_factors_backward(shares_of(dy, bags, ctx.mean), bags, weight, ids)
        return dweight, None, None, dfactors, None, None


@formula
def bag_maxima(weight: Tensor, ids: Tensor, starts: Tensor, table: Table) -> tuple[Tensor, Tensor]:
    """Also the row that each maximum came from, or -1."""
    rows, shape, count = weight.index_select(0, ids), (len(starts) + 1, weight.shape[1]), len(ids)
    bags = bag_of_each(ids, starts, table).unsqueeze(1).expand_as(rows)
    y = weight.new_full(shape, -math.inf).scatter_reduce(0, bags, rows, "amax")
    places = torch.where(rows == y.gather(0, bags), torch.arange(count, device=ids.device).unsqueeze(1), count)
    first = bags.new_full(shape, count).scatter_reduce(0, bags, places, "amin")
    y = torch.where((first == count) & ~y.isnan(), 0.0, y)
    return y[:-1].clone(), torch.constant_pad_nd(ids, (0, 1), -1)[first[:-1]].int()


class EmbeddingBagMaxFunction(Function):
    """y is the largest value of each feature in each bag, and 0 for an empty bag.

    As in max pooling, each dy goes to the first row that had that value. Saves which row that was.
    """

    family = "embeddingbag"

    @staticmethod
    def forward(ctx: Context, weight: Tensor, ids: Tensor, starts: Tensor, table: Table) -> Tensor:
        y, winners = bag_maxima(weight, ids, starts, table)
        ctx.save_for_backward(winners)
        ctx.rows = table.rows
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (winners,) = ctx.saved_tensors
        dy = torch.where(winners < 0, 0.0, dy)
        return dy.new_zeros(ctx.rows, dy.shape[1]).scatter_add(0, winners.clamp(min=0).long(), dy), None, None, None

"""Looking up rows of a table. weight is (rows, features), and `ids` name rows."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, in_blocks, readable, reshaped, twin, widen, zeros_for
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import alike, is_integer, within

_INDICES = (torch.int64, torch.int32)


class Table(NamedTuple):
    rows: int
    padding: int | None  # the row that never learns
    scale_by_frequency: bool
    sparse: bool


def table_gradient(blocks: Iterable[tuple[Tensor, Tensor]], ids: Tensor, table: Table) -> Tensor:
    """Add each looked-up row's gradient to the row that it came from. Each block is some ids, and their gradients."""
    if table.sparse:
        drows = torch.cat([drows for _, drows in blocks])
        learning = slice(None) if table.padding is None else ids != table.padding
        return torch.sparse_coo_tensor(
            ids[learning].unsqueeze(0).long(), drows[learning], (table.rows, drows.shape[1]), check_invariants=False
        )
    dweight: Any = None
    for some, drows in blocks:
        dweight = zeros_for((table.rows, drows.shape[1]), widen(drows), some) if dweight is None else dweight
        dweight.index_add_(0, some, widen(drows))
    if table.scale_by_frequency:
        dweight /= ids.new_zeros(table.rows).index_add(0, ids, torch.ones_like(ids)).clamp(min=1).unsqueeze(1)
    if table.padding is not None:
        dweight[table.padding] = 0
    return dweight.to(drows.dtype)


class EmbeddingFunction(Function):
    """y = weight[ids]. A row that is looked up several times is copied, so its gradients add up. Saves the ids."""

    @staticmethod
    def forward(ctx: Context, weight: Tensor, ids: Tensor, table: Table) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        return reshaped(weight.index_select(0, ids.reshape(-1)), (*ids.shape, weight.shape[1]))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        ids = ids.reshape(-1)
        return table_gradient([(ids, dy.reshape(-1, dy.shape[-1]))], ids, ctx.table), None, None


def _table(weight: Tensor, ids: Any, padding: Any, by_frequency: bool, sparse: bool) -> Table | None:
    if not (weight.dim() == 2 and isinstance(ids, Tensor) and ids.dtype in _INDICES and ids.numel()) or (
        by_frequency and sparse
    ):
        return None
    rows = weight.shape[0]
    if not (padding is None or (is_integer(padding) and -rows <= padding < rows)) or not within(ids, 0, rows - 1):
        return None
    return Table(rows, None if padding is None else padding % rows, by_frequency, sparse)


def _limit_norms(weight: Tensor, ids: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:  # an edit to the table, outside the graph
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)


@twin(F.embedding, lead=1)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    table = _table(weight, input, padding_idx, scale_grad_by_freq, sparse)
    if table is None:
        return NotImplemented
    _limit_norms(weight, input, max_norm, norm_type)
    return apply(EmbeddingFunction, weight, input, table)


class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )


def bag_of_each(ids: Tensor, starts: Tensor, table: Table) -> Tensor:
    """Which bag each id falls in. Padding goes to one more bag, which is thrown away."""
    bags = torch.searchsorted(starts, torch.arange(len(ids), dtype=starts.dtype, device=ids.device), right=True) - 1
    return bags if table.padding is None else torch.where(ids == table.padding, len(starts), bags)


def bag_sizes(bags: Tensor, count: int) -> Tensor:
    return bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags)).clamp(min=1).unsqueeze(1)


@accelerated
def bag_totals(weight: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    bags = bag_of_each(ids, starts, table)
    y: Any = None
    for some in in_blocks(len(ids), weight.shape[1], ids):
        looked_up = widen(weight.index_select(0, ids[some]))
        looked_up = looked_up if factors is None else looked_up * factors[some].unsqueeze(1)
        y = zeros_for((len(starts) + 1, weight.shape[1]), looked_up, bags) if y is None else y
        y.index_add_(0, bags[some], looked_up)
    return (y / bag_sizes(bags, len(starts)) if mean else y)[:-1].to(weight.dtype, copy=True)


def for_each_id(dy: Tensor, ids: Tensor, starts: Tensor, mean: bool, table: Table) -> Iterator[tuple[Tensor, Tensor]]:
    """For a block of ids at a time: their places, and the share of dy that each one's bag gives it."""
    bags, dy = bag_of_each(ids, starts, table), torch.constant_pad_nd(dy, (0, 0, 0, 1))
    dy = dy / bag_sizes(bags, len(starts)) if mean else dy
    for some in in_blocks(len(ids), 1 if table.sparse else dy.shape[1], ids):
        yield some, dy.index_select(0, bags[some])


@accelerated
def bag_totals_backward(dy: Tensor, ids: Tensor, starts: Tensor, factors: Any, mean: bool, table: Table) -> Tensor:
    blocks = (
        (ids[some], drows if factors is None else drows * factors[some].unsqueeze(1))
        for some, drows in for_each_id(dy, ids, starts, mean, table)
    )
    return table_gradient(blocks, ids, table)


class EmbeddingBagFunction(Function):
    """y is the sum or mean of each bag's rows, each times its own factor if there are `factors`.

    Every row of a bag gets the bag's dy, times its factor or divided by the bag's size. A factor gets dy . row.
    Saves the ids and where the bags start.
    """

    @staticmethod
    def forward(
        ctx: Context, weight: Tensor, ids: Tensor, starts: Tensor, factors: Tensor | None, mean: bool, table: Table
    ) -> Tensor:
        ctx.save_for_backward(weight if ctx.needs_input_grad[3] else None, ids, starts, factors)
        ctx.mean, ctx.table = mean, table
        return bag_totals(weight, ids, starts, factors, mean, table)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, ids, starts, factors = ctx.saved_tensors
        needs_dweight, _, _, needs_dfactors = ctx.needs_input_grad[:4]
        dweight = bag_totals_backward(dy, ids, starts, factors, ctx.mean, ctx.table) if needs_dweight else None
        if not needs_dfactors:
            return dweight, None, None, None, None, None
        blocks = for_each_id(dy, ids, starts, ctx.mean, ctx.table)
        dfactors = torch.cat([(drows * weight.index_select(0, ids[some])).sum(1) for some, drows in blocks])
        return dweight, None, None, dfactors, None, None


class EmbeddingBagMaxFunction(Function):
    """y is the largest value of each feature in each bag, and 0 for an empty bag.

    As in max pooling, each dy goes to the first row that had that value. Saves which row that was.
    """

    @staticmethod
    def forward(ctx: Context, weight: Tensor, ids: Tensor, starts: Tensor, table: Table) -> Tensor:
        bags, shape = bag_of_each(ids, starts, table).unsqueeze(1), (len(starts) + 1, weight.shape[1])
        y, first = weight.new_full(shape, -math.inf), bags.new_full(shape, len(ids))
        blocks = list(in_blocks(len(ids), shape[1], y.expand(32, *shape)))  # each block copies y
        for some in blocks:
            y = y.scatter_reduce(0, bags[some].expand(-1, shape[1]), weight.index_select(0, ids[some]), "amax")
        for some in blocks:
            mine = bags[some].expand(-1, shape[1])
            places = torch.where(weight.index_select(0, ids[some]) == y.gather(0, mine), some[:, None], len(ids))
            first = first.scatter_reduce(0, mine, places, "amin")
        y, first = torch.where((first == len(ids)) & ~y.isnan(), 0.0, y), first[:-1]
        ctx.save_for_backward(torch.constant_pad_nd(ids, (0, 1), -1)[first].int())
        ctx.rows = table.rows
        return y[:-1].clone()

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (winners,) = ctx.saved_tensors
        dweight = dy.new_zeros(ctx.rows, dy.shape[1]).scatter_add(
            0, winners.clamp(min=0).long(), torch.where(winners < 0, 0.0, dy)
        )
        return dweight, None, None, None


def _bag_starts(ids: Tensor, offsets: Any, include_last: bool) -> Tensor | None:
    if ids.dim() == 2 and offsets is None:
        return torch.arange(0, ids.numel(), ids.shape[1], device=ids.device)
    if not (ids.dim() == 1 and isinstance(offsets, Tensor) and offsets.dim() == 1 and offsets.dtype in _INDICES):
        return None
    if len(offsets) <= include_last:
        return None
    if readable(offsets):
        last_fits = offsets[-1] == len(ids) if include_last else offsets[-1] <= len(ids)
        if not (offsets[0] == 0 and last_fits and (offsets.diff() >= 0).all()):
            return None
    return (offsets[:-1] if include_last else offsets).contiguous()


@twin(F.embedding_bag, lead=1)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    table, factors = _table(weight, input, padding_idx, False, sparse), per_sample_weights
    if table is None or scale_grad_by_freq or mode not in ("sum", "mean", "max") or (mode == "max" and sparse):
        return NotImplemented
    starts = _bag_starts(input, offsets, include_last_offset)
    if starts is None or not (
        factors is None or (mode == "sum" and alike(weight, factors) and factors.shape == input.shape)
    ):
        return NotImplemented
    _limit_norms(weight, input, max_norm, norm_type)
    if mode == "max":
        return apply(EmbeddingBagMaxFunction, weight, input.reshape(-1), starts, table)
    factors = None if factors is None else factors.reshape(-1)
    return apply(EmbeddingBagFunction, weight, input.reshape(-1), starts, factors, mode == "mean", table)


class EmbeddingBag(nn.EmbeddingBag):
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        return embedding_bag(
            input, self.weight, offsets, *options, per_sample_weights, self.include_last_offset, self.padding_idx
        )

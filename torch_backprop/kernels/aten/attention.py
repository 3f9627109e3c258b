"""Attention's formulas on a block of queries at a time, so that the T x S weights never all exist."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.layout import in_order
from torch_backprop.kernels import implements
from torch_backprop.layers.attention import Options, attention, attention_backward, causal_mask
from torch_backprop.layers.noise import skip

WEIGHTS_ON_CPU, WEIGHTS_ELSEWHERE = 1 << 18, 1 << 24  # in a block


class Block(NamedTuple):
    """Several whole heads, or some queries of one head. Either way its weights are consecutive among them all."""

    head: int
    heads: int
    query: int
    queries: int

    def heads_of(self, x: Tensor) -> Tensor:
        return x.narrow(0, self.head, self.heads)

    def rows_of(self, x: Tensor) -> Tensor:
        return self.heads_of(x).narrow(1, self.query, self.queries)

    def arguments(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options) -> Any:
        """Those of the formula for this block. q, k and v have one dimension of heads."""
        if options.causal:
            mask = causal_mask(self.query, self.queries, k.shape[1], q.device)
        elif mask is not None:
            matrices = mask.reshape(-1, *mask.shape[-2:])
            of_each_head = torch.arange(len(matrices), device=mask.device).view(mask.shape[:-2]).expand(options.batch)
            mask = matrices if mask.shape[-2] == 1 else matrices.narrow(1, self.query, self.queries)
            mask = mask if len(matrices) == 1 else mask[self.heads_of(of_each_head.reshape(-1))]
        if options.dropout:
            key1 = skip(key1, (self.head * q.shape[1] + self.query) * k.shape[1])
        alone = Options((self.heads,), options.scale, False, options.dropout)
        return self.rows_of(q), self.heads_of(k), self.heads_of(v), mask, key1, key2, alone


def _blocks(q: Tensor, k: Tensor) -> Iterator[list[Block]]:
    """The blocks, grouped by their heads."""
    (heads, queries, _), most = q.shape, WEIGHTS_ON_CPU if q.is_cpu else WEIGHTS_ELSEWHERE
    together, height = max(most // (queries * k.shape[1]), 1), max(most // k.shape[1], 1)
    for head in range(0, heads, together):
        count = min(together, heads - head)
        yield [Block(head, count, top, min(height, queries - top)) for top in range(0, queries, height)]


def _by_head(options: Options, *tensors: Tensor) -> list[Tensor]:
    return [x.expand(*options.batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in tensors]


@implements(attention, least=1 << 9, differentiable=True)
def forward_in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options) -> Tensor:
    q, k, v = _by_head(options, q, k, v)
    blocks = itertools.chain.from_iterable(_blocks(q, k))
    rows = [attention.function(*block.arguments(q, k, v, mask, key1, key2, options)).flatten(0, 1) for block in blocks]
    return in_order(torch.cat(rows).view(*options.batch, q.shape[1], v.shape[2]), options.order)


@implements(attention_backward, least=1 << 9, differentiable=True)
def backward_in_blocks(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options, needs: Any
) -> Any:
    if needs[3]:  # the mask's gradient comes from all the weights
        return NotImplemented
    dy, q, k, v = _by_head(options, dy, q, k, v)
    dq, dk, dv = [], [], []
    for group in _blocks(q, k):
        dk_sum = dv_sum = None
        for block in group:
            arguments: Any = block.rows_of(dy), *block.arguments(q, k, v, mask, key1, key2, options), needs
            dq_rows, dk_share, dv_share, _ = attention_backward.function(*arguments)
            dq.append(None if dq_rows is None else dq_rows.reshape(-1, q.shape[2]))
            dk_sum = dk_share if dk_sum is None else dk_sum + dk_share
            dv_sum = dv_share if dv_sum is None else dv_sum + dv_share
        dk.append(dk_sum)
        dv.append(dv_sum)
    triples: Any = zip((dq, dk, dv), (q, k, v), needs, strict=False)
    return *[torch.cat(dx).view(*options.batch, *x.shape[1:]) if wanted else None for dx, x, wanted in triples], None

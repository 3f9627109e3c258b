"""Scaled dot-product attention, a block of queries at a time.

q is (*batch, T, E), k is (*batch, S, E), v is (*batch, S, V), and the mask broadcasts to (*batch, T, S).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_backprop.core import Autocast, Context, Function, apply, in_order, twin
from torch_backprop.kernels import accelerated, fusible
from torch_backprop.layers import noise
from torch_backprop.layers.arguments import alike
from torch_backprop.layers.dropout import drop_threshold, keep_mask, masked, survivor_scale
from torch_backprop.layers.noise import new_key, skip
from torch_backprop.layers.softmax import softmax_backward
from torch_backprop.layers.sums import unbroadcast

# How many attention weights exist at once.
BLOCK_ON_CPU, BLOCK_ELSEWHERE = 1 << 18, 1 << 24


class Options(NamedTuple):
    batch: tuple[int, ...]
    scale: float
    causal: bool = False
    dropout: float = 0.0
    order: tuple[int, ...] | None = None  # of y's dimensions in memory, outermost first

    # A kernel cannot import the layers, so these two hand it dropout's constants and its source of noise.

    def thinning(self) -> tuple[int, float]:
        return drop_threshold(self.dropout), survivor_scale(self.dropout)

    def noise(self) -> Any:
        return noise.scrambled


class Block(NamedTuple):
    """Several whole heads, or some queries of one head. Either way its weights are consecutive among them all."""

    head: int
    heads: int
    query: int
    queries: int

    def rows_of(self, x: Tensor) -> Tensor:
        return self.heads_of(x).narrow(1, self.query, self.queries)

    def heads_of(self, x: Tensor) -> Tensor:
        return x.narrow(0, self.head, self.heads)


def blocks(q: Tensor, k: Tensor) -> Iterator[list[Block]]:
    """The blocks, grouped by their heads."""
    (heads, queries, _), keys, room = q.shape, k.shape[1], BLOCK_ON_CPU if q.is_cpu else BLOCK_ELSEWHERE
    if torch.compiler.is_compiling():  # it would unroll the loops
        yield [Block(0, heads, 0, queries)]
        return
    together, height = max(room // (queries * keys), 1), max(room // keys, 1)
    for head in range(0, heads, together):
        yield [
            Block(head, min(together, heads - head), top, min(height, queries - top))
            for top in range(0, queries, height)
        ]


def by_head(x: Tensor, batch: Sequence[int]) -> Tensor:
    return x.expand(*batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:])


def mask_for(block: Block, mask: Tensor, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The block's part of the mask, and which of the mask's matrices each of its heads uses."""
    matrices = mask.reshape(-1, *mask.shape[-2:])
    used = torch.arange(len(matrices), device=mask.device).view(mask.shape[:-2]).expand(batch).reshape(-1)
    used = block.heads_of(used)
    rows = matrices if mask.shape[-2] == 1 else matrices.narrow(1, block.query, block.queries)
    return rows if len(matrices) == 1 else rows[used], used


def weights_of(block: Block, q: Tensor, k: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """softmax(scale q k' + mask)."""
    scores = (block.rows_of(q) * options.scale) @ block.heads_of(k).mT
    part = None if mask is None else mask_for(block, mask, options.batch)[0]
    return masked_softmax(scores, part, block.query if options.causal else None)


@fusible
def masked_softmax(scores: Tensor, mask: Tensor | None, causal_from: int | None) -> Tensor:
    """`causal_from` is the first query's place in time. A query that may see no key gets zeros."""
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal_from is not None:
        queries, keys = [torch.arange(count, device=scores.device) for count in scores.shape[1:]]
        scores = scores.masked_fill(keys > queries[:, None] + causal_from, -math.inf)
    peak = scores.detach().amax(-1, keepdim=True)
    e = (scores - torch.where(peak == -math.inf, 0.0, peak)).exp()
    total = e.sum(-1, keepdim=True)
    return e / torch.where(total == 0, 1.0, total)


def dropout_for(block: Block, weights: Tensor, queries: int, key1: Any, key2: Any, p: float) -> Any:
    """The block's dropout, as a function."""
    if not p:
        return lambda x: x
    start = (block.head * queries + block.query) * weights.shape[2]
    kept = keep_mask(weights, skip(key1, start), key2, p)
    return lambda x: masked(x, kept, survivor_scale(p))


@accelerated
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key1: Any, key2: Any, options: Options) -> Tensor:
    q, k, v = [by_head(each, options.batch) for each in (q, k, v)]
    pieces = []
    for group in blocks(q, k):
        for block in group:
            weights = weights_of(block, q, k, mask, options)
            dropped = dropout_for(block, weights, q.shape[1], key1, key2, options.dropout)(weights)
            pieces.append((dropped @ block.heads_of(v)).flatten(0, 1))
    return in_order(torch.cat(pieces).view(*options.batch, q.shape[1], v.shape[2]), options.order)


@accelerated
def attend_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    key1: Any,
    key2: Any,
    options: Options,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    needs_dq, needs_dk, needs_dv, needs_dmask = needs
    dy, q, k, v = [by_head(each, options.batch) for each in (dy, q, k, v)]
    dq, dk, dv = [], [], []
    dmask: Any = torch.zeros_like(mask.reshape(-1, *mask.shape[-2:])) if needs_dmask else None
    for group in blocks(q, k):
        dk_sum: Any = 0
        dv_sum: Any = 0
        for block in group:
            weights, dy_block = weights_of(block, q, k, mask, options), block.rows_of(dy)
            drop = dropout_for(block, weights, q.shape[1], key1, key2, options.dropout)
            if needs_dv:
                dv_sum = dv_sum + drop(weights).mT @ dy_block
            if not (needs_dq or needs_dk or needs_dmask):
                continue
            dweights = drop(dy_block @ block.heads_of(v).mT)
            dscores = softmax_backward(dweights, weights, 2)
            if needs_dq:
                dq.append((dscores @ block.heads_of(k) * options.scale).reshape(-1, q.shape[2]))
            if needs_dk:
                dk_sum = dk_sum + dscores.mT @ (block.rows_of(q) * options.scale)
            if needs_dmask:
                part, used = mask_for(block, mask, options.batch)
                rows, top = (
                    unbroadcast(dscores, (len(used), *part.shape[1:])),
                    min(block.query, mask.shape[-2] - 1),
                )
                dmask = dmask.index_add(
                    0, used, torch.constant_pad_nd(rows, (0, 0, top, mask.shape[-2] - top - rows.shape[1]))
                )
        dk.append(dk_sum)
        dv.append(dv_sum)
    pairs = ((dq, q, needs_dq), (dk, k, needs_dk), (dv, v, needs_dv))
    return [
        *[torch.cat(pieces).view(*options.batch, *x.shape[1:]) if wanted else None for pieces, x, wanted in pairs],
        dmask,
    ]


class AttentionFunction(Function):
    """y = P v, where P = softmax(scale q k' + mask), with dropout on P.

    dv = P' dy and dP = dy v'. The softmax gives dS = P (dP - sum(dP P)) for the scores, which is also dmask. Then
    dq = scale dS k and dk = scale dS' q.

    Saves q, k, v and the mask. P has T x S entries, so backward makes it again, a block at a time.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key1: Any, key2: Any, options: Options
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, mask, key1, key2)
        ctx.options = options
        return attend(q, k, v, mask, key1, key2, options)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, key1, key2 = ctx.saved_tensors
        *gradients, dmask = attend_backward(dy, q, k, v, mask, key1, key2, ctx.options, ctx.needs_input_grad[:4])
        dq, dk, dv = [
            None if each is None else unbroadcast(each, x.shape) for each, x in zip(gradients, (q, k, v), strict=True)
        ]
        return dq, dk, dv, None if dmask is None else dmask.reshape(mask.shape), None, None, None


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    key = new_key(q.device) if options.dropout else (None, None)
    return apply(AttentionFunction, q, k, v, mask, *key, options)


def _common_batch(*tensors: Tensor) -> tuple[int, ...] | None:
    rank = max([each.dim() for each in tensors])
    columns = list(zip(*[(1,) * (rank - each.dim()) + tuple(each.shape[:-2]) for each in tensors], strict=True))
    return (
        tuple([max(sizes) for sizes in columns])
        if all(size in (1, max(sizes)) for sizes in columns for size in sizes)
        else None
    )


_FUSED_RANKS = (3, 4) if torch.__version__ >= "2.14" else (4,)


def _stock_order(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> tuple[int, ...] | None:
    """PyTorch's fused kernels lay y out like q, and its plain one contiguously."""
    fused = q.dim() == k.dim() == v.dim() in _FUSED_RANKS and q.shape[:-3] == k.shape[:-3] and k.shape == v.shape
    fused = fused and all(each.stride(-1) == 1 for each in (q, k, v)) and not (q.is_contiguous() or 0 in q.stride())
    if q.is_cpu and (dropout or (mask is not None and (mask.requires_grad or mask.dim() == 3 != q.dim()))):
        return None
    return tuple(sorted(range(q.dim()), key=q.stride().__getitem__, reverse=True)) if fused else None


@twin(F.scaled_dot_product_attention, Autocast.LOWER)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v, mask = query, key, value, attn_mask
    if not (alike(q, k, v) and k.numel() and v.numel() and min(q.dim(), k.dim(), v.dim()) >= 2 + enable_gqa):
        return NotImplemented
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or not 0 <= dropout_p <= 1:
        return NotImplemented
    if mask is not None and (is_causal or mask.dim() < 2 or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return NotImplemented
    order = _stock_order(q, k, v, mask, dropout_p)
    grouped = enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]
    if grouped:  # several query heads share each key head, which is broadcasting along a new dimension
        heads, shared = q.shape[-3], math.lcm(k.shape[-3], v.shape[-3])
        if heads % shared or (mask is not None and mask.dim() > 2 and mask.shape[-3] not in (1, heads)):
            return NotImplemented
        unshared = (k.numel() + v.numel()) * heads // shared  # backward makes a dk and a dv for each query head
        if unshared > 4 * (q.numel() + k.numel()):
            return NotImplemented
        k, v = [x if x.shape[-3] == shared else x.repeat_interleave(shared // x.shape[-3], -3) for x in (k, v)]
        at = q.dim() - 3
        order = order and tuple([dim + later for dim in order for later in range(dim > at, 1 + (dim >= at))])
        q, k, v = q.unflatten(-3, (shared, -1)), k.unsqueeze(-3), v.unsqueeze(-3)
        if mask is not None and mask.dim() > 2:
            mask = mask.unsqueeze(-3) if mask.shape[-3] == 1 else mask.unflatten(-3, (shared, -1))
    batch = _common_batch(q, k, v)
    if batch is None or (mask is not None and not _mask_fits(mask, q, k)):
        return NotImplemented
    options = Options(batch, q.shape[-1] ** -0.5 if scale is None else scale, is_causal, dropout_p, order)
    y = attention(q, k, v, mask, options)
    return y.flatten(-4, -3) if grouped else y


def _mask_fits(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    rows_fit = mask.shape[-2] in (1, q.shape[-2]) and mask.shape[-1] in (1, k.shape[-2])
    return rows_fit and mask.device == q.device and _common_batch(q, k, mask) == _common_batch(q, k)

"""Scaled dot-product attention. q is (*batch, T, E), k is (*batch, S, E), v is (*batch, S, V), and y is (*batch, T, V).

    y = P v, where P = softmax(scores) and scores = scale q k' + mask

So dv = P' dy and dP = dy v'. The softmax gives dscores = P (dP - sum(dP P)), which is also dmask. Then
dq = scale dscores k and dk = scale dscores' q. Dropout on P applies one mask to P and to dP.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula
from torch_backprop.core.layout import in_order
from torch_backprop.layers.activations.softmax import softmax, softmax_backward
from torch_backprop.layers.arithmetic import unbroadcast
from torch_backprop.layers.dropout import dropped


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    scores = (q * options.scale).expand(*options.batch, *q.shape[-2:]) @ k.mT
    return masked_softmax(scores, mask, options.causal)


@formula
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options) -> Tensor:
    weights = attention_weights(q, k, mask, options)
    return in_order(dropped(weights, key1, key2, options.dropout) @ v, options.order)


@formula
def attention_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options, needs: Any
) -> tuple[Any, ...]:
    needs_dq, needs_dk, needs_dv, needs_dmask = needs
    weights = attention_weights(q, k, mask, options)
    dv = dropped(weights, key1, key2, options.dropout).mT @ dy if needs_dv else None
    dweights = dropped(dy @ v.mT, key1, key2, options.dropout)
    dscores = softmax_backward(dweights, weights, weights.dim() - 1)
    dq = dscores @ k * options.scale if needs_dq else None
    dk = dscores.mT @ (q * options.scale) if needs_dk else None
    return dq, dk, dv, unbroadcast(dscores, mask.shape) if needs_dmask else None


class AttentionFunction(Function):
    """Saves q, k, v and the mask. P has T x S entries, so backward makes it again."""

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key1: Any, key2: Any, options: Options
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, mask, key1, key2)
        ctx.options = options
        return attention(q, k, v, mask, key1, key2, options)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, key1, key2 = ctx.saved_tensors
        gradients = attention_backward(dy, q, k, v, mask, key1, key2, ctx.options, ctx.needs_input_grad[:4])
        pairs = zip(gradients, (q, k, v, mask), strict=True)
        return *[None if dx is None else unbroadcast(dx, x.shape) for dx, x in pairs], None, None, None


def masked_softmax(scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """A boolean mask says which keys each query may see. A query that may see none gets zeros."""
    mask = causal_mask(0, scores.shape[-2], scores.shape[-1], scores.device) if causal else mask
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf
    return torch.where(blind, 0.0, softmax(torch.where(blind, 0.0, scores), scores.dim() - 1))


def causal_mask(first_query: int, queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(keys, device=device) <= torch.arange(first_query, first_query + queries, device=device)[:, None]


class Options(NamedTuple):
    batch: tuple[int, ...]
    scale: float
    causal: bool = False
    dropout: float = 0.0
    order: tuple[int, ...] | None = None  # of y's dimensions in memory, outermost first

"""Multi-head attention, composed from our own Functions. Sequences are (length, N, features) here."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, twin
from torch_backprop.core.twins import autocasting, with_autocast
from torch_backprop.layers.linear import LinearFunction
from torch_backprop.twins.activations import softmax
from torch_backprop.twins.arguments import alike
from torch_backprop.twins.arithmetic import add, cat, multiply
from torch_backprop.twins.attention import attend
from torch_backprop.twins.dropout import dropout
from torch_backprop.twins.linear import linear, matmul


def project(x: Tensor, weight: Tensor, bias: Tensor | None, pieces: int = 1) -> list[Tensor]:
    """`linear`, cut into pieces."""
    y = linear(x, weight, bias)
    return list(y.chunk(pieces, -1)) if pieces > 1 else [y]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Here True means hidden."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf) if mask.dtype is torch.bool else mask


def _masks_fit(attn_mask: Any, padding_mask: Any, heads: int, query: Tensor, keys: int) -> bool:
    length, batch = query.shape[:2]
    if any(
        mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype)
        for mask in (attn_mask, padding_mask)
    ):
        return False
    attn_fits = attn_mask is None or tuple(attn_mask.shape) in ((length, keys), (batch * heads, length, keys))
    return attn_fits and (padding_mask is None or tuple(padding_mask.shape) == (batch, keys))


@twin(F.multi_head_attention_forward, LinearFunction, nn.MultiheadAttention, autocast=None)
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    self_attention, batched, padding_mask = query is key and key is value, query.dim() == 3, key_padding_mask
    if not (query.dim() == key.dim() == value.dim() and query.dim() in (2, 3) and key.numel()):
        return NotImplemented
    if not batched:
        query, key, value = query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1)
        padding_mask = None if padding_mask is None else padding_mask.unsqueeze(0)
    (length, batch, features), heads = query.shape, num_heads
    weights: Any = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else (in_proj_weight,)
    if (
        features != embed_dim_to_check
        or features % heads
        or any(each is None for each in weights)
        or [tuple(each.shape) for each in weights]
        != (
            [(features, x.shape[2]) for x in (query, key, value)]
            if use_separate_proj_weight
            else [(3 * features, features)]
        )
        or key.shape[1] != batch
        or (key.shape[:2] != value.shape[:2] if use_separate_proj_weight else key.shape != value.shape)
        or (bias_k is None) != (bias_v is None)
        or not (autocasting(query) or alike(query, in_proj_bias, out_proj_bias))
        or static_k is not None
        or static_v is not None
        or (is_causal and attn_mask is None)
        or not _masks_fit(attn_mask, padding_mask, heads, query, len(key))
    ):
        return NotImplemented

    if self_attention and not use_separate_proj_weight:
        q, k, v = project(query, weights[0], in_proj_bias, 3)
    else:
        weights = weights if use_separate_proj_weight else weights[0].chunk(3)
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        q, k, v = [project(*triple)[0] for triple in zip((query, key, value), weights, biases, strict=True)]

    # Extra keys, which no mask hides: a learned one, and one of zeros.
    if bias_k is not None and bias_v is not None:
        k, v = cat([k, bias_k.expand(1, batch, -1)]), cat([v, bias_v.expand(1, batch, -1)])
    if add_zero_attn:
        k, v = cat([k, torch.zeros_like(k[:1])]), cat([v, torch.zeros_like(v[:1])])

    causal, mask = is_causal and padding_mask is None and not need_weights, None
    if attn_mask is not None and not causal:
        mask = additive(attn_mask, query.dtype)
        mask = mask.reshape(batch, heads, length, -1) if mask.dim() == 3 else mask
    if padding_mask is not None:
        padding_mask = additive(padding_mask, query.dtype)[:, None, None]
        mask = padding_mask if mask is None else mask + padding_mask
    if mask is not None and len(k) > len(key):
        mask = torch.constant_pad_nd(mask, (0, len(k) - len(key)))

    q, k, v = [
        x.unflatten(2, (heads, -1)).permute(1, 2, 0, 3) for x in (q, k, v)
    ]  # (N, heads, length, features / heads)
    attended, p = None, dropout_p if training else 0.0
    if need_weights:  # the caller wants the whole matrix
        scores = matmul(multiply(q, q.shape[3] ** -0.5), k.mT)
        attended = dropout(softmax(scores if mask is None else add(scores, mask.to(scores.dtype)), -1), p)
        y = matmul(attended, v)
        attended = attended.mean(1) if average_attn_weights else attended
    else:
        y = with_autocast(Autocast.LOWER, attend, q, q, k, v, mask, p, causal)
    y = linear(y.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return (y, attended) if batched else (y.squeeze(1), None if attended is None else attended.squeeze(0))

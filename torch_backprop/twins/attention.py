"""Scaled dot-product attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.core.application import stand_in
from torch_backprop.layers.attention import AttentionFunction, Options
from torch_backprop.layers.noise import new_key
from torch_backprop.twins.arguments import alike


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool) -> Tensor:
    """For multi-head attention, which wants the result's memory in the order (length, N, heads, features)."""
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": None, "enable_gqa": False}
    return stand_in(AttentionFunction, _sequence_first, q, k, v, mask, **options)


def _sequence_first(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, is_causal: bool, **_: Any) -> Tensor:
    return _apply(q, k, v, mask, Options(tuple(q.shape[:2]), q.shape[3] ** -0.5, is_causal, dropout_p, (2, 0, 1, 3)))


def _apply(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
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


@twin(F.scaled_dot_product_attention, AttentionFunction, autocast=Autocast.LOWER)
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
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return stand_in(AttentionFunction, _attention, query, key, value, attn_mask, **options)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, is_causal: bool, scale: Any, enable_gqa: bool
) -> Tensor:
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
    y = _apply(q, k, v, mask, options)
    return y.flatten(-4, -3) if grouped else y


def _mask_fits(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    rows_fit = mask.shape[-2] in (1, q.shape[-2]) and mask.shape[-1] in (1, k.shape[-2])
    return rows_fit and mask.device == q.device and _common_batch(q, k, mask) == _common_batch(q, k)

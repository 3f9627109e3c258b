"""Embeddings and bags of them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import apply, extensions, twin
from torch_backprop.core.paths import readable
from torch_backprop.layers.embedding import EmbeddingBagFunction, EmbeddingBagMaxFunction, EmbeddingFunction, Table
from torch_backprop.twins.arguments import alike, is_integer, within

_INDICES = (torch.int64, torch.int32)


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
        if not torch.compiler.is_compiling():
            extensions.memory.before_write(weight)
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)


@twin(F.embedding, EmbeddingFunction, nn.Embedding, lead=1)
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


@twin(F.embedding_bag, EmbeddingBagFunction, nn.EmbeddingBag, lead=1)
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

"""How PyTorch's ops keep their inputs for backward, where that differs from ours. See `memory/saving.py`.

`tests/memory/test_edits.py` checks every op against PyTorch, with every kind of edit.
"""

from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.function import Kept
from torch_backprop.core.layout import is_viewable
from torch_backprop.layers import attention, linear, normalization, vector_norms
from torch_backprop.layers.activations import hard, relu, shrink
from torch_backprop.layers.recurrent import stack
from torch_backprop.losses import (
    classification,
    divergence,
    likelihood,
    linear_cross_entropy,
    margin,
    regression,
    similarity,
)

ITSELF, VIEW, COPY, LARGE_COPY = Kept.ITSELF, Kept.VIEW, Kept.COPY, Kept.LARGE_COPY


def _linear(x: Tensor, *_: Any) -> tuple[Kept, ...]:
    return ITSELF if x.dim() == 2 else VIEW, VIEW


def _matmul(a: Tensor, b: Tensor, *_: Any) -> tuple[Kept, ...]:
    """PyTorch merges the batch dimensions, or with one matrix for the whole batch, all the rows."""
    if b.dim() == 2:
        return ITSELF if a.dim() == 2 else VIEW if is_viewable(a, 0, a.dim() - 1) else COPY, ITSELF
    batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return tuple([VIEW if x.shape[:-2] == batch and is_viewable(x, 0, x.dim() - 2) else COPY for x in (a, b)])


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Any, *_: Any) -> Any:
    """Only the fused kernels keep their inputs, and they too make a copy of a boolean mask."""
    fused = q.dim() >= 4 and q.shape[-1] == v.shape[-1] and not (q.is_cpu and options.dropout)
    fused = fused and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    kept = ITSELF if fused and not (mask is not None and mask.requires_grad) else COPY
    return kept, kept, kept, kept if mask is None or mask.is_floating_point() else COPY


def _bilinear(a: Tensor, b: Tensor, *_: Any) -> tuple[Kept, ...]:
    return tuple([VIEW if is_viewable(each, 0, each.dim() - 1) else COPY for each in (a, b)])


def _soft_cross_entropy(x: Tensor, target: Tensor, weight: Any, options: Any) -> tuple[Kept, ...]:
    return LARGE_COPY, LARGE_COPY if options.smoothing else ITSELF


def _linear_cross_entropy(x: Tensor, table: Tensor, *_: Any) -> tuple[Kept, ...]:
    return (ITSELF if table.requires_grad else LARGE_COPY,)


def _divergence(x: Tensor, target: Tensor, log_target: bool, *_: Any) -> tuple[Kept, ...]:
    return (LARGE_COPY, LARGE_COPY) if log_target else ()


def _always(*kept: Kept) -> Any:
    return lambda *_: kept


linear.LinearFunction.kept_by_stock = _linear
linear.MatmulFunction.kept_by_stock = _matmul
attention.AttentionFunction.kept_by_stock = _attention
linear.BilinearFunction.kept_by_stock = _bilinear
classification.SoftCrossEntropyFunction.kept_by_stock = _soft_cross_entropy
linear_cross_entropy.LinearCrossEntropyFunction.kept_by_stock = _linear_cross_entropy
divergence.KLDivFunction.kept_by_stock = _divergence
normalization.InstanceNormFunction.kept_by_stock = _always(VIEW, COPY)
stack.RecurrentFunction.kept_by_stock = _always(VIEW)

# PyTorch composes these from smaller ops, which keep only what they computed.
for _op, _kept in {
    shrink.TanhshrinkFunction: (COPY,),
    vector_norms.DistanceFunction: (COPY, COPY),
    classification.CrossEntropyFunction: (LARGE_COPY,),
    regression.L1Function: (COPY, COPY),
    likelihood.PoissonNLLFunction: (COPY,),
    likelihood.GaussianNLLFunction: (COPY, COPY, COPY),
    margin.MarginRankingFunction: (COPY, COPY, COPY),
    similarity.CosineEmbeddingFunction: (ITSELF, ITSELF, COPY),
    similarity.HingeEmbeddingFunction: (COPY, COPY),
}.items():
    _op.kept_by_stock = _always(*_kept)

relu.ReLUFunction.stock_masks_by = "output", "output"
relu.LeakyReLUFunction.stock_masks_by = "input", "output"
for _op in (
    relu.ThresholdFunction,
    hard.HardtanhFunction,
    hard.HardsigmoidFunction,
    shrink.ShrinkFunction,
):
    _op.stock_masks_by = "input", None

"""Losses with a margin, between scores or between distances."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.losses.margin import (
    MarginRankingFunction,
    MultiLabelMarginFunction,
    MultiMarginFunction,
    SoftMarginFunction,
)
from torch_backprop.losses.similarity import CosineEmbeddingFunction, HingeEmbeddingFunction, TripletFunction
from torch_backprop.twins.arguments import alike, expands_to, within
from torch_backprop.twins.losses.arguments import REDUCTIONS, broadcast_and_promote, legacy_reduction, like_input
from torch_backprop.twins.normalization import pairwise_distance


@twin(F.margin_ranking_loss, MarginRankingFunction, nn.MarginRankingLoss, autocast=Autocast.FLOAT32)
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or not input1.dim() == input2.dim() == target.dim():
        return NotImplemented
    return apply(MarginRankingFunction, *broadcast_and_promote(input1, input2, target), float(margin), reduction)


@twin(F.soft_margin_loss, SoftMarginFunction, nn.SoftMarginLoss, autocast=Autocast.FLOAT32)
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or not expands_to(target, input):
        return NotImplemented
    return like_input(apply(SoftMarginFunction, input, target.to(input.dtype).expand(input.shape), reduction), input)


@twin(F.multi_margin_loss, MultiMarginFunction, nn.MultiMarginLoss, autocast=Autocast.FLOAT32)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction, x = legacy_reduction(size_average, reduce, reduction), torch.atleast_2d(input)
    if (
        reduction not in REDUCTIONS
        or p not in (1, 2)
        or x.dim() > 2
        or target.dtype is not torch.int64
        or target.dim() > 1
    ):
        return NotImplemented
    if target.numel() != len(x) or not within(target, 0, x.shape[1] - 1):
        return NotImplemented
    if weight is not None and (weight.requires_grad or not alike(x, weight) or weight.shape != x.shape[1:]):
        return NotImplemented
    loss = apply(MultiMarginFunction, x, target.reshape(-1), weight, p, margin, reduction)
    return loss.reshape(target.shape) if reduction == "none" else loss


@twin(F.multilabel_margin_loss, MultiLabelMarginFunction, nn.MultiLabelMarginLoss, autocast=Autocast.FLOAT32)
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    reduction, x = legacy_reduction(size_average, reduce, reduction), torch.atleast_2d(input)
    if reduction not in REDUCTIONS or x.dim() > 2 or target.dtype is not torch.int64 or target.shape != input.shape:
        return NotImplemented
    if not within(target, -1, x.shape[1] - 1):
        return NotImplemented
    loss = apply(MultiLabelMarginFunction, x, torch.atleast_2d(target), reduction)
    return loss if input.dim() == 2 else loss.squeeze(0)


@twin(F.hinge_embedding_loss, HingeEmbeddingFunction, nn.HingeEmbeddingLoss, autocast=Autocast.FLOAT32)
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if reduction not in REDUCTIONS:
        return NotImplemented
    return apply(
        HingeEmbeddingFunction, *broadcast_and_promote(input, target.detach().to(input.dtype)), float(margin), reduction
    )


@twin(F.cosine_embedding_loss, CosineEmbeddingFunction, nn.CosineEmbeddingLoss, autocast=Autocast.FLOAT32)
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if (
        reduction not in REDUCTIONS
        or target.dim() > 1
        or input1.dim() != target.dim() + 1
        or input1.shape != input2.shape
    ):
        return NotImplemented
    if not expands_to(target, input1[..., 0]):
        return NotImplemented
    return apply(CosineEmbeddingFunction, *broadcast_and_promote(input1, input2), target.detach(), margin, reduction)


@twin(F.triplet_margin_with_distance_loss, TripletFunction, nn.TripletMarginWithDistanceLoss, autocast=None)
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in REDUCTIONS or margin <= 0 or not anchor.dim() == positive.dim() == negative.dim():
        return NotImplemented
    distance = pairwise_distance if distance_function is None else distance_function
    near, far = distance(anchor, positive), distance(anchor, negative)
    return apply(
        TripletFunction,
        *broadcast_and_promote(near, far, distance(positive, negative) if swap else far),
        margin,
        reduction,
    )


@twin(F.triplet_margin_loss, TripletFunction, nn.TripletMarginLoss, autocast=Autocast.FLOAT32)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def distance(a: Tensor, b: Tensor) -> Tensor:
        return pairwise_distance(a, b, p, eps)

    reduction = legacy_reduction(size_average, reduce, reduction)
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )

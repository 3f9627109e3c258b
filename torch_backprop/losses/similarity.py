"""Losses that pull similar things together and push others at least a margin apart."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arguments import expands_to
from torch_backprop.layers.clipping import at_least, is_past
from torch_backprop.layers.lengths import pairwise_distance
from torch_backprop.losses.reduction import REDUCTIONS, chosen, in_common, reduced, reduced_formula, unreduced


@pointwise
def hinge(x: Tensor, target: Tensor, margin: float) -> Tensor:
    return torch.where(target != -1, x, 0.0) + torch.where(target != 1, at_least(margin - x, 0.0), 0.0)


@pointwise
def hinge_backward(x: Tensor, target: Tensor, margin: float, dlosses: Tensor) -> Tensor:
    return torch.where(target != -1, dlosses, 0.0) - torch.where((target != 1) & is_past(margin - x, 0.0), dlosses, 0.0)


class HingeEmbeddingFunction(Function):
    """x is a distance. loss = x for a target of 1, and max(0, margin - x) for -1, so dx is 1, -1 or 0. Saves both."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, margin: float, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.margin, ctx.reduction = margin, reduction
        return reduced_formula(hinge, reduction, x, target, margin, leader=1)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        return hinge_backward(x, target, ctx.margin, unreduced(dloss, ctx.reduction, x.numel())), None, None, None


@twin(F.hinge_embedding_loss, Autocast.FLOAT32)
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if reduction not in REDUCTIONS:
        return NotImplemented
    return apply(HingeEmbeddingFunction, *in_common(input, target.detach().to(input.dtype)), float(margin), reduction)


class HingeEmbeddingLoss(nn.HingeEmbeddingLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


@pointwise
def products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return a * b, a * a, b * b


@pointwise
def mixture(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    return of_a * a + of_b * b


def cosine(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The cosine of the angle along the last dimension, and the two squared lengths."""
    ab, aa, bb = products.sum(a, b, dims=(a.dim() - 1,), keepdim=False)
    aa, bb = aa + 1e-12, bb + 1e-12
    return ab / (aa * bb).sqrt(), aa, bb


class CosineEmbeddingFunction(Function):
    """loss = 1 - cos for a target of 1, and max(0, cos - margin) for -1, where cos = a . b / (|a| |b|).

    dcos/da = b / (|a| |b|) - cos a / |a|^2, which is at right angles to a. Saves a, b and the target.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: str) -> Tensor:
        ctx.save_for_backward(a, b, target)
        ctx.margin, ctx.reduction = margin, reduction
        cos, _, _ = cosine(a, b)
        return reduced(
            torch.where(target == 1, 1 - cos, torch.where(target == -1, at_least(cos - margin, 0.0), 0.0)), reduction
        )

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        a, b, target = ctx.saved_tensors
        cos, aa, bb = cosine(a, b)
        dlosses = unreduced(dloss, ctx.reduction, cos.numel())
        dcos = torch.where(
            target == 1, -dlosses, torch.where((target == -1) & is_past(cos - ctx.margin, 0.0), dlosses, 0.0)
        )
        across = (dcos / (aa * bb).sqrt()).unsqueeze(-1)
        da = mixture(a, b, (-dcos * cos / aa).unsqueeze(-1), across) if ctx.needs_input_grad[0] else None
        db = mixture(a, b, across, (-dcos * cos / bb).unsqueeze(-1)) if ctx.needs_input_grad[1] else None
        return da, db, None, None, None


@twin(F.cosine_embedding_loss, Autocast.FLOAT32)
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if (
        reduction not in REDUCTIONS
        or target.dim() > 1
        or input1.dim() != target.dim() + 1
        or input1.shape != input2.shape
    ):
        return NotImplemented
    if not expands_to(target, input1[..., 0]):
        return NotImplemented
    return apply(CosineEmbeddingFunction, *in_common(input1, input2), target.detach(), margin, reduction)


class CosineEmbeddingLoss(nn.CosineEmbeddingLoss):
    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return cosine_embedding_loss(input1, input2, target, self.margin, reduction=self.reduction)


class TripletFunction(Function):
    """loss = max(0, margin + near - far), where far is the lesser of two distances to the negative.

    Up to the margin, dnear = 1 and the lesser distance gets -1, which a tie shares. Saves the distances.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, near: Tensor, far: Tensor, other: Tensor, margin: float, reduction: str) -> Tensor:
        ctx.save_for_backward(near, far, other)
        ctx.margin, ctx.reduction = margin, reduction
        return reduced(at_least(margin + near - torch.minimum(far, other), 0.0), reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        near, far, other = ctx.saved_tensors
        inside = is_past(ctx.margin + near - torch.minimum(far, other), 0.0)
        dnear = torch.where(inside, unreduced(dloss, ctx.reduction, near.numel()), 0.0)
        dfar = torch.where(far == other, -dnear / 2, torch.where(far > other, 0.0, -dnear))
        return dnear, dfar, -dnear - dfar, None, None


@twin(F.triplet_margin_with_distance_loss, autocast=None)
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
        TripletFunction, *in_common(near, far, distance(positive, negative) if swap else far), margin, reduction
    )


class TripletMarginWithDistanceLoss(nn.TripletMarginWithDistanceLoss):
    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
        )


@twin(F.triplet_margin_loss, Autocast.FLOAT32)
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

    reduction = chosen(size_average, reduce, reduction)
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )


class TripletMarginLoss(nn.TripletMarginLoss):
    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return triplet_margin_loss(
            anchor, positive, negative, self.margin, self.p, self.eps, self.swap, reduction=self.reduction
        )

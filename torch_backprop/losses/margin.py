"""Losses that ask for the right answer to win by a margin. Past the margin the gradient is 0."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula, pointwise
from torch_backprop.layers.activations.hard import clamp_min, passes_clamp
from torch_backprop.layers.activations.sigmoid import log_sigmoid
from torch_backprop.losses.reduction import reduce_backward, reduce_formula, reduce_losses


@pointwise
def margin_ranking(a: Tensor, b: Tensor, target: Tensor, margin: float) -> Tensor:
    return clamp_min(margin - target * (a - b), 0.0)


@pointwise
def margin_ranking_backward(
    a: Tensor, b: Tensor, target: Tensor, margin: float, factor: Tensor, dlosses: Tensor
) -> Tensor:
    return -factor * torch.where(passes_clamp(margin - target * (a - b), 0.0), dlosses, 0.0)


class MarginRankingFunction(Function):
    """loss = max(0, margin - target (a - b)), with a target of 1 or -1.

    Up to the margin, da = -target = -db. Saves all three.
    """

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: str) -> Tensor:
        ctx.save_for_backward(a, b, target)
        ctx.margin, ctx.reduction = margin, reduction
        return reduce_formula(margin_ranking, reduction, a, b, target, margin, leader=2)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        a, b, target = ctx.saved_tensors
        _, needs_db, needs_dtarget = ctx.needs_input_grad[:3]
        dlosses = reduce_backward(dloss, ctx.reduction, a.numel())
        da = margin_ranking_backward(a, b, target, ctx.margin, target, dlosses)
        dtarget = margin_ranking_backward(a, b, target, ctx.margin, a - b, dlosses) if needs_dtarget else None
        return da, -da if needs_db else None, dtarget, None, None


@pointwise
def soft_margin(x: Tensor, target: Tensor) -> Tensor:
    return -log_sigmoid(target * x)


@pointwise
def soft_margin_backward(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return -target * torch.sigmoid(-target * x) * dlosses


class SoftMarginFunction(Function):
    """loss = log(1 + exp(-target x)), so dx = -target sigmoid(-target x), and likewise for the target. Saves both."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.reduction = reduction
        return reduce_formula(soft_margin, reduction, x, target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        needs_dx, needs_dtarget, _ = ctx.needs_input_grad
        dlosses = reduce_backward(dloss, ctx.reduction, x.numel())
        dx = soft_margin_backward(x, target, dlosses) if needs_dx else None
        return dx, soft_margin_backward(target, x, dlosses) if needs_dtarget else None, None


def margin_violations(x: Tensor, labels: Tensor, margin: float) -> Tensor:
    """How far each other class comes inside the margin below the label's score. x is (N, C), and labels (N, 1)."""
    return (margin - x.gather(1, labels) + x).clamp_min(0).scatter(1, labels, 0.0)


@pointwise
def violation_backward(z: Tensor, dlosses: Tensor, p: int) -> Tensor:
    return torch.where(z > 0, dlosses * torch.where(z * (p - 1) > 0, 2 * z, 1.0), 0.0)  # p z^(p - 1), where p is 1 or 2


class MultiMarginFunction(Function):
    """loss = weight[label] mean(z^p) over the classes, where z = max(0, margin - x[label] + x) for all but the label.

    Each rival inside the margin gets p z^(p - 1), and the label gets minus their sum. Saves x and the labels.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, labels: Tensor, weight: Tensor | None, p: int, margin: float, reduction: str
    ) -> Tensor:
        ctx.save_for_backward(x, labels, weight)
        ctx.p, ctx.margin, ctx.reduction = p, margin, reduction
        losses = (margin_violations(x, labels[:, None], margin) ** p).mean(1)
        return reduce_losses(losses if weight is None else losses * weight[labels], reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, weight = ctx.saved_tensors
        dlosses = reduce_backward(dloss, ctx.reduction, len(x)) * (1 if weight is None else weight[labels]) / x.shape[1]
        dx = violation_backward(margin_violations(x, labels[:, None], ctx.margin), dlosses.unsqueeze(-1), ctx.p)
        return dx.scatter_add(1, labels[:, None], -dx.sum(1, keepdim=True)), None, None, None, None, None


@pointwise
def pair_hinge(of_others: Tensor, of_labels: Tensor, is_other: Tensor, is_label: Tensor) -> Tensor:
    z = 1 - of_labels + of_others
    return torch.where((is_other * is_label > 0) & (z > 0), z, 0.0)


@pointwise
def pair_violates(of_others: Tensor, of_labels: Tensor, is_other: Tensor, is_label: Tensor) -> Tensor:
    return torch.where((is_other * is_label > 0) & (1 - of_labels + of_others > 0), is_other, 0.0)


def pairs(x: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Arguments that broadcast to (N, labels, C): each listed label against each class that is not listed."""
    listed = (labels >= 0).cumprod(1)  # the list ends at the first -1
    others = torch.zeros_like(labels).scatter_add(1, labels * listed, listed) == 0
    of_others, of_labels = x.unsqueeze(1).expand(-1, x.shape[1], -1), x.gather(1, labels * listed).unsqueeze(2)
    return of_others, of_labels, others.unsqueeze(1).to(x.dtype), listed.unsqueeze(2).to(x.dtype)


@formula
def multilabel_margin(x: Tensor, labels: Tensor) -> Tensor:
    return pair_hinge.sum(*pairs(x, labels), dims=(1, 2), keepdim=False) / x.shape[1]


@formula
def multilabel_margin_slopes(x: Tensor, labels: Tensor) -> Tensor:
    arguments = pairs(x, labels)
    as_other, as_label = [pair_violates.sum(*arguments, dims=(dim,), keepdim=False) for dim in (1, 2)]
    return as_other.scatter_add(1, labels.clamp(min=0), -as_label) / x.shape[1]


class MultiLabelMarginFunction(Function):
    """loss = the sum of max(0, 1 - x[label] + x[other]) over all pairs of a listed label and another class, over C.

    Each pair inside the margin gives -1 to its label and 1 to the other. Saves x and the labels.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, labels: Tensor, reduction: str) -> Tensor:
        ctx.save_for_backward(x, labels)
        ctx.reduction = reduction
        return reduce_losses(multilabel_margin(x, labels), reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels = ctx.saved_tensors
        dlosses = reduce_backward(dloss, ctx.reduction, len(x)).reshape(-1, 1)
        return multilabel_margin_slopes(x, labels) * dlosses, None, None

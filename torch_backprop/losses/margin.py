"""Losses that ask for the right answer to win by a margin. Past the margin the gradient is 0."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arguments import alike, expands_to, within
from torch_backprop.layers.clipping import at_least, is_past
from torch_backprop.layers.sigmoids import log_logistic
from torch_backprop.losses.reduction import REDUCTIONS, chosen, in_common, reduced, reduced_formula, unreduced


@pointwise
def ranking_shortfall(a: Tensor, b: Tensor, target: Tensor, margin: float) -> Tensor:
    return at_least(margin - target * (a - b), 0.0)


@pointwise
def ranking_pull(a: Tensor, b: Tensor, target: Tensor, margin: float, factor: Tensor, dlosses: Tensor) -> Tensor:
    return -factor * torch.where(is_past(margin - target * (a - b), 0.0), dlosses, 0.0)


class MarginRankingFunction(Function):
    """loss = max(0, margin - target (a - b)), with a target of 1 or -1.

    Up to the margin, da = -target = -db. Saves all three.
    """

    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: str) -> Tensor:
        ctx.save_for_backward(a, b, target)
        ctx.margin, ctx.reduction = margin, reduction
        return reduced_formula(ranking_shortfall, reduction, a, b, target, margin, leader=2)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        a, b, target = ctx.saved_tensors
        _, needs_db, needs_dtarget = ctx.needs_input_grad[:3]
        dlosses = unreduced(dloss, ctx.reduction, a.numel())
        da = ranking_pull(a, b, target, ctx.margin, target, dlosses)
        dtarget = ranking_pull(a, b, target, ctx.margin, a - b, dlosses) if needs_dtarget else None
        return da, -da if needs_db else None, dtarget, None, None


@twin(F.margin_ranking_loss, Autocast.FLOAT32)
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or not input1.dim() == input2.dim() == target.dim():
        return NotImplemented
    return apply(MarginRankingFunction, *in_common(input1, input2, target), float(margin), reduction)


class MarginRankingLoss(nn.MarginRankingLoss):
    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


@pointwise
def soft_shortfall(x: Tensor, target: Tensor) -> Tensor:
    return -log_logistic(target * x)


@pointwise
def soft_pull(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return -target * torch.sigmoid(-target * x) * dlosses


class SoftMarginFunction(Function):
    """loss = log(1 + exp(-target x)), so dx = -target sigmoid(-target x), and likewise for the target. Saves both."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.reduction = reduction
        return reduced_formula(soft_shortfall, reduction, x, target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        needs_dx, needs_dtarget, _ = ctx.needs_input_grad
        dlosses = unreduced(dloss, ctx.reduction, x.numel())
        return (
            soft_pull(x, target, dlosses) if needs_dx else None,
            soft_pull(target, x, dlosses) if needs_dtarget else None,
            None,
        )


@twin(F.soft_margin_loss, Autocast.FLOAT32)
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or not expands_to(target, input):
        return NotImplemented
    return apply(SoftMarginFunction, input, target.to(input.dtype).expand(input.shape), reduction)


class SoftMarginLoss(nn.SoftMarginLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return soft_margin_loss(input, target, reduction=self.reduction)


def rivals(x: Tensor, labels: Tensor, margin: float) -> Tensor:
    """How far each other class comes inside the margin below the label's score. x is (N, C), and labels (N, 1)."""
    return (margin - x.gather(1, labels) + x).clamp_min(0).scatter(1, labels, 0.0)


@pointwise
def rival_backward(z: Tensor, dlosses: Tensor, p: int) -> Tensor:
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
        losses = (rivals(x, labels[:, None], margin) ** p).mean(1)
        return reduced(losses if weight is None else losses * weight[labels], reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, weight = ctx.saved_tensors
        dlosses = unreduced(dloss, ctx.reduction, len(x)) * (1 if weight is None else weight[labels]) / x.shape[1]
        dx = rival_backward(rivals(x, labels[:, None], ctx.margin), dlosses.unsqueeze(-1), ctx.p)
        return dx.scatter_add(1, labels[:, None], -dx.sum(1, keepdim=True)), None, None, None, None, None


@twin(F.multi_margin_loss, Autocast.FLOAT32)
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
    reduction, x = chosen(size_average, reduce, reduction), torch.atleast_2d(input)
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


class MultiMarginLoss(nn.MultiMarginLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return multi_margin_loss(input, target, self.p, self.margin, self.weight, reduction=self.reduction)


@pointwise
def pair_shortfall(of_others: Tensor, of_labels: Tensor, is_other: Tensor, is_label: Tensor) -> Tensor:
    z = 1 - of_labels + of_others
    return torch.where((is_other * is_label > 0) & (z > 0), z, 0.0)


@pointwise
def pair_is_inside(of_others: Tensor, of_labels: Tensor, is_other: Tensor, is_label: Tensor) -> Tensor:
    return torch.where((is_other * is_label > 0) & (1 - of_labels + of_others > 0), is_other, 0.0)


def pairs(x: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Arguments that broadcast to (N, labels, C): each listed label against each class that is not listed."""
    listed = (labels >= 0).cumprod(1)  # the list ends at the first -1
    others = torch.zeros_like(labels).scatter_add(1, labels * listed, listed) == 0
    of_others, of_labels = x.unsqueeze(1).expand(-1, x.shape[1], -1), x.gather(1, labels * listed).unsqueeze(2)
    return of_others, of_labels, others.unsqueeze(1).to(x.dtype), listed.unsqueeze(2).to(x.dtype)


def _in_pieces(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Few enough samples at a time that their C x C pairs stay small."""
    return list(zip(*[each.split(max((1 << 20) // tensors[0].shape[1] ** 2, 1)) for each in tensors], strict=True))


class MultiLabelMarginFunction(Function):
    """loss = the sum of max(0, 1 - x[label] + x[other]) over all pairs of a listed label and another class, over C.

    Each pair inside the margin gives -1 to its label and 1 to the other. Saves x and the labels.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, labels: Tensor, reduction: str) -> Tensor:
        ctx.save_for_backward(x, labels)
        ctx.reduction = reduction
        totals = [pair_shortfall.sum(*pairs(*piece), dims=(1, 2), keepdim=False) for piece in _in_pieces(x, labels)]
        return reduced(torch.cat(totals) / x.shape[1], reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels = ctx.saved_tensors
        votes = []
        for scores, listed in _in_pieces(x, labels):
            arguments = pairs(scores, listed)
            as_other, as_label = [pair_is_inside.sum(*arguments, dims=(dim,), keepdim=False) for dim in (1, 2)]
            votes.append(as_other.scatter_add(1, listed.clamp(min=0), -as_label))
        return torch.cat(votes) * unreduced(dloss, ctx.reduction, len(x)).reshape(-1, 1) / x.shape[1], None, None


@twin(F.multilabel_margin_loss, Autocast.FLOAT32)
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    reduction, x = chosen(size_average, reduce, reduction), torch.atleast_2d(input)
    if reduction not in REDUCTIONS or x.dim() > 2 or target.dtype is not torch.int64 or target.shape != input.shape:
        return NotImplemented
    if not within(target, -1, x.shape[1] - 1):
        return NotImplemented
    loss = apply(MultiLabelMarginFunction, x, torch.atleast_2d(target), reduction)
    return loss if input.dim() == 2 else loss.squeeze(0)


class MultiLabelMarginLoss(nn.MultiLabelMarginLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return multilabel_margin_loss(input, target, reduction=self.reduction)

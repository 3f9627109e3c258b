"""Cross-entropy for yes-or-no targets, given as probabilities of yes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arguments import alike, expands_to, within
from torch_backprop.layers.arithmetic import multiply
from torch_backprop.layers.clipping import at_least
from torch_backprop.layers.sigmoids import log_logistic
from torch_backprop.losses.reduction import REDUCTIONS, chosen, in_common, reduced, unreduced


def weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


@pointwise
def surprise(x: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * at_least(torch.log1p(-x), -100.0) - target * at_least(torch.log(x), -100.0)


@pointwise
def surprise_backward(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return dlosses * (x - target) / at_least((1 - x) * x, 1e-12)


class BCEFunction(Function):
    """loss = -target log(x) - (1 - target) log(1 - x), with PyTorch's floors that keep it finite at x = 0 and 1.

    dx = (x - target) / (x (1 - x)), and dtarget = log(1 - x) - log(x). Saves x and target.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target, weight)
        ctx.reduction = reduction
        return reduced(weighted(surprise(x, target), weight), reduction, like=x)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight = ctx.saved_tensors
        needs_dx, needs_dtarget, _, _ = ctx.needs_input_grad
        dlosses = weighted(unreduced(dloss, ctx.reduction, x.numel()), weight)
        dx = surprise_backward(x, target, dlosses) if needs_dx else None
        return dx, dlosses * ((1 - x) / x).log() if needs_dtarget else None, None, None


def _valid(x: Tensor, target: Tensor, reduction: str, *weights: Tensor | None) -> bool:
    for weight in weights:
        if weight is not None and (weight.requires_grad or not expands_to(weight, x)):
            return False
    return reduction in REDUCTIONS and alike(x, target) and x.shape == target.shape


@twin(F.binary_cross_entropy, Autocast.REFUSED_OFF_CPU)
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if not _valid(input, target, reduction, weight) or not (within(input, 0, 1) and within(target, 0, 1)):
        return NotImplemented
    return apply(BCEFunction, input, target, None if weight is None else weight.to(input.dtype), reduction)


class BCELoss(nn.BCELoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


@pointwise
def logit_surprise(x: Tensor, target: Tensor, pos_weight: Tensor | float) -> Tensor:
    return (1 - target) * x - (1 + (pos_weight - 1) * target) * log_logistic(x)


@pointwise
def logit_surprise_backward(x: Tensor, target: Tensor, pos_weight: Tensor | float, dlosses: Tensor) -> Tensor:
    return dlosses * ((1 + (pos_weight - 1) * target) * torch.sigmoid(x) - pos_weight * target)


class BCEWithLogitsFunction(Function):
    """Binary cross-entropy of sigmoid(x), with `pos_weight` on its first term.

    The sigmoid's slope cancels the loss's denominator, which leaves dx = sigmoid(x) - target when pos_weight is 1.
    A confident mistake therefore still gets a gradient of full size. Saves x and target.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str
    ) -> Tensor:
        ctx.save_for_backward(x, target, weight, pos_weight)
        ctx.reduction = reduction
        losses = logit_surprise(x, target, 1.0 if pos_weight is None else pos_weight)
        return reduced(weighted(losses, weight), reduction, like=target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight, pos_weight = ctx.saved_tensors
        needs_dx, needs_dtarget = ctx.needs_input_grad[:2]
        pos_weight = 1.0 if pos_weight is None else pos_weight
        dlosses = weighted(unreduced(dloss, ctx.reduction, x.numel()), weight)
        dx = logit_surprise_backward(x, target, pos_weight, dlosses) if needs_dx else None
        dtarget = dlosses * ((1 - pos_weight) * log_logistic(x) - x) if needs_dtarget else None
        return dx, dtarget, None, None, None


@twin(F.binary_cross_entropy_with_logits, Autocast.FLOAT32)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if not _valid(input, target, reduction, weight, pos_weight):
        return NotImplemented
    weights = [None if each is None else each.to(input.dtype) for each in (weight, pos_weight)]
    return apply(BCEWithLogitsFunction, input, target, *weights, reduction)


class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


@twin(F.multilabel_soft_margin_loss)
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Binary cross-entropy with logits, averaged over each sample's labels."""
    reduction = chosen(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or not input.dim() or target.shape != input.shape:
        return NotImplemented
    x = input if input.requires_grad or not target.requires_grad else input.clone()  # PyTorch then lets it be edited
    losses = apply(BCEWithLogitsFunction, *in_common(x, target), None, None, "none")
    return reduced((losses if weight is None else multiply(losses, weight)).mean(-1), reduction)


class MultiLabelSoftMarginLoss(nn.MultiLabelSoftMarginLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return multilabel_soft_margin_loss(input, target, self.weight, reduction=self.reduction)

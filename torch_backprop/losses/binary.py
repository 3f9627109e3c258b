"""Cross-entropy for yes-or-no targets, given as probabilities of yes."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise
from torch_backprop.layers.activations.hard import clamp_min
from torch_backprop.layers.activations.sigmoid import log_sigmoid
from torch_backprop.losses.reduction import reduce_backward, reduce_losses


def weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


@pointwise
def bce(x: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * clamp_min(torch.log1p(-x), -100.0) - target * clamp_min(torch.log(x), -100.0)


@pointwise
def bce_backward(x: Tensor, target: Tensor, dlosses: Tensor) -> Tensor:
    return dlosses * (x - target) / clamp_min((1 - x) * x, 1e-12)


class BCEFunction(Function):
    """loss = -target log(x) - (1 - target) log(1 - x), with PyTorch's floors that keep it finite at x = 0 and 1.

    dx = (x - target) / (x (1 - x)), and dtarget = log(1 - x) - log(x). Saves x and target.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target, weight)
        ctx.reduction = reduction
        return reduce_losses(weighted(bce(x, target), weight), reduction, like=x)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight = ctx.saved_tensors
        needs_dx, needs_dtarget, _, _ = ctx.needs_input_grad
        dlosses = weighted(reduce_backward(dloss, ctx.reduction, x.numel()), weight)
        dx = bce_backward(x, target, dlosses) if needs_dx else None
        return dx, dlosses * ((1 - x) / x).log() if needs_dtarget else None, None, None


@pointwise
def bce_with_logits(x: Tensor, target: Tensor, pos_weight: Tensor | float) -> Tensor:
    return (1 - target) * x - (1 + (pos_weight - 1) * target) * log_sigmoid(x)


@pointwise
def bce_with_logits_backward(x: Tensor, target: Tensor, pos_weight: Tensor | float, dlosses: Tensor) -> Tensor:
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
        losses = bce_with_logits(x, target, 1.0 if pos_weight is None else pos_weight)
        return reduce_losses(weighted(losses, weight), reduction, like=target)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight, pos_weight = ctx.saved_tensors
        needs_dx, needs_dtarget = ctx.needs_input_grad[:2]
        pos_weight = 1.0 if pos_weight is None else pos_weight
        dlosses = weighted(reduce_backward(dloss, ctx.reduction, x.numel()), weight)
        dx = bce_with_logits_backward(x, target, pos_weight, dlosses) if needs_dx else None
        dtarget = dlosses * ((1 - pos_weight) * log_sigmoid(x) - x) if needs_dtarget else None
        return dx, dtarget, None, None, None

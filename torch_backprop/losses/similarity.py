"""Losses that pull similar things together and push others at least a margin apart."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise
from torch_backprop.layers.activations.hard import clamp_min, passes_clamp
from torch_backprop.losses.reduction import reduce_backward, reduce_formula, reduce_losses


@pointwise
def hinge(x: Tensor, target: Tensor, margin: float) -> Tensor:
    return torch.where(target != -1, x, 0.0) + torch.where(target != 1, clamp_min(margin - x, 0.0), 0.0)


@pointwise
def hinge_backward(x: Tensor, target: Tensor, margin: float, dlosses: Tensor) -> Tensor:
    return torch.where(target != -1, dlosses, 0.0) - torch.where(
        (target != 1) & passes_clamp(margin - x, 0.0), dlosses, 0.0
    )


class HingeEmbeddingFunction(Function):
    """x is a distance. loss = x for a target of 1, and max(0, margin - x) for -1, so dx is 1, -1 or 0. Saves both."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, margin: float, reduction: str) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.margin, ctx.reduction = margin, reduction
        return reduce_formula(hinge, reduction, x, target, margin, leader=1)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        return hinge_backward(x, target, ctx.margin, reduce_backward(dloss, ctx.reduction, x.numel())), None, None, None


@pointwise
def products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return a * b, a * a, b * b


@pointwise
def linear_combination(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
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
        if_unlike = torch.where(target == -1, clamp_min(cos - margin, 0.0), 0.0)
        return reduce_losses(torch.where(target == 1, 1 - cos, if_unlike), reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        a, b, target = ctx.saved_tensors
        cos, aa, bb = cosine(a, b)
        dlosses = reduce_backward(dloss, ctx.reduction, cos.numel())
        if_unlike = torch.where((target == -1) & passes_clamp(cos - ctx.margin, 0.0), dlosses, 0.0)
        dcos = torch.where(target == 1, -dlosses, if_unlike)
        across = (dcos / (aa * bb).sqrt()).unsqueeze(-1)
        da = linear_combination(a, b, (-dcos * cos / aa).unsqueeze(-1), across) if ctx.needs_input_grad[0] else None
        db = linear_combination(a, b, across, (-dcos * cos / bb).unsqueeze(-1)) if ctx.needs_input_grad[1] else None
        return da, db, None, None, None


class TripletFunction(Function):
    """loss = max(0, margin + near - far), where far is the lesser of two distances to the negative.

    Up to the margin, dnear = 1 and the lesser distance gets -1, which a tie shares. Saves the distances.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, near: Tensor, far: Tensor, other: Tensor, margin: float, reduction: str) -> Tensor:
        ctx.save_for_backward(near, far, other)
        ctx.margin, ctx.reduction = margin, reduction
        return reduce_losses(clamp_min(margin + near - torch.minimum(far, other), 0.0), reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        near, far, other = ctx.saved_tensors
        inside = passes_clamp(ctx.margin + near - torch.minimum(far, other), 0.0)
        dnear = torch.where(inside, reduce_backward(dloss, ctx.reduction, near.numel()), 0.0)
        dfar = torch.where(far == other, -dnear / 2, torch.where(far > other, 0.0, -dnear))
        return dnear, dfar, -dnear - dfar, None, None

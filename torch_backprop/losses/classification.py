"""Losses over C classes. x is (N, C, *space), labels are (N, *space), and `weight` has one entry for each class."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, formula, widen
from torch_backprop.core.layout import zeros_for
from torch_backprop.layers.activations.softmax import log_softmax, softmax
from torch_backprop.losses.reduction import reduce_backward, reduce_losses


def counted_labels(
    labels: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Which labels count, the class that each picks, and its weight. An ignored label picks class 0 with weight 0."""
    counted = labels != ignore_index
    classes = torch.where(counted, labels, 0)
    return counted, classes, counted.to(dtype) if weight is None else torch.where(counted, weight[classes], 0.0)


def per_class(weight: Tensor | None, x: Tensor) -> Tensor:
    return (x.new_ones(x.shape[1]) if weight is None else weight).reshape(-1, *[1] * (x.dim() - 2))


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    reduction: str


@formula
def nll(x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    counted, classes, weights = counted_labels(labels, widen(weight), options.ignore_index, wide)
    picked = x.gather(1, classes.unsqueeze(1)).squeeze(1)
    del classes
    losses = torch.where(counted, weights * -picked, 0.0).contiguous()
    return reduce_losses(losses, options.reduction, weights.sum()).to(x.dtype)


@formula
def nll_backward(dloss: Tensor, shape: Any, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    counted, classes, weights = counted_labels(labels, widen(weight), options.ignore_index, widen(dloss).dtype)
    dlosses = torch.where(counted, weights * reduce_backward(dloss, options.reduction, weights.sum()), 0.0).to(
        dloss.dtype
    )
    return zeros_for(shape, dlosses, classes).scatter_add_(1, classes.unsqueeze(1), -dlosses.unsqueeze(1))


class NLLFunction(Function):
    """loss = -weight[label] x[label], where x holds log-probabilities. The mean divides by the sum of those weights.

    dx is -weight[label] at the label, and 0 for every other class. Saves the labels.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
        ctx.save_for_backward(labels, weight)
        ctx.shape, ctx.options = x.shape, options
        return nll(x, labels, weight, options)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        labels, weight = ctx.saved_tensors
        return nll_backward(dloss, ctx.shape, labels, weight, ctx.options), None, None, None


@formula
def label_cross_entropy(x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    counted, classes, weights = counted_labels(labels, weight, options.ignore_index, x.dtype)
    log_p = log_softmax(x, 1)
    losses = -weights * log_p.gather(1, classes.unsqueeze(1)).squeeze(1)
    if options.smoothing:
        losses = (1 - options.smoothing) * losses - options.smoothing * (log_p * per_class(weight, x)).mean(1)
    return reduce_losses(torch.where(counted, losses, 0.0).contiguous(), options.reduction, weights.sum())


@formula
def label_cross_entropy_backward(
    dloss: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    counted, classes, weights = counted_labels(labels, weight, options.ignore_index, x.dtype)
    dlosses = torch.where(counted, reduce_backward(dloss, options.reduction, weights.sum()), 0.0).unsqueeze(1)
    q_label = dlosses * weights.unsqueeze(1) * (1 - options.smoothing)
    if options.smoothing:
        q_uniform = per_class(weight, x) * (options.smoothing / x.shape[1])
        dx = softmax(x, 1) * (q_label + dlosses * q_uniform.sum()) - dlosses * q_uniform
    else:
        dx = softmax(x, 1) * q_label
    return dx.scatter_add_(1, classes.unsqueeze(1), -q_label)


class CrossEntropyFunction(Function):
    """loss = -sum(q log(softmax(x))), where q is the one-hot label, smoothed towards uniform and times the weights.

    The log undoes the softmax's Jacobian, which leaves dx = softmax(x) sum(q) - q. Without weights that is the
    prediction minus the target. Saves x and the labels.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
        ctx.save_for_backward(x, labels, weight)
        ctx.options = options
        return label_cross_entropy(x, labels, weight, options)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, weight = ctx.saved_tensors
        return label_cross_entropy_backward(dloss, x, labels, weight, ctx.options), None, None, None


def smoothed(target: Tensor, options: Options) -> Tensor:
    return (1 - options.smoothing) * target + options.smoothing / target.shape[1]


def soft_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    return -(per_class(weight, x) * smoothed(target, options) * log_softmax(x, 1)).sum(1)


def soft_cross_entropy_backward(
    dlosses: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, options: Options, needs_dtarget: bool
) -> tuple[Tensor, Tensor | None]:
    weights = per_class(weight, x) * (dlosses.unsqueeze(1) if dlosses.dim() else dlosses)
    q, log_p = weights * smoothed(target, options), log_softmax(x, 1)
    dtarget = -(1 - options.smoothing) * weights * log_p if needs_dtarget else None
    return log_p.exp() * q.sum(1, keepdim=True) - q, dtarget


class SoftCrossEntropyFunction(Function):
    """Cross-entropy with a probability for every class as its target, which also gets a gradient.

    With q the smoothed and weighted target, dx = softmax(x) sum(q) - q and dq = -log(softmax(x)). Saves x and target.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
        ctx.save_for_backward(x, target, weight)
        ctx.options = options
        return reduce_losses(soft_cross_entropy(x, target, weight, options), options.reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight = ctx.saved_tensors
        dlosses = reduce_backward(dloss, ctx.options.reduction, x.numel() // x.shape[1])
        return (
            *soft_cross_entropy_backward(dlosses, x, target, weight, ctx.options, ctx.needs_input_grad[1]),
            None,
            None,
        )

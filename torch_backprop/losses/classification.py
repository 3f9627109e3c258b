"""Losses over C classes. x is (N, C, *space), labels are (N, *space), and `weight` has one entry for each class."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin, widen, zeros_for
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import alike, is_integer, within
from torch_backprop.layers.softmax import log_probabilities, probabilities
from torch_backprop.losses.reduction import REDUCTIONS, chosen, reduced, unreduced


def picks(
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


@accelerated
def picked_loss(x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    counted, classes, weights = picks(labels, widen(weight), options.ignore_index, wide)
    picked = x.gather(1, classes.unsqueeze(1)).squeeze(1)
    del classes
    losses = torch.where(counted, weights * -picked, 0.0).contiguous()
    return reduced(losses, options.reduction, weights.sum()).to(x.dtype)


@accelerated
def picked_loss_backward(dloss: Tensor, shape: Any, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    counted, classes, weights = picks(labels, widen(weight), options.ignore_index, widen(dloss).dtype)
    pull = torch.where(counted, weights * unreduced(dloss, options.reduction, weights.sum()), 0.0).to(dloss.dtype)
    return zeros_for(shape, pull, classes).scatter_add_(1, classes.unsqueeze(1), -pull.unsqueeze(1))


class NLLFunction(Function):
    """loss = -weight[label] x[label], where x holds log-probabilities. The mean divides by the sum of those weights.

    dx is -weight[label] at the label, and 0 for every other class. Saves the labels.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
        ctx.save_for_backward(labels, weight)
        ctx.shape, ctx.options = x.shape, options
        return picked_loss(x, labels, weight, options)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        labels, weight = ctx.saved_tensors
        return picked_loss_backward(dloss, ctx.shape, labels, weight, ctx.options), None, None, None


@accelerated
def label_loss(x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    counted, classes, weights = picks(labels, weight, options.ignore_index, x.dtype)
    log_p = log_probabilities(x, 1)
    losses = -weights * log_p.gather(1, classes.unsqueeze(1)).squeeze(1)
    if options.smoothing:
        losses = (1 - options.smoothing) * losses - options.smoothing * (log_p * per_class(weight, x)).mean(1)
    return reduced(torch.where(counted, losses, 0.0).contiguous(), options.reduction, weights.sum())


@accelerated
def label_loss_backward(dloss: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    counted, classes, weights = picks(labels, weight, options.ignore_index, x.dtype)
    dlosses = torch.where(counted, unreduced(dloss, options.reduction, weights.sum()), 0.0).unsqueeze(1)
    q_label = dlosses * weights.unsqueeze(1) * (1 - options.smoothing)
    if options.smoothing:
        q_uniform = per_class(weight, x) * (options.smoothing / x.shape[1])
        dx = probabilities(x, 1) * (q_label + dlosses * q_uniform.sum()) - dlosses * q_uniform
    else:
        dx = probabilities(x, 1) * q_label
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
        return label_loss(x, labels, weight, options)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, weight = ctx.saved_tensors
        return label_loss_backward(dloss, x, labels, weight, ctx.options), None, None, None


def smoothed(target: Tensor, options: Options) -> Tensor:
    return (1 - options.smoothing) * target + options.smoothing / target.shape[1]


def soft_losses(x: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    return -(per_class(weight, x) * smoothed(target, options) * log_probabilities(x, 1)).sum(1)


def soft_losses_backward(
    dlosses: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, options: Options, needs_dtarget: bool
) -> tuple[Tensor, Tensor | None]:
    weights = per_class(weight, x) * (dlosses.unsqueeze(1) if dlosses.dim() else dlosses)
    q, log_p = weights * smoothed(target, options), log_probabilities(x, 1)
    return log_p.exp() * q.sum(1, keepdim=True) - q, -(
        1 - options.smoothing
    ) * weights * log_p if needs_dtarget else None


class SoftCrossEntropyFunction(Function):
    """Cross-entropy with a probability for every class as its target, which also gets a gradient.

    With q the smoothed and weighted target, dx = softmax(x) sum(q) - q and dq = -log(softmax(x)). Saves x and target.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
        ctx.save_for_backward(x, target, weight)
        ctx.options = options
        return reduced(soft_losses(x, target, weight, options), options.reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight = ctx.saved_tensors
        dlosses = unreduced(dloss, ctx.options.reduction, x.numel() // x.shape[1])
        return *soft_losses_backward(dlosses, x, target, weight, ctx.options, ctx.needs_input_grad[1]), None, None


def valid_options(x: Tensor, weight: Tensor | None, reduction: str) -> bool:
    if x.dim() == 0 or reduction not in REDUCTIONS or not alike(x, weight):
        return False
    return weight is None or (weight.shape == (x.shape[min(1, x.dim() - 1)],) and not weight.requires_grad)


def valid_labels(x: Tensor, labels: Tensor, ignore_index: int) -> bool:
    if labels.dtype is not torch.int64 or labels.device != x.device or labels.shape != (x.shape[0], *x.shape[2:]):
        return False
    last = x.shape[1] - 1
    return is_integer(ignore_index) and (within(labels, 0, last) or within(labels * (labels != ignore_index), 0, last))


def _batched(op: type[Function], x: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    if x.dim() == 1:  # one sample on its own runs as a batch of one
        loss = _batched(op, x.unsqueeze(0), target.unsqueeze(0), weight, options)
        return loss if loss is NotImplemented else loss.squeeze(0)
    valid = target.is_floating_point() if target.shape == x.shape else valid_labels(x, target, options.ignore_index)
    return apply(op, x, target, weight, options) if valid else NotImplemented


@twin(F.nll_loss, Autocast.FLOAT32)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if not valid_options(input, weight, reduction):
        return NotImplemented
    options = Options(ignore_index, 0.0, reduction)
    return NotImplemented if target.is_floating_point() else _batched(NLLFunction, input, target, weight, options)


class NLLLoss(nn.NLLLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


@twin(F.cross_entropy, Autocast.FLOAT32)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    if not (valid_options(input, weight, reduction) and 0 <= label_smoothing <= 1):
        return NotImplemented
    options = Options(ignore_index, label_smoothing, reduction)
    if target.shape != input.shape:
        return _batched(CrossEntropyFunction, input, target, weight, options)
    if not alike(input, target) or ignore_index >= 0:
        return NotImplemented
    return _batched(SoftCrossEntropyFunction, input, target, weight, options)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )

"""Losses over C classes. x is (N, C, *space), labels are (N, *space), and `weight` has one entry for each class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin, zeros_for
from torch_backprop.layers.arguments import alike, is_integer, within
from torch_backprop.layers.softmax import log_probabilities, peak_and_total, shifted, shifted_exp
from torch_backprop.losses.reduction import REDUCTIONS, chosen, reduced, unreduced


def picks(
    labels: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Which labels count, the class that each picks, and its weight. An ignored label picks class 0 with weight 0."""
    counted = labels != ignore_index
    classes = labels * counted
    return counted, classes, counted.to(dtype) if weight is None else torch.where(counted, weight[classes], 0.0)


def per_class(weight: Tensor | None, x: Tensor) -> Tensor:
    return (x.new_ones(x.shape[1]) if weight is None else weight).reshape(-1, *[1] * (x.dim() - 2))


class NLLFunction(Function):
    """loss = -weight[label] x[label], where x holds log-probabilities. The mean divides by the sum of those weights.

    dx is -weight[label] at the label, and 0 for every other class. Saves the labels.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
    ) -> Tensor:
        ctx.save_for_backward(labels, weight)
        ctx.shape, ctx.ignore_index, ctx.reduction = x.shape, ignore_index, reduction
        counted, classes, weights = picks(labels, weight, ignore_index, x.dtype)
        losses = -weights * x.gather(1, classes.unsqueeze(1)).squeeze(1)
        return reduced(torch.where(counted, losses, 0.0).contiguous(), reduction, weights.sum())

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        labels, weight = ctx.saved_tensors
        counted, classes, weights = picks(labels, weight, ctx.ignore_index, dloss.dtype)
        pull = torch.where(counted, weights * unreduced(dloss, ctx.reduction, weights.sum()), 0.0)
        dx = zeros_for(ctx.shape, pull, classes).scatter_add_(1, classes.unsqueeze(1), -pull.unsqueeze(1))
        return dx, None, None, None, None


class CrossEntropyFunction(Function):
    """loss = -sum(q log(softmax(x))), where q is the one-hot label, smoothed towards uniform and times the class weights.

    The log undoes the softmax's Jacobian, which leaves dx = softmax(x) sum(q) - q. Without weights that is the
    prediction minus the target. Saves x and the labels.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        labels: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        smoothing: float,
        reduction: str,
    ) -> Tensor:
        ctx.save_for_backward(x, labels, weight)
        ctx.ignore_index, ctx.smoothing, ctx.reduction = ignore_index, smoothing, reduction
        counted, classes, weights = picks(labels, weight, ignore_index, x.dtype)
        peak, total = peak_and_total(x, 1)
        losses = -weights * shifted(x.gather(1, classes.unsqueeze(1)), peak, total.log()).squeeze(1)
        if smoothing:
            uniform = -(shifted(x, peak, total.log()) * per_class(weight, x)).mean(1)
            losses = (1 - smoothing) * losses + smoothing * uniform
        return reduced(torch.where(counted, losses, 0.0).contiguous(), reduction, weights.sum())

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, weight = ctx.saved_tensors
        counted, classes, weights = picks(labels, weight, ctx.ignore_index, x.dtype)
        dlosses = torch.where(counted, unreduced(dloss, ctx.reduction, weights.sum()), 0.0).unsqueeze(1)
        q_label = dlosses * weights.unsqueeze(1) * (1 - ctx.smoothing)
        peak, total = peak_and_total(x, 1)
        if ctx.smoothing:
            q_uniform = per_class(weight, x) * (ctx.smoothing / x.shape[1])
            dx = shifted_exp(x, peak, (q_label + dlosses * q_uniform.sum()) / total) - dlosses * q_uniform
        else:
            dx = shifted_exp(x, peak, q_label / total)
        return dx.scatter_add_(1, classes.unsqueeze(1), -q_label), None, None, None, None, None


class SoftCrossEntropyFunction(Function):
    """Cross-entropy with a probability for every class as its target, which also gets a gradient.

    With q the smoothed and weighted target, dx = softmax(x) sum(q) - q and dq = -log(softmax(x)). Saves x and target.
    """

    needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, reduction: str
    ) -> Tensor:
        ctx.save_for_backward(x, target, weight)
        ctx.smoothing, ctx.reduction = smoothing, reduction
        q = per_class(weight, x) * ((1 - smoothing) * target + smoothing / x.shape[1])
        return reduced(-(q * log_probabilities(x, 1)).sum(1), reduction)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight = ctx.saved_tensors
        needs_dx, needs_dtarget = ctx.needs_input_grad[:2]
        dlosses = unreduced(dloss, ctx.reduction, x.numel() // x.shape[1])
        weights = per_class(weight, x) * (dlosses.unsqueeze(1) if dlosses.dim() else dlosses)
        q = weights * ((1 - ctx.smoothing) * target + ctx.smoothing / x.shape[1])
        log_p = log_probabilities(x, 1)
        dx = log_p.exp() * q.sum(1, keepdim=True) - q if needs_dx else None
        return dx, -(1 - ctx.smoothing) * weights * log_p if needs_dtarget else None, None, None, None


def valid_options(x: Tensor, weight: Tensor | None, reduction: str) -> bool:
    if x.dim() == 0 or reduction not in REDUCTIONS or not alike(x, weight):
        return False
    return weight is None or (weight.shape == (x.shape[min(1, x.dim() - 1)],) and not weight.requires_grad)


def valid_labels(x: Tensor, labels: Tensor, ignore_index: int) -> bool:
    if labels.dtype is not torch.int64 or labels.device != x.device or labels.shape != (x.shape[0], *x.shape[2:]):
        return False
    return is_integer(ignore_index) and within(labels * (labels != ignore_index), 0, x.shape[1] - 1)


def _batched(op: type[Function], x: Tensor, target: Tensor, *options: object) -> Tensor:
    """One sample on its own runs as a batch of one."""
    if x.dim() > 1:
        return apply(op, x, target, *options)
    return apply(op, x.unsqueeze(0), target.unsqueeze(0), *options).squeeze(0)


def _with_labels(
    op: type[Function], x: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, *options: object
) -> Tensor:
    pair = (x, labels) if x.dim() > 1 else (x.unsqueeze(0), labels.unsqueeze(0))
    return (
        _batched(op, x, labels, weight, ignore_index, *options) if valid_labels(*pair, ignore_index) else NotImplemented
    )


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
    return _with_labels(NLLFunction, input, target, weight, ignore_index, reduction)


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
    if target.shape != input.shape:
        return _with_labels(CrossEntropyFunction, input, target, weight, ignore_index, label_smoothing, reduction)
    if not alike(input, target) or ignore_index >= 0:
        return NotImplemented
    return _batched(SoftCrossEntropyFunction, input, target, weight, label_smoothing, reduction)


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

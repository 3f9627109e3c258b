"""Losses over classes, and over yes-or-no targets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Function, apply, twin, widen
from torch_backprop.core.application import apply_or_stand_in
from torch_backprop.core.twins import autocasting, with_autocast
from torch_backprop.layers.linear import rows
from torch_backprop.losses.binary import BCEFunction, BCEWithLogitsFunction
from torch_backprop.losses.classification import CrossEntropyFunction, NLLFunction, Options, SoftCrossEntropyFunction
from torch_backprop.losses.linear_cross_entropy import LinearCrossEntropyFunction
from torch_backprop.losses.reduction import reduce_losses
from torch_backprop.twins.arguments import alike, expands_to, is_integer, within
from torch_backprop.twins.arithmetic import multiply
from torch_backprop.twins.losses.arguments import REDUCTIONS, broadcast_and_promote, legacy_reduction, like_input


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
    return apply_or_stand_in(op, x, target, weight, options) if valid else NotImplemented


@twin(F.nll_loss, NLLFunction, nn.NLLLoss, autocast=Autocast.FLOAT32)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if not valid_options(input, weight, reduction):
        return NotImplemented
    options = Options(ignore_index, 0.0, reduction)
    return NotImplemented if target.is_floating_point() else _batched(NLLFunction, input, target, weight, options)


@twin(F.cross_entropy, CrossEntropyFunction, nn.CrossEntropyLoss, autocast=Autocast.FLOAT32)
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
    reduction = legacy_reduction(size_average, reduce, reduction)
    if not (valid_options(input, weight, reduction) and 0 <= label_smoothing <= 1):
        return NotImplemented
    options = Options(ignore_index, label_smoothing, reduction)
    if target.shape != input.shape:
        return _batched(CrossEntropyFunction, input, target, weight, options)
    if not alike(input, target) or ignore_index >= 0:
        return NotImplemented
    return _batched(SoftCrossEntropyFunction, input, target, weight, options)


_FUSED_MODULE = [nn.LinearCrossEntropyLoss] if hasattr(nn, "LinearCrossEntropyLoss") else []


def _in_two_steps(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Any = None,
    ignore_index: Any = None,
    options: Any = None,
    **settings: Any,
) -> Tensor:
    """Stands as the stock function where PyTorch has none."""
    logits = F.linear(input, rows(linear_weight), None if linear_bias is None else linear_bias.flatten())
    logits = logits.unflatten(-1, linear_weight.shape[:-1])
    return F.cross_entropy(logits, target, ignore_index=-100 if ignore_index is None else ignore_index, **settings)


@twin(getattr(F, "linear_cross_entropy", _in_two_steps), LinearCrossEntropyFunction, *_FUSED_MODULE, autocast=None)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`options` tunes PyTorch's own chunking, and has no effect here."""
    x, table, bias, batched = input, linear_weight, linear_bias, input.dim() == 2
    if not (input.dim() in (1, 2) and table.dim() >= 2 and (batched or table.dim() == 2) and table.numel()):
        return NotImplemented
    x, target = (x, target) if batched else (x.unsqueeze(0), target.unsqueeze(0))
    if (
        x.shape[1] != table.shape[-1]
        or (bias is not None and bias.shape != table.shape[:-1])
        or not 0 <= label_smoothing <= 1
    ):
        return NotImplemented
    logits = table.new_empty(()).expand(len(x), *table.shape[:-1])  # only its shape is looked at
    settings = Options(-100 if ignore_index is None else ignore_index, label_smoothing, reduction)
    soft = target.shape == logits.shape
    if not (
        ignore_index is None and target.is_floating_point()
        if soft
        else valid_labels(logits, target, settings.ignore_index)
    ):
        return NotImplemented
    if not valid_options(logits, weight, reduction):
        return NotImplemented

    def fused(x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        return (
            apply(LinearCrossEntropyFunction, x, table, bias, target, widen(weight), settings)
            if alike(x, table, bias)
            else NotImplemented
        )

    loss = with_autocast(Autocast.LOWER, fused, x, x, table, bias)
    if loss is NotImplemented:
        return loss
    loss = loss if autocasting(x) else loss.to(x.dtype)
    return loss if batched else loss.squeeze(0)


def _valid(x: Tensor, target: Tensor, reduction: str, *weights: Tensor | None) -> bool:
    for weight in weights:
        if weight is not None and (weight.requires_grad or not expands_to(weight, x)):
            return False
    return reduction in REDUCTIONS and alike(x, target) and x.shape == target.shape


@twin(
    F.binary_cross_entropy,
    BCEFunction,
    nn.BCELoss,
    autocast=Autocast.REFUSED_OFF_CPU.where_listed("binary_cross_entropy"),
)
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if not _valid(input, target, reduction, weight) or not (within(input, 0, 1) and within(target, 0, 1)):
        return NotImplemented
    weight = None if weight is None else weight.to(input.dtype)
    return like_input(apply(BCEFunction, input, target, weight, reduction), input)


@twin(F.binary_cross_entropy_with_logits, BCEWithLogitsFunction, nn.BCEWithLogitsLoss, autocast=Autocast.FLOAT32)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if not _valid(input, target, reduction, weight, pos_weight):
        return NotImplemented
    weights = [None if each is None else each.to(input.dtype) for each in (weight, pos_weight)]
    return apply(BCEWithLogitsFunction, input, target, *weights, reduction)


@twin(F.multilabel_soft_margin_loss, BCEWithLogitsFunction, nn.MultiLabelSoftMarginLoss)
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Binary cross-entropy with logits, averaged over each sample's labels."""
    reduction = legacy_reduction(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or not input.dim() or target.shape != input.shape:
        return NotImplemented
    x = input if input.requires_grad or not target.requires_grad else input.clone()  # PyTorch then lets it be edited
    losses = apply(BCEWithLogitsFunction, *broadcast_and_promote(x, target), None, None, "none")
    return reduce_losses((losses if weight is None else multiply(losses, weight)).mean(-1), reduction)

"""A linear layer and cross-entropy in one, a few rows at a time, so that the logits never all exist.

x is (N, features), and `table` is the linear layer's weight, (C, *space, features).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, autocasting, twin, widen, with_autocast
from torch_backprop.layers.arguments import alike
from torch_backprop.layers.linear import product, rows
from torch_backprop.losses.classification import (
    Options,
    label_loss,
    label_loss_backward,
    picks,
    soft_losses,
    soft_losses_backward,
    valid_labels,
    valid_options,
)
from torch_backprop.losses.reduction import reduced, unreduced

# How many logits exist at once, unless that would leave too few rows for an efficient product.
LOGITS_ON_CPU, LOGITS_ELSEWHERE, FEWEST_ROWS = 1 << 21, 1 << 25, 128


def pieces(x: Tensor, table: Tensor) -> list[slice]:
    height = max((LOGITS_ON_CPU if x.is_cpu else LOGITS_ELSEWHERE) // len(rows(table)), FEWEST_ROWS)
    return [slice(top, top + height) for top in range(0, len(x), height)]


def logits_of(x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    return widen(product(x, rows(table).T, None if bias is None else bias.reshape(-1))).view(-1, *table.shape[:-1])


def divisor(target: Tensor, weight: Tensor | None, options: Options) -> Tensor | int:
    if target.is_floating_point():
        return target.numel() // target.shape[1]
    return picks(target, weight, options.ignore_index, torch.int64)[2].sum()


def each_alone(options: Options) -> Options:
    return Options(options.ignore_index, options.smoothing, "none")


class LinearCrossEntropyFunction(Function):
    """loss = cross_entropy(x table' + bias, target).

    Backward makes each piece's logits again, gets their gradient from cross-entropy, and passes it through the linear
    layer. Saves only its inputs.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, table: Tensor, bias: Any, target: Tensor, weight: Any, options: Options
    ) -> Tensor:
        ctx.save_for_backward(x, table, bias, target, weight)
        ctx.options = options
        losses_of = soft_losses if target.is_floating_point() else label_loss
        losses = [
            losses_of(logits_of(x[piece], table, bias), widen(target[piece]), weight, each_alone(options))
            for piece in pieces(x, table)
        ]
        return reduced(torch.cat(losses), options.reduction, divisor(target, weight, options))

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, table, bias, target, weight = ctx.saved_tensors
        needs_dx, needs_dtable, needs_dbias, needs_dtarget = ctx.needs_input_grad[:4]
        dlosses = unreduced(dloss, ctx.options.reduction, divisor(target, weight, ctx.options))
        dx: list[Tensor] = []
        dtarget: list[Any] = []
        dtable: Any = 0
        dbias: Any = 0
        for piece in pieces(x, table):
            dpiece = dlosses.narrow(0, piece.start, len(x[piece])) if dlosses.dim() else dlosses
            arguments = dpiece, logits_of(x[piece], table, bias), widen(target[piece]), weight, each_alone(ctx.options)
            if target.is_floating_point():
                dlogits, dtarget_piece = soft_losses_backward(*arguments, needs_dtarget)
                dtarget.append(dtarget_piece)
            else:
                dlogits = label_loss_backward(*arguments)
            dlogits = dlogits.reshape(len(dlogits), -1)
            if needs_dx:
                dx.append(product(dlogits.to(x.dtype), rows(table)))
            if needs_dtable:
                dtable = dtable + widen(product(dlogits.to(x.dtype).T, x[piece])).view(table.shape)
            if needs_dbias:
                dbias = dbias + dlogits.sum(0).view(bias.shape)
        return (
            torch.cat(dx) if needs_dx else None,
            dtable if needs_dtable else None,
            dbias if needs_dbias else None,
            torch.cat(dtarget) if needs_dtarget else None,
            None,
            None,
        )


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
    """What the twin is where PyTorch has none."""
    logits = F.linear(input, rows(linear_weight), None if linear_bias is None else linear_bias.flatten())
    logits = logits.unflatten(-1, linear_weight.shape[:-1])
    return F.cross_entropy(logits, target, ignore_index=-100 if ignore_index is None else ignore_index, **settings)


@twin(getattr(F, "linear_cross_entropy", _in_two_steps), autocast=None)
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


if hasattr(nn, "LinearCrossEntropyLoss"):

    class LinearCrossEntropyLoss(nn.LinearCrossEntropyLoss):
        def forward(self, input: Tensor, target: Tensor) -> Tensor:
            shape, bias = (self.num_classes, *self.out_features), self.linear.bias
            return linear_cross_entropy(
                input,
                self.linear.weight.reshape(*shape, -1),
                target,
                linear_bias=None if bias is None else bias.reshape(shape),
                weight=self.weight,
                reduction=self.reduction,
                ignore_index=self.ignore_index,
                label_smoothing=self.label_smoothing,
                options=self.options,
            )

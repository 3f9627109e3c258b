"""A linear layer and cross-entropy in one, a few rows at a time, so that the logits never all exist.

x is (N, features), and `table` is the linear layer's weight, (C, *space, features).
"""

from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, widen
from torch_backprop.layers.linear import product, rows
from torch_backprop.losses.classification import (
    Options,
    counted_labels,
    label_cross_entropy,
    label_cross_entropy_backward,
    soft_cross_entropy,
    soft_cross_entropy_backward,
)
from torch_backprop.losses.reduction import reduce_backward, reduce_losses

# How many logits exist at once, unless that would leave too few rows for an efficient product.
LOGITS_ON_CPU, LOGITS_ELSEWHERE, FEWEST_ROWS = 1 << 21, 1 << 25, 128


def row_blocks(x: Tensor, table: Tensor) -> list[slice]:
    height = max((LOGITS_ON_CPU if x.is_cpu else LOGITS_ELSEWHERE) // len(rows(table)), FEWEST_ROWS)
    return [slice(top, top + height) for top in range(0, len(x), height)]


def logits_of(x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    return widen(product(x, rows(table).T, None if bias is None else bias.reshape(-1))).view(-1, *table.shape[:-1])


def divisor(target: Tensor, weight: Tensor | None, options: Options) -> Tensor | int:
    if target.is_floating_point():
        return target.numel() // target.shape[1]
    return counted_labels(target, weight, options.ignore_index, torch.int64)[2].sum()


def without_reduction(options: Options) -> Options:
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
        losses_of = soft_cross_entropy if target.is_floating_point() else label_cross_entropy
        losses = [
            losses_of(logits_of(x[piece], table, bias), widen(target[piece]), weight, without_reduction(options))
            for piece in row_blocks(x, table)
        ]
        return reduce_losses(torch.cat(losses), options.reduction, divisor(target, weight, options))

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, table, bias, target, weight = ctx.saved_tensors
        needs_dx, needs_dtable, needs_dbias, needs_dtarget = ctx.needs_input_grad[:4]
        dlosses = reduce_backward(dloss, ctx.options.reduction, divisor(target, weight, ctx.options))
        dx: list[Tensor] = []
        dtarget: list[Any] = []
        dtable: Any = 0
        dbias: Any = 0
        for piece in row_blocks(x, table):
            dpiece = dlosses.narrow(0, piece.start, len(x[piece])) if dlosses.dim() else dlosses
            arguments = (
                dpiece,
                logits_of(x[piece], table, bias),
                widen(target[piece]),
                weight,
                without_reduction(ctx.options),
            )
            if target.is_floating_point():
                dlogits, dtarget_piece = soft_cross_entropy_backward(*arguments, needs_dtarget)
                dtarget.append(dtarget_piece)
            else:
                dlogits = label_cross_entropy_backward(*arguments)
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

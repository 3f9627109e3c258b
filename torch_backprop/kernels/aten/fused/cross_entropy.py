"""Cross-entropy and the negative log-likelihood, for one label in each row."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torch_backprop.core import Context, Function, apply, differentiating, private, widen
from torch_backprop.core.function import Kept
from torch_backprop.core.private import aten
from torch_backprop.kernels.aten.fused.graphs import Call, through_graph
from torch_backprop.kernels.stand_ins import named_after, stands_in
from torch_backprop.losses.classification import (
    CrossEntropyFunction,
    NLLFunction,
    Options,
    label_cross_entropy_backward,
)

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


class SavesLogits(Function):
    """PyTorch's op saves the log-probabilities instead, so a program may edit the logits."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.kept_by_stock = staticmethod(lambda *_: (Kept.LARGE_COPY,))


def formula_gradient(dloss: Tensor, x: Tensor, labels: Tensor, weight: Any, options: Options) -> Tensor:
    """For second derivatives."""
    return label_cross_entropy_backward(widen(dloss), widen(x), labels, widen(weight), options)


@named_after(CrossEntropyFunction)
class CrossEntropy(SavesLogits):
    @staticmethod
    def forward(ctx: Context, x: Tensor, labels: Tensor, weight: Any, options: Options) -> Tensor:
        ctx.options, ctx.settings = options, (_REDUCTIONS[options.reduction], options.ignore_index)
        loss, total_weight = aten("nll_loss_forward")(x.log_softmax(1), labels, weight, *ctx.settings)
        ctx.save_for_backward(x, labels, weight, total_weight)
        return loss

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, weight, total_weight = ctx.saved_tensors
        if differentiating() or not private.has_values(dloss):
            return formula_gradient(dloss, x, labels, weight, ctx.options), None, None, None
        minus_q = aten("nll_loss_backward")(dloss, x, labels, weight, *ctx.settings, total_weight)
        return minus_q.addcmul_(x.softmax(1), minus_q.sum(1, keepdim=True), value=-1), None, None, None


@stands_in(CrossEntropyFunction, reaches=(Options,))
def cross_entropy(own: Any, x: Tensor, labels: Tensor, weight: Any, options: Options) -> Tensor:
    return apply(CrossEntropy, x, labels, weight, options) if x.dim() == 2 and not options.smoothing else NotImplemented


@stands_in(NLLFunction, reaches=(Options,))
def nll(own: Any, x: Tensor, labels: Tensor, weight: Any, options: Options) -> Tensor:
    def stock(x: Tensor, labels: Tensor, weight: Any) -> Tensor:
        return F.nll_loss(x, labels, weight, ignore_index=options.ignore_index, reduction=options.reduction)

    call = Call(stock, lambda *tensors: own(*tensors, options))
    return through_graph(NLLFunction, call, x, labels, weight) if x.dim() == 2 else NotImplemented

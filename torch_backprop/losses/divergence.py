"""The Kullback-Leibler divergence from a predicted distribution, given as log-probabilities, to a target."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise
from torch_backprop.losses.reduction import reduce_backward, reduce_formula


@pointwise
def divergence(x: Tensor, p: Tensor) -> Tensor:
    return p * (torch.log(torch.where(p == 0, 1.0, p)) - x)


@pointwise
def divergence_from_logs(x: Tensor, log_p: Tensor) -> Tensor:
    return torch.exp(log_p) * (log_p - x)


class KLDivFunction(Function):
    """loss = p (log(p) - x), where p is the target, or exp(target) if `log_target`. 0 log(0) counts as 0.

    dx = -p and dp = log(p) + 1 - x. Saves the target, and x only for the target's gradient.
    """

    needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor, log_target: bool, reduction: str) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, target)
        ctx.log_target, ctx.reduction = log_target, reduction
        return reduce_formula(divergence_from_logs if log_target else divergence, reduction, x, target, leader=1)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, target = ctx.saved_tensors
        needs_dx, needs_dtarget, _, _ = ctx.needs_input_grad
        dlosses, dtarget = reduce_backward(dloss, ctx.reduction, target.numel()), None
        p = target.exp() if ctx.log_target else target
        if needs_dtarget:  # p / p is the 1, and makes it NaN at p = 0, as in PyTorch
            dtarget = dlosses * (p * (target + 1 - x) if ctx.log_target else p.log() + p / p - x)
        return p * -dlosses if needs_dx else None, dtarget, None, None

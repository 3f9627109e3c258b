"""Losses on differences, likelihoods and divergences."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Function, apply, private, twin
from torch_backprop.core.twins import with_autocast
from torch_backprop.losses.divergence import KLDivFunction
from torch_backprop.losses.likelihood import GaussianNLLFunction, PoissonNLLFunction
from torch_backprop.losses.reduction import reduce_losses
from torch_backprop.losses.regression import HuberFunction, L1Function, MSEFunction
from torch_backprop.twins.arguments import within
from torch_backprop.twins.arithmetic import add, multiply
from torch_backprop.twins.losses.arguments import REDUCTIONS, broadcast_and_promote, legacy_reduction, like_input


def _loss(op: type[Function], x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, *options: float) -> Any:
    if reduction not in REDUCTIONS or (weight is not None and weight.shape != x.shape) or not target.numel():
        return NotImplemented
    if x.shape != target.shape:  # nearly always a mistake
        warnings.warn(
            f"Using a target size ({target.shape}) that is different to the input size ({x.shape}). "
            "This will likely lead to incorrect results due to broadcasting. Please ensure they have the same size.",
            stacklevel=4,
        )
    if weight is None:
        return with_autocast(Autocast.FLOAT32, apply, x, op, *broadcast_and_promote(x, target), *options, reduction)
    if op is MSEFunction:  # as in PyTorch, only the difference is saved, so x may be edited afterwards
        x, target = add(x, target, alpha=-1), target.new_zeros(())
    losses = multiply(apply(op, *broadcast_and_promote(x, target), *options, "none"), weight)
    return reduce_losses(
        losses, reduction, None if options else weight.sum()
    )  # Huber's mean ignores the weights' total


@twin(F.mse_loss, MSEFunction, nn.MSELoss, autocast=None)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _loss(MSEFunction, input, target, weight, legacy_reduction(size_average, reduce, reduction))


@twin(F.l1_loss, L1Function, nn.L1Loss, autocast=None)
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _loss(L1Function, input, target, weight, legacy_reduction(size_average, reduce, reduction))


@twin(F.smooth_l1_loss, HuberFunction, nn.SmoothL1Loss, autocast=None)
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if beta == 0:
        return _loss(L1Function, input, target, None, reduction)
    return _loss(HuberFunction, input, target, None, reduction, float(beta), 1 / beta) if beta > 0 else NotImplemented


@twin(F.huber_loss, HuberFunction, nn.HuberLoss, autocast=Autocast.FLOAT32)
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    wider = target.is_floating_point() and target.itemsize > input.itemsize  # PyTorch does not promote this result
    if not delta > 0 or (wider and (target.dtype is torch.float64 or not private.autocast_active())):
        return NotImplemented
    return like_input(_loss(HuberFunction, input, target, weight, reduction, float(delta), 1.0), input)


@twin(F.poisson_nll_loss, PoissonNLLFunction, nn.PoissonNLLLoss, autocast=Autocast.FLOAT32)
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if reduction not in REDUCTIONS or not target.numel():
        return NotImplemented
    return apply(PoissonNLLFunction, *broadcast_and_promote(input, target), log_input, full, float(eps), reduction)


@twin(F.gaussian_nll_loss, GaussianNLLFunction, nn.GaussianNLLLoss)
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    variance = input.new_full((), var).expand(input.shape) if isinstance(var, float) else var
    if not isinstance(variance, Tensor) or reduction not in REDUCTIONS or not within(variance, 0, math.inf):
        return NotImplemented
    if variance.shape == input.shape[:-1] and input.dim():  # one variance for each sample
        variance = variance.unsqueeze(-1)
    if variance.dim() != input.dim() or [
        size for size, full in zip(variance.shape, input.shape, strict=True) if size != full
    ] not in ([], [1]):
        return NotImplemented
    return apply(GaussianNLLFunction, *broadcast_and_promote(input, target, variance), full, float(eps), reduction)


@twin(F.kl_div, KLDivFunction, nn.KLDivLoss, autocast=Autocast.FLOAT32)
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    reduction = legacy_reduction(size_average, reduce, reduction)
    if reduction not in (*REDUCTIONS, "batchmean") or not target.is_floating_point():
        return NotImplemented
    if reduction == "mean" and size_average is None and reduce is None:
        warnings.warn("reduction 'mean' divides by every element; 'batchmean' gives the KL divergence.", stacklevel=3)
    loss = apply(
        KLDivFunction,
        *broadcast_and_promote(input, target),
        log_target,
        "sum" if reduction == "batchmean" else reduction,
    )
    return loss / input.shape[0] if reduction == "batchmean" and input.dim() else loss

"""Normalisation. x is (N, C, *space)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import (
    Context,
    Function,
    apply,
    differentiating,
    in_its_format,
    private,
    twin,
    widen,
    without_history,
)
from torch_backprop.kernels import pointwise
from torch_backprop.layers.arguments import alike
from torch_backprop.layers.sums import all_but_channels, itself


@pointwise
def squared_deviation(x: Tensor, mean: Tensor) -> Tensor:
    return (x - mean) * (x - mean)


@pointwise
def times_deviation(dy: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    return dy * (x - mean)


@pointwise
def normalized(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | float) -> Tensor:
    return (x - mean) * scale + bias


@pointwise
def scaled(dy: Tensor, scale: Tensor) -> Tensor:
    return dy * scale


@pointwise
def normalized_backward(dy: Tensor, x: Tensor, mean: Tensor, scale: Tensor, mean_dy: Tensor, slope: Tensor) -> Tensor:
    return (dy - mean_dy - (x - mean) * slope) * scale


def moments(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Mean and variance. Two passes, because mean(x^2) - mean(x)^2 cancels badly."""
    n = math.prod([x.shape[dim] for dim in dims])
    mean = itself.sum(x, dims=dims) / n
    return mean, squared_deviation.sum(x, mean, dims=dims) / n


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(1, -1, *[1] * (x.dim() - 2))


class BatchNormFunction(Function):
    """y = weight z + bias, where z = (x - mean) rstd and rstd = 1 / sqrt(variance + eps), for each channel.

    dbias = sum(dy) and dweight = sum(dy z). With running statistics, dx = weight rstd dy. With the batch's own, moving
    one x also moves the mean and the variance, which takes out of dy its mean and its component along z:

        dx = weight rstd (dy - mean(dy) - z mean(dy z))

    Saves x and the statistics, from which z is rebuilt. A frozen layer on running statistics does not need x.
    """

    replayable = needs_float32 = True

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        rstd: Tensor,
        eps: float | None,
    ) -> Tensor:
        """`eps` is None unless the statistics are those of x."""
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_dweight or (needs_dx and eps is not None) else None, weight, mean, rstd)
        ctx.eps = eps
        scale = rstd if weight is None else rstd * per_channel(weight, x)
        return normalized(in_its_format(x), mean, scale, 0.0 if bias is None else per_channel(bias, x))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        dims, n = all_but_channels(dy), dy.numel() // dy.shape[1]
        through_statistics = needs_dx and ctx.eps is not None
        if ctx.eps is not None and x is not None and differentiating():
            mean, variance = moments(x, dims)
            rstd = (variance + ctx.eps).rsqrt()

        sum_dy = itself.sum(dy, dims=dims) if needs_dbias or through_statistics else None
        sum_dy_z = times_deviation.sum(dy, x, mean, dims=dims) * rstd if x is not None else None
        scale = rstd if weight is None else rstd * per_channel(weight, dy)
        if through_statistics:
            dx = normalized_backward(dy, x, mean, scale, sum_dy / n, sum_dy_z * rstd / n)
        else:
            dx = scaled(dy, scale) if needs_dx else None
        dweight = sum_dy_z.reshape(-1) if needs_dweight else None
        return dx, dweight, sum_dy.reshape(-1) if needs_dbias else None, None, None, None


@twin(F.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x, given = input, [each for each in (running_mean, running_var, weight, bias) if each is not None]
    if x.dim() < 2 or any(each.shape != x.shape[1:2] for each in given) or not eps > 0:
        return NotImplemented
    if given and not (
        alike(given[0], *given)
        and given[0].dtype in (x.dtype, torch.promote_types(x.dtype, torch.float32))
        and given[0].device == x.device
    ):
        return NotImplemented
    running = [each for each in (running_mean, running_var) if each is not None]
    n = x.numel() // x.shape[1]
    if len(running) == 1 or any(each.requires_grad for each in running) or (n == 1 if training else not running):
        return NotImplemented

    if training:
        mean, variance = moments(widen(without_history(x)), all_but_channels(x))
        for average, latest in zip(running, (mean, variance * (n / (n - 1))), strict=False):
            average.copy_((1 - momentum) * average + momentum * latest.detach().reshape(-1))
    else:
        # Copied, because a later training step moves the buffers while this graph may still be waiting.
        mean, variance = (per_channel(widen(each).clone(), x) for each in running)
    return apply(BatchNormFunction, x, weight, bias, mean, (variance + eps).rsqrt(), eps if training else None)


def _forward(norm: Any, x: Tensor) -> Tensor:
    private.check_input_dim(norm, x)
    momentum = norm.momentum
    if norm.training and norm.track_running_stats and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if momentum is None:  # a plain average of all batches so far
            momentum = 1 / float(norm.num_batches_tracked)
    tracking = norm.track_running_stats or not norm.training
    running = (norm.running_mean, norm.running_var) if tracking else (None, None)
    from_batch = norm.training or (norm.running_mean is None and norm.running_var is None)
    return batch_norm(x, *running, norm.weight, norm.bias, from_batch, 0.0 if momentum is None else momentum, norm.eps)


class BatchNorm1d(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)


class BatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)


class BatchNorm3d(nn.BatchNorm3d):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)

"""BatchNorm, InstanceNorm, GroupNorm, LayerNorm and RMSNorm. They differ only in which elements share statistics.

    y = weight z + bias, where z = (x - mean) rstd and rstd = 1 / sqrt(variance + eps)

So dbias = sum(dy), dweight = sum(dy z), and dz = weight dy. With running statistics, dx = rstd dz. With x's own, moving
one element also moves the mean and the variance, which takes out of dz its mean and its component along z:

    dx = rstd (dz - mean(dz) - z mean(dz z))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, differentiating, formula, pointwise
from torch_backprop.layers.arithmetic import sum_over


@pointwise
def normalize_forward(x: Tensor, mean: Any, rstd: Tensor, weight: Any, bias: Any) -> Tensor:
    return (x - mean) * rstd * weight + bias


@formula
def normalize_backward(
    dy: Tensor, x: Any, weight: Any, mean: Any, rstd: Tensor, scheme: Scheme, needs: tuple[bool, ...]
) -> tuple[Any, ...]:
    needs_dx, needs_dweight, needs_dbias = needs
    z: Any = None if x is None else (x - mean if scheme.centred else x) * rstd
    dx: Any = None
    if needs_dx:
        dz = dy.to(rstd.dtype) * scheme.broadcast(weight, dy, 1.0)
        if scheme.own_statistics:
            dz = dz - (scheme.average(dz) if scheme.centred else 0.0) - z * scheme.average(dz * z)
        dx = (rstd * dz).to(dy.dtype)
    dweight = sum_over(dy * z, scheme.shared) if needs_dweight else None
    return dx, dweight, sum_over(dy, scheme.shared) if needs_dbias else None


@formula
def moments(x: Tensor, scheme: Scheme) -> tuple[Any, Tensor]:
    """The mean and the variance. Two passes, because mean(x^2) - mean(x)^2 cancels badly."""
    mean = scheme.average(x) if scheme.centred else None
    deviation = x.to(at_least_float32(x)) if mean is None else x - mean
    return mean, scheme.average(deviation * deviation)


@formula
def statistics(
    x: Tensor, scheme: Scheme, running_mean: Any, running_variance: Any, momentum: float
) -> tuple[Any, Tensor]:
    """The mean, if there is one, and rstd. Running averages, if given, move towards them."""
    mean, variance = moments(x, scheme)
    if running_mean is not None:
        n = math.prod([x.shape[dim] for dim in scheme.dims])
        update_average(running_mean, mean, momentum)
        update_average(running_variance, variance * (n / (n - 1)), momentum)
    return mean, (variance + scheme.eps).rsqrt()


class NormFunction(Function):
    """y = weight (x - mean) rstd + bias. The statistics come in as arguments, and dx includes the path through them.

    Saves x and the statistics, from which z is rebuilt. A frozen layer on running statistics does not need x.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Any, bias: Any, mean: Any, rstd: Tensor, scheme: Scheme) -> Tensor:
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        needs_x = needs_dweight or (needs_dx and scheme.own_statistics)
        ctx.save_for_backward(x if needs_x else None, weight, mean, rstd)
        ctx.scheme = scheme
        weight, bias = scheme.broadcast(weight, x, 1.0), scheme.broadcast(bias, x, 0.0)
        return normalize_forward(x, mean if scheme.centred else 0.0, rstd, weight, bias)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        if x is not None and ctx.scheme.own_statistics and differentiating():
            mean, rstd = statistics(x, ctx.scheme, None, None, 0.0)
        weight = None if weight is None else weight.to(rstd.dtype)
        return *normalize_backward(dy, x, weight, mean, rstd, ctx.scheme, ctx.needs_input_grad[:3]), None, None, None


class BatchNormFunction(NormFunction):
    """For x of shape (N, C, *space), statistics for each channel, over the batch and all pixels. Saves as Norm does."""

    family = "batchnorm"


class InstanceNormFunction(NormFunction):
    """Statistics for each channel of each sample, over its pixels. Saves as Norm does."""

    family = "instancenorm"


class GroupNormFunction(NormFunction):
    """Statistics for each group of channels of each sample, over those channels' pixels. Saves as Norm does."""

    family = "groupnorm"


class LayerNormFunction(NormFunction):
    """Statistics over the last dimensions, along which the weight varies too. Saves as Norm does."""

    family = "layernorm"


class RMSNormFunction(NormFunction):
    """LayerNorm with the mean taken as 0, so the mean(dz) term drops out. Saves x and rstd."""

    family = "rmsnorm"


class Scheme(NamedTuple):
    """Which elements share their statistics, and which their weight."""

    dims: tuple[int, ...]  # statistics are taken along these,
    shared: tuple[int, ...]  # and one weight serves all along these
    eps: float
    channels: int = 1  # how many neighbouring channels also share statistics
    centred: bool = True
    own_statistics: bool = True  # False for running averages, which do not depend on x

    def average(self, values: Tensor) -> Tensor:
        """The mean of each set of elements that share statistics."""
        return self.means_from(sum_over(values, self.dims, keepdim=True), values.shape)

    def means_from(self, sums: Tensor, shape: Sequence[int]) -> Tensor:
        if self.channels > 1:
            groups = sums.reshape(sums.shape[0], -1, self.channels)
            sums = groups.sum(2, keepdim=True).expand(groups.shape).reshape(sums.shape)
        return sums / (self.channels * math.prod([shape[dim] for dim in self.dims]))

    def broadcast(self, parameter: Tensor | None, x: Tensor, default: float) -> Any:
        """A weight or a bias, in a shape that broadcasts to x."""
        if parameter is None:
            return default
        is_last = len(self.shared) + parameter.dim() == x.dim() and x.dim() - 1 not in self.shared
        return parameter if is_last else parameter.reshape(self.parameter_shape(x))

    def parameter_shape(self, x: Tensor) -> tuple[int, ...]:
        return tuple([1 if dim in self.shared else size for dim, size in enumerate(x.shape)])


def at_least_float32(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def update_average(average: Tensor, latest: Tensor, momentum: float) -> None:
    latest = latest.mean(0) if len(latest) > 1 else latest  # InstanceNorm has statistics for each sample
    average.copy_(torch.lerp(average.to(latest.dtype), latest.detach().reshape(-1), momentum))


@formula
def running_statistics(mean: Tensor, variance: Tensor, shape: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor]:
    """Copies, because a later training step moves the buffers while this graph may still be waiting."""
    dtype = at_least_float32(mean)
    return mean.reshape(shape).to(dtype, copy=True), (variance.reshape(shape).to(dtype) + eps).rsqrt()

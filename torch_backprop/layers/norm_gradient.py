"""The mathematics that the norms share. They differ only in which elements they take statistics over."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, apply, destination, differentiating, widen, without_history
from torch_backprop.kernels import accelerated, pointwise
from torch_backprop.layers.sums import itself


class Scheme(NamedTuple):
    dims: tuple[int, ...]  # statistics are taken along these,
    shared: tuple[int, ...]  # and one weight serves all along these
    eps: float
    channels: int = 1  # how many neighbouring channels also pool their statistics
    centred: bool = True
    own_statistics: bool = True  # False for running averages, which do not depend on x

    def average(self, sums: Tensor, x: Tensor) -> Tensor:
        """From sums along `dims` to means over everything that is pooled."""
        if self.channels > 1:
            groups = sums.reshape(sums.shape[0], -1, self.channels)
            sums = groups.sum(2, keepdim=True).expand(groups.shape).reshape(sums.shape)
        return sums / (self.channels * math.prod([x.shape[dim] for dim in self.dims]))

    def aligned(self, parameter: Tensor | None, x: Tensor, default: float) -> Any:
        if parameter is None:
            return default
        if len(self.shared) + parameter.dim() == x.dim() and x.dim() - 1 not in self.shared:  # it broadcasts as it is
            return widen(parameter)
        return widen(parameter).reshape(self.parameter_shape(x))

    def parameter_shape(self, x: Tensor) -> tuple[int, ...]:
        return tuple([1 if dim in self.shared else size for dim, size in enumerate(x.shape)])


@pointwise
def squared_deviation(x: Tensor, mean: Tensor | float) -> Tensor:
    return (x - mean) * (x - mean)


def moments(x: Tensor, scheme: Scheme) -> tuple[Any, Tensor]:
    """Mean and variance. Two passes, because mean(x^2) - mean(x)^2 cancels badly."""
    mean = scheme.average(itself.sum(x, dims=scheme.dims), x) if scheme.centred else 0.0
    return mean, scheme.average(squared_deviation.sum(x, mean, dims=scheme.dims), x)


def move(average: Tensor, latest: Tensor, momentum: float) -> None:
    latest = latest.mean(0) if len(latest) > 1 else latest  # InstanceNorm has statistics for each sample
    average.copy_(torch.lerp(average.to(latest.dtype), latest.detach().reshape(-1), momentum))


@accelerated
def statistics(
    x: Tensor, scheme: Scheme, running_mean: Any, running_variance: Any, momentum: float
) -> tuple[Any, Tensor]:
    """The mean, if there is one, and rstd. Running averages, if given, move towards them."""
    mean, variance = moments(x, scheme)
    if running_mean is not None:
        n = math.prod([x.shape[dim] for dim in scheme.dims])
        move(running_mean, mean, momentum)
        move(running_variance, variance * (n / (n - 1)), momentum)
    return mean if scheme.centred else None, (variance + scheme.eps).rsqrt()


@accelerated
def running_statistics(mean: Tensor, variance: Tensor, shape: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor]:
    """Copies, because a later training step moves the buffers while this graph may still be waiting."""
    return widen(mean).reshape(shape).clone(), (widen(variance).reshape(shape) + eps).rsqrt()


@pointwise
def normalized(x: Tensor, mean: Tensor | float, rstd: Tensor, weight: Tensor | float, bias: Tensor | float) -> Tensor:
    return (x - mean) * rstd * weight + bias


@pointwise
def with_and_without_z(
    dy: Tensor, x: Tensor, mean: Tensor | float, rstd: Tensor, weight: Tensor | float
) -> tuple[Tensor, Tensor]:
    return dy * weight * (x - mean) * rstd, dy * weight


@pointwise
def through_statistics(
    dy: Tensor,
    x: Tensor,
    mean: Tensor | float,
    rstd: Tensor,
    weight: Tensor | float,
    mean_dz_z: Tensor,
    mean_dz: Tensor | float,
) -> Tensor:
    return rstd * (dy * weight - mean_dz - (x - mean) * rstd * mean_dz_z)


@pointwise
def rescaled(dy: Tensor, rstd: Tensor, weight: Tensor | float) -> Tensor:
    return dy * rstd * weight


@accelerated
def normalize_backward(
    dy: Tensor, x: Any, weight: Any, mean: Any, rstd: Tensor, scheme: Scheme, needs: tuple[bool, ...]
) -> tuple[Any, ...]:
    needs_dx, needs_dweight, needs_dbias = needs
    weight, mean = scheme.aligned(weight, dy, 1.0), mean if scheme.centred else 0.0
    dx: Any = None
    dweight: Any = None
    dbias: Any = None
    if needs_dweight:
        dweight, dbias = with_and_without_z.sum(dy, x, mean, rstd, 1.0, dims=scheme.shared, keepdim=False)
    elif needs_dbias:
        dbias = itself.sum(dy, dims=scheme.shared, keepdim=False)
    if needs_dx and scheme.own_statistics:
        sum_dz_z, sum_dz = with_and_without_z.sum(dy, x, mean, rstd, weight, dims=scheme.dims)
        mean_dz = scheme.average(sum_dz, x) if scheme.centred else 0.0
        dx = through_statistics(dy, x, mean, rstd, weight, scheme.average(sum_dz_z, x), mean_dz)
    elif needs_dx:
        dx = rescaled(dy, rstd, weight)
    return dx, dweight, dbias if needs_dbias else None


class NormFunction(Function):
    """y = weight z + bias, where z = (x - mean) rstd and rstd = 1 / sqrt(variance + eps).

    dbias = sum(dy), dweight = sum(dy z), and dz = weight dy. With running statistics, dx = rstd dz. With x's own,
    moving one element also moves the mean and the variance, which takes out of dz its mean and its component along z:

        dx = rstd (dz - mean(dz) - z mean(dz z))

    Saves x and the statistics, from which z is rebuilt. A frozen layer on running statistics does not need x.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Any, bias: Any, mean: Any, rstd: Tensor, scheme: Scheme) -> Tensor:
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        needs_x = needs_dweight or (needs_dx and scheme.own_statistics)
        ctx.save_for_backward(x if needs_x else None, weight, mean, rstd)
        ctx.scheme = scheme
        weight, bias = scheme.aligned(weight, x, 1.0), scheme.aligned(bias, x, 0.0)
        return normalized(x, mean if scheme.centred else 0.0, rstd, weight, bias, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        if x is not None and ctx.scheme.own_statistics and differentiating():
            mean, rstd = statistics(x, ctx.scheme, None, None, 0.0)
        gradients = normalize_backward(dy, x, widen(weight), mean, rstd, ctx.scheme, ctx.needs_input_grad[:3])
        return *gradients, None, None, None


def normalize_with(
    op: type[NormFunction],
    x: Tensor,
    weight: Any,
    bias: Any,
    scheme: Scheme,
    running: Any = (None, None),
    momentum: float = 0.0,
) -> Tensor:
    """The statistics are computed outside the Function, which stays pure, and whose replay is one pass."""
    if scheme.own_statistics:
        mean, rstd = statistics(without_history(x), scheme, running[0], running[1], momentum)
    else:
        mean, rstd = running_statistics(running[0], running[1], scheme.parameter_shape(x), scheme.eps)
    return apply(op, x, weight, bias, mean, rstd, scheme)

"""The mathematics that the norms share. They differ only in which elements they take statistics over."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from torch_backprop.core import Context, Function, apply, destination, differentiating, widen, without_history
from torch_backprop.kernels import pointwise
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
        return widen(parameter).reshape([1 if dim in self.shared else size for dim, size in enumerate(x.shape)])


@pointwise
def squared_deviation(x: Tensor, mean: Tensor | float) -> Tensor:
    return (x - mean) * (x - mean)


def moments(x: Tensor, scheme: Scheme) -> tuple[Any, Tensor]:
    """Mean and variance. Two passes, because mean(x^2) - mean(x)^2 cancels badly."""
    mean = scheme.average(itself.sum(x, dims=scheme.dims), x) if scheme.centred else 0.0
    return mean, scheme.average(squared_deviation.sum(x, mean, dims=scheme.dims), x)


@pointwise
def normalized(x: Tensor, mean: Tensor | float, rstd: Tensor, weight: Tensor | float, bias: Tensor | float) -> Tensor:
    return (x - mean) * rstd * weight + bias


@pointwise
def with_and_without_z(
    dy: Tensor, x: Tensor, mean: Tensor | float, rstd: Tensor, weight: Tensor | float
) -> tuple[Tensor, Tensor]:
    return dy * weight * (x - mean) * rstd, dy * weight


@pointwise
def normalized_backward(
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


class NormFunction(Function):
    """y = weight z + bias, where z = (x - mean) rstd and rstd = 1 / sqrt(variance + eps).

    dbias = sum(dy), dweight = sum(dy z), and dz = weight dy. With running statistics, dx = rstd dz. With x's own,
    moving one element also moves the mean and the variance, which takes out of dz its mean and its component along z:

        dx = rstd (dz - mean(dz) - z mean(dz z))

    Saves x and the statistics, from which z is rebuilt. A frozen layer on running statistics does not need x.
    """

    replayable = True

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, rstd: Tensor, scheme: Scheme
    ) -> Tensor:
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        needs_x = needs_dweight or (needs_dx and scheme.own_statistics)
        ctx.save_for_backward(x if needs_x else None, weight, mean if scheme.centred else None, rstd)
        ctx.scheme = scheme
        return normalized(
            x, mean, rstd, scheme.aligned(weight, x, 1.0), scheme.aligned(bias, x, 0.0), out=destination(ctx)
        )

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        scheme = ctx.scheme
        weight, mean = scheme.aligned(weight, dy, 1.0), mean if scheme.centred else 0.0
        if x is not None and scheme.own_statistics and differentiating():
            mean, variance = moments(x, scheme)
            rstd = (variance + scheme.eps).rsqrt()

        through_statistics = needs_dx and scheme.own_statistics
        dx: Any = None
        dweight: Any = None
        dbias: Any = None
        if through_statistics and all(dim in scheme.shared for dim in scheme.dims):
            # The weight is constant within each sum, so one pass over x serves all three gradients.
            dweight, dbias = with_and_without_z.sum(dy, x, mean, rstd, 1.0, dims=scheme.dims)
            sum_dz_z, sum_dz = dweight * weight, dbias * weight
            rest = tuple([dim for dim in scheme.shared if dim not in scheme.dims])
            dweight, dbias = (
                (dweight.sum(rest, keepdim=True), dbias.sum(rest, keepdim=True)) if rest else (dweight, dbias)
            )
        else:
            if needs_dweight:
                dweight, dbias = with_and_without_z.sum(dy, x, mean, rstd, 1.0, dims=scheme.shared)
            elif needs_dbias:
                dbias = itself.sum(dy, dims=scheme.shared)
            if through_statistics:
                sum_dz_z, sum_dz = with_and_without_z.sum(dy, x, mean, rstd, weight, dims=scheme.dims)

        if through_statistics:
            mean_dz = scheme.average(sum_dz, x) if scheme.centred else 0.0
            dx = normalized_backward(dy, x, mean, rstd, weight, scheme.average(sum_dz_z, x), mean_dz)
        elif needs_dx:
            dx = rescaled(dy, rstd, weight)
        shape = [size for dim, size in enumerate(dy.shape) if dim not in scheme.shared]
        return (
            dx,
            dweight.reshape(shape) if needs_dweight else None,
            dbias.reshape(shape) if needs_dbias else None,
            None,
            None,
            None,
        )


def normalize_with(
    op: type[NormFunction],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scheme: Scheme,
    statistics: Any = None,
) -> Tensor:
    """The mean and variance are computed outside the Function, so that a replay is one pass."""
    mean, variance = statistics or moments(without_history(x), scheme)
    return apply(op, x, weight, bias, mean, (variance + scheme.eps).rsqrt(), scheme)

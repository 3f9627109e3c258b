"""The norms as a few pointwise passes, none of which stores a temporary as large as x."""

from typing import Any

from torch import Tensor

from torch_backprop.core import pointwise
from torch_backprop.kernels import implements
from torch_backprop.layers.arithmetic import sum_over
from torch_backprop.layers.normalization import Scheme, moments, normalize_backward


@pointwise
def squared_deviation(x: Tensor, mean: Any) -> Tensor:
    return (x - mean) * (x - mean)


@implements(moments, least=1 << 10)
def moments_in_passes(x: Tensor, scheme: Scheme) -> tuple[Any, Tensor]:
    mean = scheme.average(x) if scheme.centred else None
    squares = squared_deviation.sum(x, 0.0 if mean is None else mean, dims=scheme.dims)
    return mean, scheme.means_from(squares, x.shape)


@pointwise
def dz_z_and_dz(dy: Tensor, x: Tensor, mean: Any, rstd: Tensor, weight: Any) -> tuple[Tensor, Tensor]:
    return dy * weight * (x - mean) * rstd, dy * weight


@pointwise
def dx_with_own_statistics(
    dy: Tensor, x: Tensor, mean: Any, rstd: Tensor, weight: Any, mean_dz_z: Tensor, mean_dz: Any
) -> Tensor:
    return rstd * (dy * weight - mean_dz - (x - mean) * rstd * mean_dz_z)


@pointwise
def dx_with_running_statistics(dy: Tensor, rstd: Tensor, weight: Any) -> Tensor:
    return dy * rstd * weight


@implements(normalize_backward, least=1 << 10)
def backward_in_passes(
    dy: Tensor, x: Any, weight: Any, mean: Any, rstd: Tensor, scheme: Scheme, needs: tuple[bool, ...]
) -> tuple[Any, ...]:
    needs_dx, needs_dweight, needs_dbias = needs
    weight, mean = scheme.broadcast(weight, dy, 1.0), mean if scheme.centred else 0.0
    dx = dweight = dbias = None
    if needs_dweight:
        dweight, dbias = dz_z_and_dz.sum(dy, x, mean, rstd, 1.0, dims=scheme.shared, keepdim=False)
    elif needs_dbias:
        dbias = sum_over(dy, scheme.shared)
    if needs_dx and scheme.own_statistics:
        sum_dz_z, sum_dz = dz_z_and_dz.sum(dy, x, mean, rstd, weight, dims=scheme.dims)
        mean_dz = scheme.means_from(sum_dz, x.shape) if scheme.centred else 0.0
        dx = dx_with_own_statistics(dy, x, mean, rstd, weight, scheme.means_from(sum_dz_z, x.shape), mean_dz)
    elif needs_dx:
        dx = dx_with_running_statistics(dy, rstd, weight)
    return dx, dweight, dbias if needs_dbias else None

"""The mean-and-variance norms, and the layers built on vector norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.core.application import stand_in
from torch_backprop.core.layout import in_its_format, is_channels_last
from torch_backprop.core.paths import without_history
from torch_backprop.core.twins import with_autocast
from torch_backprop.layers.arithmetic import all_but_channels
from torch_backprop.layers.normalization import (
    BatchNormFunction,
    GroupNormFunction,
    InstanceNormFunction,
    LayerNormFunction,
    NormFunction,
    RMSNormFunction,
    Scheme,
    running_statistics,
    statistics,
)
from torch_backprop.layers.vector_norms import DistanceFunction, LocalResponseNormFunction, NormalizeFunction
from torch_backprop.memory.snapshots import constant
from torch_backprop.twins.arguments import alike, is_dim, is_integer

_AS_BATCH_NORM = Autocast.FLOAT32_OFF_CPU.where_listed("batch_norm")
_AS_VECTOR_NORM = Autocast.FLOAT32_OFF_CPU.where_listed("norm.ScalarOpt_dim")


def normalize_with(
    op: type[NormFunction],
    x: Tensor,
    weight: Any,
    bias: Any,
    scheme: Scheme,
    running: Any = (None, None),
    momentum: float = 0.0,
) -> Tensor:
    return stand_in(op, _normalize, x, weight, bias, op, scheme, running, momentum)


def _normalize(
    x: Tensor, weight: Any, bias: Any, op: type[NormFunction], scheme: Scheme, running: Any, momentum: float
) -> Tensor:
    """The statistics are computed outside the Function, which stays pure, and whose replay is one pass."""
    if scheme.own_statistics:
        mean, rstd = statistics(without_history(x), scheme, running[0], running[1], momentum)
    else:
        mean, rstd = running_statistics(running[0], running[1], scheme.parameter_shape(x), scheme.eps)
    return apply(op, x, weight, bias, constant(mean), constant(rstd), scheme)


def _fit(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    """Half-precision inputs may come with float32 parameters."""
    dtype, device = None, x.device
    for each in parameters:
        if each is not None:
            if not (isinstance(each, Tensor) and each.shape == shape and each.device == device):
                return False
            dtype = dtype or each.dtype
            if each.dtype is not dtype:
                return False
    return dtype is None or dtype is x.dtype or (dtype is torch.float32 and x.dtype is not torch.float64)


def _with_running_averages(
    op: type[NormFunction], x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, momentum: float, scheme: Scheme
) -> Tensor:
    if not (_fit(x, x.shape[1:2], mean, variance, weight, bias) and scheme.eps > 0):
        return NotImplemented
    if (mean is None) != (variance is None) or (mean is not None and (mean.requires_grad or variance.requires_grad)):
        return NotImplemented
    if math.prod([x.shape[dim] for dim in scheme.dims]) == 1 if scheme.own_statistics else mean is None:
        return NotImplemented
    return normalize_with(op, x, weight, bias, scheme, (mean, variance), momentum)


@twin(F.batch_norm, BatchNormFunction, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, autocast=_AS_BATCH_NORM)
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
    if input.dim() < 2:
        return NotImplemented
    dims = all_but_channels(input)
    scheme = Scheme(dims, dims, eps, own_statistics=training)
    x = input if is_channels_last(input) else in_its_format(input)
    return _with_running_averages(BatchNormFunction, x, running_mean, running_var, weight, bias, momentum, scheme)


@twin(
    F.instance_norm,
    InstanceNormFunction,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    autocast=_AS_BATCH_NORM,
)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if input.dim() < 3 or (weight is None and not alike(input, bias)):
        return NotImplemented
    scheme = Scheme(tuple(range(2, input.dim())), all_but_channels(input), eps, own_statistics=use_input_stats)
    return _with_running_averages(
        InstanceNormFunction, input.contiguous(), running_mean, running_var, weight, bias, momentum, scheme
    )


@twin(F.group_norm, GroupNormFunction, nn.GroupNorm, autocast=Autocast.FLOAT32_OFF_CPU)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    if input.dim() < 2 or not (is_integer(num_groups) and num_groups > 0 and input.shape[1] % num_groups == 0):
        return NotImplemented
    if input.numel() == num_groups or not _fit(input, input.shape[1:2], weight, bias):
        return NotImplemented
    scheme = Scheme(tuple(range(2, input.dim())), all_but_channels(input), eps, channels=input.shape[1] // num_groups)
    return normalize_with(
        GroupNormFunction, in_its_format(input) if input.is_cpu else input.contiguous(), weight, bias, scheme
    )


def _over_last_dims(
    op: type[NormFunction], x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, centred: bool
) -> Tensor:
    if not (
        isinstance(shape, (tuple, list))
        and shape
        and x.shape[-len(shape) :] == tuple(shape)
        and _fit(x, tuple(shape), weight, bias)
    ):
        return NotImplemented
    first = x.dim() - len(shape)
    return normalize_with(
        op, x, weight, bias, Scheme(tuple(range(first, x.dim())), tuple(range(first)), eps, centred=centred)
    )


@twin(F.layer_norm, LayerNormFunction, nn.LayerNorm, autocast=Autocast.FLOAT32_OFF_CPU)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _over_last_dims(LayerNormFunction, input.contiguous(), normalized_shape, weight, bias, eps, centred=True)


@twin(F.rms_norm, RMSNormFunction, nn.RMSNorm, autocast=Autocast.FLOAT32_OFF_CPU.where_listed("rms_norm"))
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _over_last_dims(RMSNormFunction, in_its_format(input), normalized_shape, weight, None, eps, centred=False)


@twin(F.pairwise_distance, DistanceFunction, nn.PairwiseDistance, autocast=_AS_VECTOR_NORM)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    if not (isinstance(x2, Tensor) and x2.dtype is x1.dtype and x1.dim() and x2.numel()):
        return NotImplemented
    distances = apply(DistanceFunction, *torch.broadcast_tensors(x1, x2), p, eps)
    return distances.unsqueeze(-1) if keepdim else distances


@twin(F.normalize, NormalizeFunction, autocast=_AS_VECTOR_NORM)
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    dims = tuple(dim) if isinstance(dim, (tuple, list)) else (dim,)
    if out is not None or not (isinstance(p, (int, float)) and dims and all(is_dim(each, input) for each in dims)):
        return NotImplemented
    return apply(NormalizeFunction, input, p, dims, eps)


@twin(F.local_response_norm, LocalResponseNormFunction, nn.LocalResponseNorm, autocast=None)
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    if input.dim() < 3 or not (is_integer(size) and size > 0):
        return NotImplemented
    policy = Autocast.FLOAT32_OFF_CPU if input.dim() == 3 else Autocast.FLOAT32
    return with_autocast(policy, apply, input, LocalResponseNormFunction, input, size, alpha, beta, k)

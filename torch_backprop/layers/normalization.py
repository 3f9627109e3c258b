"""The mean-and-variance norms. Their one backward pass is in `norm_gradient.py`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, in_its_format, is_channels_last, routed, twin
from torch_backprop.layers.arguments import alike, is_integer
from torch_backprop.layers.norm_gradient import NormFunction, Scheme, normalize_with
from torch_backprop.layers.sums import all_but_channels


class BatchNormFunction(NormFunction):
    """For x of shape (N, C, *space), statistics for each channel, over the batch and all pixels. Saves as Norm does."""


class InstanceNormFunction(NormFunction):
    """Statistics for each channel of each sample, over its pixels. Saves as Norm does."""


class GroupNormFunction(NormFunction):
    """Statistics for each group of channels of each sample, over those channels' pixels. Saves as Norm does."""


class LayerNormFunction(NormFunction):
    """Statistics over the last dimensions, along which the weight varies too. Saves as Norm does."""


class RMSNormFunction(NormFunction):
    """LayerNorm with the mean taken as 0, so the mean(dz) term drops out. Saves x and rstd."""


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
    if input.dim() < 2:
        return NotImplemented
    dims = all_but_channels(input)
    scheme = Scheme(dims, dims, eps, own_statistics=training)
    x = input if is_channels_last(input) else in_its_format(input)
    return _with_running_averages(BatchNormFunction, x, running_mean, running_var, weight, bias, momentum, scheme)


class BatchNorm1d(nn.BatchNorm1d):
    forward = routed(nn.BatchNorm1d)


class BatchNorm2d(nn.BatchNorm2d):
    forward = routed(nn.BatchNorm2d)


class BatchNorm3d(nn.BatchNorm3d):
    forward = routed(nn.BatchNorm3d)


@twin(F.instance_norm)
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


class InstanceNorm1d(nn.InstanceNorm1d):
    forward = routed(nn.InstanceNorm1d)


class InstanceNorm2d(nn.InstanceNorm2d):
    forward = routed(nn.InstanceNorm2d)


class InstanceNorm3d(nn.InstanceNorm3d):
    forward = routed(nn.InstanceNorm3d)


@twin(F.group_norm, Autocast.FLOAT32_OFF_CPU)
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


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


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


@twin(F.layer_norm, Autocast.FLOAT32_OFF_CPU)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _over_last_dims(LayerNormFunction, input.contiguous(), normalized_shape, weight, bias, eps, centred=True)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@twin(F.rms_norm)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _over_last_dims(RMSNormFunction, in_its_format(input), normalized_shape, weight, None, eps, centred=False)


class RMSNorm(nn.RMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)

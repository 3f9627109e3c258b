"""Which kernel runs a convolution. Those that none suits stay with oneDNN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import joint_format, memory_format
from torch_backprop.kernels import WITH_BFLOAT16, implements
from torch_backprop.kernels.cpu.convolution import depthwise, one_by_one
from torch_backprop.kernels.cpu.convolution.im2col import plan as im2col
from torch_backprop.kernels.cpu.convolution.winograd import plan as winograd
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.images import Images, fresh, images
from torch_backprop.kernels.cpu.runtime.recording import recorded
from torch_backprop.kernels.cpu.runtime.simd import LANES
from torch_backprop.layers import convolution as formulas
from torch_backprop.layers.convolution import Geometry


def _method(
    x: Tensor, weight_shape: Sequence[int], y_shape: Sequence[int], geometry: Geometry, form: torch.memory_format
) -> Any:
    (outputs, inputs), taps, half = weight_shape[:2], math.prod(weight_shape[2:]), x.dtype is torch.bfloat16
    if half and simd.AMX:  # our arithmetic is float32
        return None
    if geometry.groups > 1 and inputs == 1 and outputs == geometry.groups and len(weight_shape) <= 4:
        return depthwise
    if winograd.suits(weight_shape, y_shape, geometry):
        return winograd
    is_linear = taps == max(*geometry.stride, geometry.groups) == 1 and not any(geometry.padding)
    wide = inputs * outputs >= 128 * 128 or paths.forced()  # oneDNN is faster on long, thin matrices
    if is_linear and not half and (math.prod(y_shape[2:]) == 1 or (wide and form != torch.contiguous_format)):
        return one_by_one
    # Unfolding copies each pixel for each tap, and oneDNN only once. That pays if many outputs share the copy.
    light = taps <= 9 * math.prod(geometry.stride) or inputs < LANES or outputs >= 2 * taps or paths.forced()
    return im2col if form == torch.contiguous_format and light and not half else None


def _gives_channels_last_lines(weight: Tensor) -> bool:
    """PyTorch convolves lines as images of one row, so such a weight decides the result's strides."""
    return weight.dim() == 3 and memory_format(weight.unsqueeze(2)) == torch.channels_last


def _operand(tensor: Tensor, method: Any) -> Images:
    batch = images(tensor)
    return images(tensor.contiguous()) if method is im2col and batch.pixel_step != 1 else batch


def _bias(bias: Tensor | None, x: Tensor) -> Tensor:
    return x.new_empty(0) if bias is None else bias.contiguous()


@implements(formulas.convolve, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    shape, form = geometry.output_shape(x.shape, weight.shape), joint_format(x, weight)
    method = _method(x, weight.shape, shape, geometry, form)
    if method is None or _gives_channels_last_lines(weight):
        return NotImplemented
    return method.convolve(_operand(x, method), weight, _bias(bias, x), geometry, fresh(shape, form, x.dtype))


@implements(formulas.convolve_transposed, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def convolve_transposed(
    dy: Tensor, weight: Tensor, bias: Tensor | None, shape: Sequence[int], geometry: Geometry
) -> Tensor:
    form = joint_format(dy, weight)
    method = _method(dy, weight.shape, dy.shape, geometry, form)
    if method is None or _gives_channels_last_lines(weight):
        return NotImplemented
    return method.convolve_transposed(
        _operand(dy, method), weight, _bias(bias, dy), geometry, fresh(shape, form, dy.dtype)
    )


@implements(formulas.weight_gradient, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def weight_gradient(dy: Tensor, x: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    method = _method(x, shape, dy.shape, geometry, joint_format(x, dy))
    if method is None:
        return NotImplemented
    return method.weight_gradient(_operand(dy, method), _operand(x, method), tuple(shape), geometry)

"""Which kernel runs a convolution. Those that none suits stay with oneDNN."""

from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import joint_format
from torch_backprop.core.private import reshaped
from torch_backprop.kernels import depthwise, direct, winograd
from torch_backprop.kernels.images import fresh, images
from torch_backprop.kernels.simd import LANES


def _method(weight_shape: Any, y_shape: Any, geometry: Any, form: torch.memory_format, transposed: bool = False) -> Any:
    if len(weight_shape) != 4:
        return None
    outputs, inputs = weight_shape[:2]
    if geometry.groups > 1:
        return depthwise if inputs == 1 and outputs == geometry.groups else None
    few_inputs = inputs < LANES // 2  # most lanes of a transformed tile would be empty
    if winograd.suits(weight_shape, y_shape, geometry) and (transposed or not few_inputs or paths.forced()):
        return winograd
    # oneDNN's copies of NCHW tensors matter only while each pixel takes little arithmetic.
    light = weight_shape[2] * weight_shape[3] <= 9 * geometry.stride[0] * geometry.stride[1]
    return direct if (form == torch.contiguous_format and light) or few_inputs or paths.forced() else None


def _as_rows(geometry: Any, *shapes: Any) -> tuple[Any, ...]:
    """A line is an image of one row."""
    flat = geometry._replace(
        stride=(1, *geometry.stride), padding=(0, *geometry.padding), dilation=(1, *geometry.dilation)
    )
    return flat, *[(*shape[:2], 1, shape[2]) for shape in shapes]


def _without_rows(result: Tensor) -> Tensor:
    return result if result is NotImplemented else reshaped(result.contiguous(), (*result.shape[:2], -1))


def _bias(bias: Tensor | None, x: Tensor) -> Tensor:
    return x.new_empty(0) if bias is None else bias.contiguous()


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
    if x.dim() == 3:
        return _without_rows(
            convolve(x.contiguous().unsqueeze(2), weight.contiguous().unsqueeze(2), bias, *_as_rows(geometry))
        )
    shape, form = geometry.output_shape(x.shape, weight.shape), joint_format(x, weight)
    method = _method(weight.shape, shape, geometry, form)
    return (
        method.convolve(images(x), weight, _bias(bias, x), geometry, fresh(shape, form)) if method else NotImplemented
    )


def convolve_transposed(dy: Tensor, weight: Tensor, bias: Tensor | None, shape: Any, geometry: Any) -> Tensor:
    if dy.dim() == 3:
        geometry, shape = _as_rows(geometry, shape)
        return _without_rows(
            convolve_transposed(dy.contiguous().unsqueeze(2), weight.contiguous().unsqueeze(2), bias, shape, geometry)
        )
    form = joint_format(dy, weight)
    method = _method(weight.shape, shape, geometry, form, transposed=True)
    if method is None:
        return NotImplemented
    return method.convolve_transposed(images(dy), weight, _bias(bias, dy), geometry, fresh(tuple(shape), form))


def weight_gradient(dy: Tensor, x: Tensor, shape: Any, geometry: Any) -> Tensor:
    if x.dim() == 3:
        geometry, shape = _as_rows(geometry, shape)
        return _without_rows(
            weight_gradient(dy.contiguous().unsqueeze(2), x.contiguous().unsqueeze(2), shape, geometry)
        )
    method = _method(shape, dy.shape, geometry, joint_format(x, dy))
    return method.weight_gradient(images(dy), images(x), tuple(shape), geometry) if method else NotImplemented

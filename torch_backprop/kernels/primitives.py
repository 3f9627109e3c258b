"""Tuned library primitives that stand in for a formula wherever PyTorch can run them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight


def weight_gradient(dy: Tensor, x: Tensor, shape: tuple[int, ...], geometry: Any) -> Tensor:
    """On cuDNN, or on oneDNN. That has no float64, where the formula is better but for many taps or wide padding."""
    if x.is_cpu and x.dtype is torch.float64 and math.prod(shape[2:]) <= 512:
        padded = [size + 2 * padding for size, padding in zip(x.shape[2:], geometry.padding, strict=True)]
        if math.prod(padded) <= 4 * math.prod(x.shape[2:]):
            return NotImplemented
    primitive = (conv1d_weight, conv2d_weight, conv3d_weight)[len(shape) - 3]
    return primitive(x, shape, dy, geometry.stride, geometry.padding, geometry.dilation, geometry.groups)

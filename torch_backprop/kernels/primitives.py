"""Tuned library primitives that stand in for a formula wherever PyTorch can run them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight


def weight_gradient(dy: Tensor, x: Tensor, shape: tuple[int, ...], geometry: Any) -> Tensor:
    """On cuDNN, or on oneDNN, which has no float64."""
    if x.is_cpu and x.dtype is torch.float64:
        return NotImplemented
    primitive = (conv1d_weight, conv2d_weight, conv3d_weight)[len(shape) - 3]
    return primitive(x, shape, dy, geometry.stride, geometry.padding, geometry.dilation, geometry.groups)

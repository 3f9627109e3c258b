"""The gradients of convolutions and embeddings, from the ops that PyTorch's own backward pass calls.

A transposed convolution can be far slower than those, as it is with a filter for each channel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.layout import joint_format
from torch_backprop.core.private import aten
from torch_backprop.kernels import ACCELERATOR, implements
from torch_backprop.layers import convolution, embedding
from torch_backprop.layers.convolution import Geometry


def _unread(shape: Sequence[int], dy: Tensor, other: Tensor) -> Tensor:
    """The op wants both of forward's operands, and reads only the shape and the layout of one."""
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=joint_format(dy, other))


def _backward(dy: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, slot: int) -> Tensor:
    stride, padding, dilation, groups = geometry
    options = stride, padding, dilation, False, [0] * len(stride), groups
    return aten("convolution_backward")(dy, x, weight, None, *options, [slot == 0, slot == 1, False])[slot]


@implements(convolution.convolve_transposed, device=ACCELERATOR)
def input_gradient(dy: Tensor, weight: Tensor, bias: Any, shape: Sequence[int], geometry: Geometry) -> Tensor:
    return _backward(dy, _unread(shape, dy, weight), weight, geometry, 0) if bias is None else NotImplemented


@implements(convolution.weight_gradient, device=ACCELERATOR)
def weight_gradient(dy: Tensor, x: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    return _backward(dy, x, _unread(shape, x, x), geometry, 1)


@implements(embedding.table_gradient, device=ACCELERATOR)
def table_gradient(drows: Tensor, ids: Tensor, table: embedding.Table) -> Tensor:
    if table.sparse:
        return NotImplemented
    padding = -1 if table.padding is None else table.padding
    return aten("embedding_dense_backward")(drows, ids, table.rows, padding, table.scale_by_frequency)

"""Convolution's weight gradient on a vendor's library, and the bilinear layer a block of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from torch_backprop.kernels import implements
from torch_backprop.layers.convolution import Geometry, weight_gradient
from torch_backprop.layers.linear import bilinear_backward, bilinear_forward

OUTER_PRODUCT_ELEMENTS = 1 << 20


@implements(weight_gradient, differentiable=True, traced=True)
def vendor_weight_gradient(dy: Tensor, x: Tensor, shape: tuple[int, ...], geometry: Geometry) -> Tensor:
    """On cuDNN or oneDNN. oneDNN lacks float64, where the formula is better unless the filter or padding is huge."""
    if x.is_cpu and x.dtype is torch.float64 and math.prod(shape[2:]) <= 512:
        padded = [size + 2 * padding for size, padding in zip(x.shape[2:], geometry.padding, strict=True)]
        if math.prod(padded) <= 4 * math.prod(x.shape[2:]):
            return NotImplemented
    primitive = (conv1d_weight, conv2d_weight, conv3d_weight)[len(shape) - 3]
    return primitive(x, shape, dy, geometry.stride, geometry.padding, geometry.dilation, geometry.groups)


def _blocks(weight: Tensor, *matrices: Tensor) -> Iterator[Any]:
    height = max(max(OUTER_PRODUCT_ELEMENTS, weight.numel() // 2) // weight[0].numel(), 1)
    return zip(*[each.split(height) for each in matrices], strict=True)


@implements(bilinear_forward, least=1 << 10, differentiable=True)
def bilinear_in_blocks(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.cat([bilinear_forward.function(u, v, weight, bias) for u, v in _blocks(weight, a, b)])


@implements(bilinear_backward, least=1 << 10, differentiable=True)
def bilinear_backward_in_blocks(dy: Tensor, a: Tensor, b: Tensor, weight: Tensor, needs: Sequence[bool]) -> Any:
    da, db, dweight = [], [], None
    for dy_rows, a_rows, b_rows in _blocks(weight, dy, a, b):
        da_rows, db_rows, share = bilinear_backward.function(dy_rows, a_rows, b_rows, weight, needs)
        da.append(da_rows)
        db.append(db_rows)
        dweight = share if dweight is None else dweight + share
    return torch.cat(da) if needs[0] else None, torch.cat(db) if needs[1] else None, dweight

"""A 1x1 convolution of channels-last tensors is a linear layer, with a row for each pixel."""

from typing import Any

from torch import Tensor

from torch_backprop.kernels import memory, packed_product
from torch_backprop.kernels.images import Images


def _rows(batch: Images) -> Tensor:
    """A view, unless the tensor is a slice."""
    return batch.data.movedim(1, -1).contiguous().view(-1, batch.channels)


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Any, y: Images) -> Tensor:
    packed_product.multiply_into(_rows(y), _rows(x), weight.flatten(1).contiguous().T, bias)
    return y.data


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Any, dx: Images) -> Tensor:
    packed_product.multiply_into(_rows(dx), _rows(dy), weight.flatten(1).contiguous(), bias)
    return dx.data


def weight_gradient(dy: Images, x: Images, shape: tuple[int, ...], geometry: Any) -> Tensor:
    dweight = memory.dense(*shape)
    packed_product.multiply_into(dweight.flatten(1), _rows(dy).T, _rows(x), None)
    return dweight

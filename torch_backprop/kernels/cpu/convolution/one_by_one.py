"""A 1x1 convolution of channels-last tensors is a linear layer, with a row for each pixel."""

from torch import Tensor

from torch_backprop.kernels.cpu.matmul.gemm import multiply_into
from torch_backprop.kernels.cpu.matmul.microkernel import Matrix, transposed
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.images import Images
from torch_backprop.layers.convolution import Geometry


def _rows(batch: Images) -> Matrix:
    """A slice may need a copy."""
    if batch.pixels == 1 and batch.channel_step == 1:
        return Matrix(batch.data, 0, batch.image_step, 1)
    if batch.channel_step == 1 and batch.image_step == batch.pixels * batch.pixel_step:
        return Matrix(batch.data, 0, batch.pixel_step, 1)
    return Matrix(batch.data.movedim(1, -1).contiguous(), 0, batch.channels, 1)


def _filters(weight: Tensor) -> Matrix:
    return Matrix(weight.contiguous(), 0, weight.shape[1], 1)


def convolve(x: Images, weight: Tensor, bias: Tensor, geometry: Geometry, y: Images) -> Tensor:
    sizes = x.count * x.pixels, x.channels, y.channels
    return multiply_into(y.data, _rows(x), transposed(_filters(weight)), bias, sizes)


def convolve_transposed(dy: Images, weight: Tensor, bias: Tensor, geometry: Geometry, dx: Images) -> Tensor:
    return multiply_into(dx.data, _rows(dy), _filters(weight), bias, (dy.count * dy.pixels, dy.channels, dx.channels))


def weight_gradient(dy: Images, x: Images, shape: tuple[int, ...], geometry: Geometry) -> Tensor:
    sizes = dy.channels, x.count * x.pixels, x.channels
    return multiply_into(allocation.dense(*shape), transposed(_rows(dy)), _rows(x), None, sizes)

"""bfloat16 convolutions in float32, a few images at a time, on processors where the library only emulates that type."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_backprop.core import widen
from torch_backprop.core.layout import joint_format, layout_in
from torch_backprop.kernels import calibration, implements
from torch_backprop.kernels.cpu.convolution.methods import gives_channels_last_lines
from torch_backprop.kernels.cpu.matmul.widening import BFLOAT16, ELEMENTS
from torch_backprop.kernels.cpu.runtime import allocation, choosing
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers import convolution as formulas
from torch_backprop.layers.convolution import Geometry


def _images(*batches: Tensor) -> int:
    return max(ELEMENTS * len(batches[0]) // max(map(Tensor.numel, batches)), 1)


def _by_images(x: Tensor, weight: Tensor, shape: Sequence[int], convolve: Callable[..., Tensor]) -> Tensor:
    y, weight = allocation.empty(layout_in(joint_format(x, weight), shape), x.dtype), weight.float()
    for some, out in zip(x.split(step := _images(x, y)), y.split(step), strict=True):
        out.copy_(convolve(some.float(), weight, out.shape))
    return y


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    shape, bias = geometry.output_shape(x.shape, weight.shape), widen(bias)
    return _by_images(x, weight, shape, lambda x, weight, _: formulas.convolve(x, weight, bias, geometry))


def _decline_unless_faster(weight: Tensor | None = None) -> None:
    def prepare() -> calibration.Contenders:
        x, weight = (choosing.noise(*each, dtype=torch.bfloat16) for each in ((4, 128, 16, 16), (128, 128, 1, 1)))
        given = x, weight, None, Geometry((1, 1), (0, 0), (1, 1), 1)
        return lambda: _forward(*given), lambda: formulas.convolve.function(*given)

    unusual = weight is not None and gives_channels_last_lines(weight)
    if unusual or not choosing.ours_wins("bfloat16 convolution in float32", choosing.CLEARLY, prepare):
        raise Unsuitable


@implements(formulas.convolve, device="cpu", dtypes=BFLOAT16, least=1 << 10)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    _decline_unless_faster(weight)
    return _forward(x, weight, bias, geometry)


@implements(formulas.convolve_transposed, device="cpu", dtypes=BFLOAT16, least=1 << 10)
def convolve_transposed(
    dy: Tensor, weight: Tensor, bias: Tensor | None, shape: Sequence[int], geometry: Geometry
) -> Tensor:
    _decline_unless_faster(weight)
    return _by_images(dy, weight, shape, lambda y, w, to: formulas.convolve_transposed(y, w, widen(bias), to, geometry))


@implements(formulas.weight_gradient, device="cpu", dtypes=BFLOAT16, least=1 << 10)
def weight_gradient(dy: Tensor, x: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    _decline_unless_faster()
    pairs = zip(dy.split(step := _images(dy, x)), x.split(step), strict=True)
    shares = (formulas.weight_gradient(one.float(), other.float(), shape, geometry) for one, other in pairs)
    return functools.reduce(Tensor.add_, shares).to(x.dtype)

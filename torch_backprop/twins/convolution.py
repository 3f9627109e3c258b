"""Convolution and transposed convolution, in one, two or three dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.core.paths import cached
from torch_backprop.core.twins import ByDevice
from torch_backprop.layers.convolution import ConvFunction, ConvTransposeFunction, Geometry
from torch_backprop.twins.arguments import alike, is_integer, per_dimension
from torch_backprop.twins.resampling import pad


@cached
def geometry_of(
    x_shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Geometry | None:
    """None if these do not make a convolution."""
    dims = len(weight_shape) - 2
    stride = per_dimension(stride, dims, 1)
    padding = per_dimension(padding, dims, 0)
    dilation = per_dimension(dilation, dims, 1)
    if not (stride and padding and dilation and is_integer(groups) and groups > 0 and 0 not in weight_shape):
        return None
    geometry = Geometry(stride, padding, dilation, groups)
    channels_fit = weight_shape[0] % groups == 0 and x_shape[1] == weight_shape[1] * groups
    return geometry if channels_fit and min(geometry.travel(x_shape, weight_shape)) >= 0 else None


def _conv(dims: int, stock: Any, module: type[nn.Module]) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Tensor:
        x = input.unsqueeze(0) if input.dim() == dims + 1 else input
        if not (alike(x, weight, bias) and weight is not None and x.dim() == weight.dim() == dims + 2):
            return NotImplemented
        if padding == "same" and per_dimension(stride, dims, 1) == (1,) * dims and per_dimension(dilation, dims, 1):
            reach = [
                gap * (taps - 1) for gap, taps in zip(per_dimension(dilation, dims, 1), weight.shape[2:], strict=True)
            ]
            padding = [total // 2 for total in reach]
            if any(total % 2 for total in reach):  # an even filter needs one more cell at the end
                x = pad(x, [side for total in reversed(reach) for side in (0, total % 2)])
        geometry = geometry_of(x.shape, weight.shape, stride, 0 if padding == "valid" else padding, dilation, groups)
        if geometry is None or (bias is not None and bias.shape != weight.shape[:1]):
            return NotImplemented
        y = apply(ConvFunction, x, weight, bias, geometry)
        return y.squeeze(0) if input.dim() == dims + 1 else y

    return twin(stock, ConvFunction, module, autocast=Autocast.LOWER)(conv)


conv1d = _conv(1, F.conv1d, nn.Conv1d)
conv2d = _conv(2, F.conv2d, nn.Conv2d)
conv3d = _conv(3, F.conv3d, nn.Conv3d)


def _conv_transpose(dims: int, stock: Any, module: type[nn.Module]) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        dilation: int | Sequence[int] = 1,
    ) -> Tensor:
        x = input.unsqueeze(0) if input.dim() == dims + 1 else input
        stride, dilation = per_dimension(stride, dims, 1), per_dimension(dilation, dims, 1)
        padding, extra = per_dimension(padding, dims, 0), per_dimension(output_padding, dims, 0)
        if not (
            stride and dilation and padding and extra and alike(x, weight, bias) and x.dim() == weight.dim() == dims + 2
        ):
            return NotImplemented
        if not (
            is_integer(groups)
            and groups > 0
            and weight.numel()
            and x.shape[1] == len(weight)
            and len(weight) % groups == 0
        ):
            return NotImplemented
        y_shape = [x.shape[0], weight.shape[1] * groups]
        for axis in range(dims):
            reach = dilation[axis] * (weight.shape[2 + axis] - 1) + 1
            y_shape.append((x.shape[2 + axis] - 1) * stride[axis] + reach - 2 * padding[axis] + extra[axis])
            if y_shape[-1] < 1 or extra[axis] >= max(stride[axis], dilation[axis]):
                return NotImplemented
        if bias is not None and bias.shape != (y_shape[1],):
            return NotImplemented
        if any(cells >= step for cells, step in zip(extra, stride, strict=True)):  # whole strides are inputs of zero
            x = pad(x, [side for axis in reversed(range(dims)) for side in (0, extra[axis] // stride[axis])])
        y = apply(ConvTransposeFunction, x, weight, bias, tuple(y_shape), Geometry(stride, padding, dilation, groups))
        return y.squeeze(0) if input.dim() == dims + 1 else y

    policy = ByDevice(Autocast.LOWER, {"mps": Autocast.FLOAT32} if dims == 3 else {})
    return twin(stock, ConvTransposeFunction, module, autocast=policy)(conv_transpose)


conv_transpose1d = _conv_transpose(1, F.conv_transpose1d, nn.ConvTranspose1d)
conv_transpose2d = _conv_transpose(2, F.conv_transpose2d, nn.ConvTranspose2d)
conv_transpose3d = _conv_transpose(3, F.conv_transpose3d, nn.ConvTranspose3d)

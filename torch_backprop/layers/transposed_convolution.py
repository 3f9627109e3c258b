"""Transposed convolution. x is (N, inputs, *space), and weight is (inputs, outputs / groups, *taps)."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, routed, twin
from torch_backprop.layers.arguments import alike, is_integer, per_dimension
from torch_backprop.layers.convolution import Geometry, bias_gradient, convolve, convolve_transposed, weight_gradient
from torch_backprop.layers.padding import pad


class ConvTransposeFunction(Function):
    """Convolution with its two passes swapped: forward is convolution's dx, and dx is a convolution of dy.

    dweight is convolution's, with x and dy in each other's places. Saves x for dweight, and weight for dx.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, y_shape: tuple[int, ...], geometry: Geometry
    ) -> Tensor:
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        ctx.weight_shape, ctx.geometry = weight.shape, geometry
        return convolve_transposed(x, weight, bias, y_shape, geometry)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        dweight = weight_gradient(x, dy, ctx.weight_shape, ctx.geometry) if needs_dweight else None
        dx = convolve(dy, weight, None, ctx.geometry) if needs_dx else None
        return dx, dweight, bias_gradient(dy) if needs_dbias else None, None, None


def _conv_transpose(dims: int, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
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

    return twin(stock, Autocast.LOWER)(conv_transpose)


conv_transpose1d = _conv_transpose(1, F.conv_transpose1d)
conv_transpose2d = _conv_transpose(2, F.conv_transpose2d)
conv_transpose3d = _conv_transpose(3, F.conv_transpose3d)


class ConvTranspose1d(nn.ConvTranspose1d):
    forward = routed(nn.ConvTranspose1d)


class ConvTranspose2d(nn.ConvTranspose2d):
    forward = routed(nn.ConvTranspose2d)


class ConvTranspose3d(nn.ConvTranspose3d):
    forward = routed(nn.ConvTranspose3d)

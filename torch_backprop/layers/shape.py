"""Layers that move values without changing them. Backward moves the gradients back."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function
from torch_backprop.core.layout import reshaped


class FlattenFunction(Function):
    """y holds the values of x in a new shape, so dx is dy in the old one. Saves only that shape."""

    family = "flatten"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.shape = x.shape
        return reshaped(x.clone(memory_format=torch.contiguous_format), shape)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        return dy.reshape(ctx.shape), None


class ConcatenateFunction(Function):
    """y is the inputs side by side, so each one's gradient is its own slice of dy. Saves only their sizes."""

    replayable = joins_inputs = True

    @staticmethod
    def forward(ctx: Context, dim: int, *pieces: Tensor) -> Tensor:
        ctx.dim, ctx.sizes = dim, [piece.shape[dim] for piece in pieces]
        return torch.cat(pieces, dim)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *dy.split(ctx.sizes, ctx.dim)

"""Activations that jump between flat pieces. Their true gradient is 0, so they learn only under a surrogate rule."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function


class StepFunction(Function):
    """y = 1 where x > 0, and 0 elsewhere. dx = 0. Saves nothing."""

    family = "step"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return torch.zeros_like(dy)


class SignFunction(StepFunction):
    """y = -1, 0 or 1, as x is negative, zero or positive. dx = 0. Saves nothing."""

    family = "sign"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        return x.sign()


class RoundFunction(Function):
    """y is the number with so many decimals that is nearest x, and the even one at a tie. dx = 0. Saves nothing."""

    family = "round"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, decimals: int) -> Tensor:
        return x.round(decimals=decimals)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        return torch.zeros_like(dy), None

"""Activations that jump between flat pieces. Their true gradient is 0, so they learn only under a surrogate rule."""

import torch
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, twin


class StepFunction(Function):
    """y = 1 where x > 0, and 0 elsewhere. dx = 0. Saves nothing."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return torch.zeros_like(dy)


class SignFunction(StepFunction):
    """y = -1, 0 or 1, as x is negative, zero or positive. dx = 0. Saves nothing."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        return x.sign()


class RoundFunction(Function):
    """y is the number with so many decimals that is nearest x, and the even one at a tie. dx = 0. Saves nothing."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, decimals: int) -> Tensor:
        return x.round(decimals=decimals)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        return torch.zeros_like(dy), None


def _compared(input: Tensor) -> Tensor:
    """What the twin is, since PyTorch has none."""
    return (input > 0).to(input.dtype)


@twin(_compared)
def step(input: Tensor) -> Tensor:
    return apply(StepFunction, input)


@twin(torch.sign)
def sign(input: Tensor) -> Tensor:
    return apply(SignFunction, input)


@twin(torch.round)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    return apply(RoundFunction, input, decimals)


class Step(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return step(input)


class Sign(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return sign(input)


class Round(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return round(input)

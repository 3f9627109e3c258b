"""Modules that PyTorch lacks."""

from torch import Tensor, nn

from torch_backprop.core.twins import MODULES
from torch_backprop.nn import functional as F


class Add(nn.Module):
    def forward(self, a: Tensor, b: Tensor | float) -> Tensor:
        return F.add(a, b)


class Multiply(nn.Module):
    def forward(self, a: Tensor, b: Tensor | float) -> Tensor:
        return F.multiply(a, b)


class Step(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return F.step(input)


class Sign(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return F.sign(input)


class Round(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return F.round(input)


MODULES.update({Add: (F.add, F.add_), Multiply: (F.multiply, F.multiply_)})
MODULES.update({Step: (F.step,), Sign: (F.sign,), Round: (F.round,)})

"""Linear and bilinear layers, and matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, apply, twin
from torch_backprop.layers.linear import BilinearFunction, LinearFunction, MatmulFunction
from torch_backprop.twins.arguments import alike
from torch_backprop.twins.arithmetic import in_rows


@twin(F.linear, LinearFunction, nn.Linear, autocast=Autocast.LOWER)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (alike(input, weight, bias) and weight.dim() == 2 and weight.numel() and input.dim()):
        return NotImplemented
    if input.shape[-1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    return apply(LinearFunction, in_rows(input) if weight.requires_grad else input, weight, bias)


@twin(torch.matmul, MatmulFunction, autocast=Autocast.LOWER)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if not (isinstance(other, Tensor) and alike(input, other) and min(input.dim(), other.dim()) >= 2 and other.numel()):
        return NotImplemented
    return apply(MatmulFunction, input, other) if input.shape[-1] == other.shape[-2] else NotImplemented


@twin(F.bilinear, BilinearFunction, nn.Bilinear)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        alike(input1, input2, weight, bias)
        and weight.dim() == 3
        and weight.numel()
        and input1.dim() == input2.dim() > 0
    ):
        return NotImplemented
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != (input1.shape[-1], input2.shape[-1]):
        return NotImplemented
    return (
        apply(BilinearFunction, input1, input2, weight, bias)
        if bias is None or bias.shape == weight.shape[:1]
        else NotImplemented
    )

"""The activations."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Function, apply, twin
from torch_backprop.core.application import apply_or_stand_in
from torch_backprop.layers.activations.elu import SELU_ALPHA, SELU_SCALE, ELUFunction, SoftplusFunction
from torch_backprop.layers.activations.gated import (
    GELUFunction,
    GLUFunction,
    MishFunction,
    SiLUFunction,
    TanhGELUFunction,
)
from torch_backprop.layers.activations.hard import HardsigmoidFunction, HardswishFunction, HardtanhFunction
from torch_backprop.layers.activations.relu import (
    LeakyReLUFunction,
    PReLUFunction,
    ReLUFunction,
    RReLUFunction,
    ThresholdFunction,
)
from torch_backprop.layers.activations.shrink import ShrinkFunction, TanhshrinkFunction
from torch_backprop.layers.activations.sigmoid import (
    LogSigmoidFunction,
    SigmoidFunction,
    SoftsignFunction,
    TanhFunction,
)
from torch_backprop.layers.activations.softmax import LogSoftmaxFunction, SoftmaxFunction
from torch_backprop.layers.activations.step import RoundFunction, SignFunction, StepFunction
from torch_backprop.layers.noise import new_key
from torch_backprop.twins.arguments import alike, is_dim


@twin(F.relu, ReLUFunction, nn.ReLU)
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply_or_stand_in(ReLUFunction, input, inplace=inplace)


@twin(F.threshold, ThresholdFunction, nn.Threshold)
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return apply(ThresholdFunction, input, float(threshold), float(value), inplace=inplace)


@twin(F.leaky_relu, LeakyReLUFunction, nn.LeakyReLU)
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return apply_or_stand_in(LeakyReLUFunction, input, float(negative_slope), inplace=inplace)


@twin(F.prelu, PReLUFunction, nn.PReLU, autocast=Autocast.LOWER)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    channels = input.shape[1] if input.dim() > 1 else 1
    valid = alike(input, weight) and weight.dim() <= 1 and weight.numel() in (1, channels)
    return apply(PReLUFunction, input, weight) if valid else NotImplemented


@twin(F.rrelu, RReLUFunction, nn.RReLU)
def rrelu(
    input: Tensor, lower: float = 1.0 / 8, upper: float = 1.0 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if not -math.inf < lower <= upper < math.inf:
        return NotImplemented
    x = input if inplace else input.contiguous()  # as PyTorch's result is
    if not training:
        return apply_or_stand_in(LeakyReLUFunction, x, (lower + upper) / 2, inplace=inplace)
    return apply(RReLUFunction, x, *new_key(input.device), float(lower), float(upper), inplace=inplace)


@twin(F.hardtanh, HardtanhFunction, nn.Hardtanh)
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if not min_val <= max_val:
        return NotImplemented
    return apply_or_stand_in(HardtanhFunction, input, float(min_val), float(max_val), inplace=inplace)


@twin(F.relu6, HardtanhFunction, nn.ReLU6)
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return apply_or_stand_in(HardtanhFunction, input, 0.0, 6.0, inplace=inplace)


@twin(F.hardsigmoid, HardsigmoidFunction, nn.Hardsigmoid)
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return apply_or_stand_in(HardsigmoidFunction, input, inplace=inplace)


@twin(F.hardswish, HardswishFunction, nn.Hardswish)
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(HardswishFunction, input, inplace=inplace)


@twin(F.hardshrink, ShrinkFunction, nn.Hardshrink)
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return apply(ShrinkFunction, input, float(lambd), 0.0)


@twin(F.softshrink, ShrinkFunction, nn.Softshrink)
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if not 0 <= lambd <= torch.finfo(input.dtype).max:
        return NotImplemented
    return apply(ShrinkFunction, input, float(lambd), float(lambd))


@twin(F.tanhshrink, TanhshrinkFunction, nn.Tanhshrink)
def tanhshrink(input: Tensor) -> Tensor:
    return apply(TanhshrinkFunction, input)


@twin(F.silu, SiLUFunction, nn.SiLU)
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(SiLUFunction, input, inplace=inplace)


@twin(F.gelu, GELUFunction, nn.GELU)
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return apply(TanhGELUFunction, input)
    return apply(GELUFunction, input) if approximate == "none" else NotImplemented


@twin(F.mish, MishFunction, nn.Mish)
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(MishFunction, input, inplace=inplace)


@twin(F.glu, GLUFunction, nn.GLU)
def glu(input: Tensor, dim: int = -1) -> Tensor:
    valid = input.dim() > 0 and is_dim(dim, input) and input.shape[dim] % 2 == 0
    return apply(GLUFunction, input, dim) if valid else NotImplemented


@twin(F.sigmoid, SigmoidFunction, nn.Sigmoid)
def sigmoid(input: Tensor) -> Tensor:
    return apply(SigmoidFunction, input)


@twin(F.tanh, TanhFunction, nn.Tanh)
def tanh(input: Tensor) -> Tensor:
    return apply(TanhFunction, input)


@twin(F.softsign, SoftsignFunction, nn.Softsign)
def softsign(input: Tensor) -> Tensor:
    return apply(SoftsignFunction, input)


@twin(F.logsigmoid, LogSigmoidFunction, nn.LogSigmoid)
def logsigmoid(input: Tensor) -> Tensor:
    return apply(LogSigmoidFunction, input.contiguous() if input.is_cpu else input)  # PyTorch's strides


@twin(F.softplus, SoftplusFunction, nn.Softplus, autocast=Autocast.FLOAT32_OFF_CPU)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return apply(SoftplusFunction, input, float(beta), float(threshold))


@twin(F.elu, ELUFunction, nn.ELU)
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return apply(ELUFunction, input, float(alpha), 1.0, 1.0, inplace=inplace)


@twin(F.celu, ELUFunction, nn.CELU)
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return apply(ELUFunction, input, float(alpha), 1 / alpha, 1.0, inplace=inplace) if alpha else NotImplemented


@twin(F.selu, ELUFunction, nn.SELU)
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(ELUFunction, input, SELU_ALPHA, 1.0, SELU_SCALE, inplace=inplace)


def _along_dim(op: type[Function], stock: Any, module: type[nn.Module]) -> Callable[..., Tensor]:
    def functional(
        input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
    ) -> Tensor:
        if dim is None:
            message = f"Implicit dimension choice for {stock.__name__} has been deprecated. Pass dim=X."
            warnings.warn(message, stacklevel=_stacklevel)
            dim = 0 if input.dim() in (0, 1, 3) else 1
        if not is_dim(dim, input) or not (dtype is None or dtype.is_floating_point):
            return NotImplemented
        x = -input if module is nn.Softmin else input
        return apply(op, x if dtype is None else x.to(dtype), dim % max(input.dim(), 1))

    return twin(stock, op, module, autocast=Autocast.FLOAT32_OFF_CPU)(functional)


softmax = _along_dim(SoftmaxFunction, F.softmax, nn.Softmax)
log_softmax = _along_dim(LogSoftmaxFunction, F.log_softmax, nn.LogSoftmax)
softmin = _along_dim(SoftmaxFunction, F.softmin, nn.Softmin)


def _compared(input: Tensor) -> Tensor:
    """PyTorch has no such function, so this stands as the stock one."""
    return (input > 0).to(input.dtype)


@twin(_compared, StepFunction)
def step(input: Tensor) -> Tensor:
    return apply(StepFunction, input)


@twin(torch.sign, SignFunction)
def sign(input: Tensor) -> Tensor:
    return apply(SignFunction, input)


@twin(torch.round, RoundFunction)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    return apply(RoundFunction, input, decimals)

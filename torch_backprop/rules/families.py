"""Which family of ops a module or a function runs: Conv2d, F.conv2d and ConvFunction are all "conv"."""

from typing import Any

import torch

from torch_backprop import nn
from torch_backprop.conversion.selectors import functionals_of
from torch_backprop.core import routing

Kinds = tuple[type[torch.nn.Module], ...]

WEIGHTED: Kinds = (
    *(torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
    *(torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d),
)
STEPS: Kinds = (nn.Step, nn.Sign, nn.Round)
SMOOTH: Kinds = (
    *(torch.nn.Sigmoid, torch.nn.Tanh, torch.nn.Softsign, torch.nn.Softplus, torch.nn.LogSigmoid, torch.nn.ELU),
    *(torch.nn.CELU, torch.nn.SELU, torch.nn.GELU, torch.nn.SiLU, torch.nn.Mish, torch.nn.Hardswish),
    *(torch.nn.Hardtanh, torch.nn.Hardsigmoid, torch.nn.Tanhshrink),
)
ELEMENTWISE: Kinds = (*STEPS, *SMOOTH, torch.nn.ReLU, torch.nn.LeakyReLU, torch.nn.Threshold)


def family_of_call(function: Any) -> str | None:
    op = routing.OPS.get(routing.twin_of(function))
    return None if op is None else op.family


def family_of(kind: type[torch.nn.Module]) -> str | None:
    """None unless it has a single backward pass. For MultiheadAttention it is that of its projections."""
    return next(map(family_of_call, functionals_of(kind)), None)

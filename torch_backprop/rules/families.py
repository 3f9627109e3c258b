"""One name for a layer's Module, its functionals and its Function: Conv2d, F.conv2d and ConvFunction are all "conv"."""

import functools

import torch

from torch_backprop import nn
from torch_backprop.conversion.selectors import is_library_class
from torch_backprop.core import Function
from torch_backprop.core.routing import stem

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

_ALIASES = {
    **dict.fromkeys(("addmm", "multiheadattention", "multiheadattentionforward"), "linear"),  # its projections
    **dict.fromkeys(("adaptiveavgpool", "globalavgpool"), "avgpool"),
    **dict.fromkeys(("celu", "selu"), "elu"),
    "adaptivemaxpool": "maxpool",
    "expit": "sigmoid",
    "relu6": "hardtanh",
    "tanhgelu": "gelu",
}


@functools.cache
def family(name: str) -> str:
    return _ALIASES.get(stem(name), stem(name))


def family_of(kind: type[torch.nn.Module]) -> str:
    """That of the nearest class that a library defines, so a user's subclass of Linear is "linear"."""
    base = next(filter(is_library_class, kind.__mro__))
    return "linear" if issubclass(base, torch.nn.Linear) else family(base.__name__.removeprefix("Lazy"))


def has_function(name: str, base: type[Function] = Function) -> bool:
    return any(family(op.__name__) == name or has_function(name, op) for op in base.__subclasses__())

"""`torch.nn`, with our twins in place of PyTorch's. Every other name is PyTorch's own."""

# ruff: noqa: F401, F403
# mypy: disable-error-code="assignment, no-redef"

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # type checkers keep a name's first meaning
    import torch_backprop.nn.functional as functional

import torch.nn
from torch.nn import *

# isort: split
import torch_backprop.nn.functional as functional
from torch_backprop.nn.extra_modules import Add, Multiply, Round, Sign, Step
from torch_backprop.nn.twin_modules import TWIN_CLASSES as _TWINS

globals().update({twin.__name__: twin for twin in _TWINS.values()})


def __getattr__(name: str) -> Any:
    return getattr(torch.nn, name)

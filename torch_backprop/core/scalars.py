"""Making a call's arguments plain, so that no functional, formula or kernel need know how else to write a number."""

import math
import numbers
import typing
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_backprop.core import paths

EVERYDAY = 65504
"""Every floating-point dtype holds a number up to this size."""

Slots = frozenset[int | str]


def option_slots(functional: Callable[..., Any]) -> Slots:
    """The places and names of the parameters that are declared to take numbers, and no tensor."""
    code, slots = functional.__code__, set[int | str]()
    for place, name in enumerate(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]):
        hint = functional.__annotations__.get(name)
        kinds = {hint, *typing.get_args(hint)}
        if kinds & {int, float, bool} and Tensor not in kinds:
            slots |= {name, place} if place < code.co_argcount else {name}
    return frozenset(slots)


def as_plain(value: Any, is_option: bool, dtype: torch.dtype) -> Any:
    """NumPy's scalars, and 0-d tensors given as options, as Python's numbers. Other values come back as they are.

    `NotImplemented` means that only PyTorch's own op knows what to make of the value.
    """
    if isinstance(value, Tensor):
        if not is_option:
            return value
        if value.dim() or value.requires_grad or value.dtype is torch.bool or not paths.readable(value):
            return NotImplemented
        value = value.item()
    if is_compiling() or type(value) is bool:
        return value
    if isinstance(value, (int, numpy.integer)):
        if not -(1 << 63) <= int(value) < 1 << 63 or abs(int(value)) > torch.finfo(dtype).max:
            return NotImplemented
        return int(value)
    if isinstance(value, (float, numpy.floating)):
        if not (abs(float(value)) <= torch.finfo(dtype).max or math.isinf(value)):  # some ops refuse these, or NaN
            return NotImplemented
        return float(value)
    if isinstance(value, (numbers.Number, numpy.generic, numpy.ndarray)) and not isinstance(value, str):
        return NotImplemented
    return value

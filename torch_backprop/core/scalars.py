"""Making a call's arguments plain, so that no functional, formula or kernel need know how else to write a number."""

import functools
import math
import numbers
import operator
import typing
from collections.abc import Callable
from itertools import chain, compress
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_backprop.core import paths

EVERYDAY = 65504
"""Every floating-point dtype holds a number up to this size."""

_IS_EVERYDAY = functools.partial(operator.ge, EVERYDAY)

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


_TRAITS = operator.attrgetter("layout", "is_nested", "dtype.is_complex")
_DENSE, _NUMBERS = frozenset([(torch.strided, False, False)]), frozenset((int, float))


@functools.lru_cache(maxsize=1024)
def _sorted_out(options: Slots, names: tuple[str, ...], *kinds: type) -> list[list[bool]] | None:
    """Which arguments are tensors, which numbers, and which sequences. None if any is something else."""
    groups = [[kind in group for kind in kinds] for group in ((Tensor, torch.nn.Parameter), _NUMBERS, (tuple, list))]
    slots = *range(len(kinds) - len(names)), *names
    others = {kind for kind, *found in zip(kinds, *groups, strict=True) if not any(found)}
    return groups if others <= {type(None), bool, str} and options.isdisjoint(compress(slots, groups[0])) else None


def are_plain(options: Slots, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Are these just dense tensors and everyday numbers, as they nearly always are? Its loops are in C."""
    values = *args, *kwargs.values()
    groups = _sorted_out(options, tuple(kwargs), *map(type, values))
    if groups is None or not _DENSE.issuperset(map(_TRAITS, compress(values, groups[0]))):
        return False
    found = *compress(values, groups[1]), *chain.from_iterable(compress(values, groups[2]))
    return _NUMBERS.issuperset(map(type, found)) and all(map(_IS_EVERYDAY, map(abs, found)))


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

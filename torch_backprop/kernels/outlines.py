"""A call's outline: its options and its tensors' shapes, by which the seam looks up the kernels for it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_backprop.core import Positions
from torch_backprop.memory.deferred import Deferred
from torch_backprop.memory.packing import Packed


@functools.cache
def outliner(*kinds: type) -> Callable[..., tuple[tuple[Any, ...], tuple[Tensor, ...]]]:
    """What takes arguments of these types apart: into their outline and their tensors.

    It is written out for each combination, because a loop over the arguments would be a tenth of all our Python.
    """
    parts = {
        Tensor: ("{0}.shape", "{0}"),
        Packed: ("{0}.order", "{0}.packed"),
        Positions: ("Positions, {0}.like.shape", "{0}.like"),
        Deferred: ("Deferred, {0}.expression or {0}.shape", "*(() if {0}.expression else {0}.operands)"),
    }
    rows = [parts.get(Tensor if issubclass(kind, Tensor) else kind, ("{0}", "*()")) for kind in kinds]
    outline, tensors = ("".join(f"{row[side].format(f'a{at}')}, " for at, row in enumerate(rows)) for side in (0, 1))
    names = ", ".join(f"a{at}" for at in range(len(kinds)))
    return eval(f"lambda {names}: (({outline}), ({tensors.replace('*(), ', '')}))", globals())

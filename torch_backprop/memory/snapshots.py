"""A recipe's own copies of its small arguments, which the program may change before backward.

On an accelerator each copy is a launch, and a norm has four such arguments. So those that nothing can change are not
copied, and a pass's parameters are copied together at its end.
"""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_backprop.core import paths
from torch_backprop.core.state import state
from torch_backprop.memory import ledger

_CONSTANT = "torch_backprop_constant"
_ALIGNMENT = 16  # bytes, which vendors' libraries may count on


def constant(tensor: Any) -> Any:
    """Declare that only our own ops will ever see this tensor, and that none of them writes to it."""
    if tensor is not None and not is_compiling():
        setattr(tensor, _CONSTANT, True)
    return tensor


class Snapshot(ledger.Holder):
    """`alias` shares a parameter's memory until that is written to, or the pass ends."""

    __slots__ = ("alias", "is_shared")

    def __init__(self, parameter: Tensor) -> None:
        self.tensor, self.alias, self.is_shared = None, parameter.data, True
        ledger.hold(self, parameter.untyped_storage())

    def before_write(self) -> None:
        if self.is_shared:
            self.alias.data, self.is_shared = self.alias.clone(), False


def take(tensor: Tensor) -> Tensor:
    if hasattr(tensor, _CONSTANT):
        return tensor
    if type(tensor) is torch.nn.Parameter and state.watch is not None and paths.accelerated(tensor):
        evenly = tensor.is_contiguous() and tensor.nbytes % _ALIGNMENT == 0
        if evenly and not ledger.has_escaped(tensor.untyped_storage()):
            state.watch.snapshots.append(snapshot := Snapshot(tensor))
            return snapshot.alias
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def complete(snapshots: list[Snapshot]) -> None:
    """Make the copies that are still owed, with one launch for each device and dtype."""
    groups = collections.defaultdict(list)
    while snapshots:
        if (snapshot := snapshots.pop()).is_shared:
            groups[snapshot.alias.device, snapshot.alias.dtype].append(snapshot.alias)
    for aliases in groups.values():
        copies = torch.cat([alias.view(-1) for alias in aliases]).split([alias.numel() for alias in aliases])
        for alias, copy in zip(aliases, copies, strict=True):
            alias.data = copy.view(alias.shape)

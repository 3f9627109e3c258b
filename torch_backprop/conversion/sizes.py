"""Which of a converted model's calls are left to PyTorch on an accelerator.

An op on a small tensor is over before our Python is, so the device would wait for us, and there is little memory to
save. Only the arguments decide, so a checkpoint's second run takes the same route as its first.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from torch_backprop.core import extensions, paths
from torch_backprop.core.routing import OPS
from torch_backprop.core.state import state
from torch_backprop.kernels import edits


def reach_of(twin: Any) -> edits.Reach:
    """The twin, the ops that it may apply, and their formulas."""
    enclosed = [cell.cell_contents for cell in twin.__wrapped__.__closure__ or ()]
    return edits.reach(twin.__wrapped__, (OPS[twin], *[each for each in enclosed if isinstance(each, type)]))


def _is_unedited(twin: Any) -> bool:
    """An edit takes effect at every size. A forward pass looks once."""
    known = {} if state.watch is None else state.watch.unedited
    if twin not in known:
        known[twin] = not reach_of(twin).edited
    return known[twin]


def is_left_to_stock(twin: Callable[..., Any], args: Sequence[Any]) -> bool:
    first: Any = args[0] if args else None
    if type(first) is Tensor and first.is_cpu and paths.policy_as_set() is None:
        return False
    parts = 1
    if type(first) in (list, tuple) and first:  # they are joined
        first, parts = first[0], len(first)
    if type(first) not in (Tensor, Parameter) or not paths.is_small(first, parts):
        return False
    for arg in args[1:]:
        if type(arg) is Tensor and arg.numel() > first.numel() and paths.accelerated(arg) and not paths.is_small(arg):
            return False
    return state.rules is None and _is_unedited(twin)


extensions.is_left_to_stock = is_left_to_stock

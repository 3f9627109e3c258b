"""The seam for whole ops. A fused op may save other things than our formula does, so it must run both passes.

A twin calls `core.stand_in(op, own, *args)`. A back end declares `@stands_in(op, device)` beside a function of
`(own, *args)`, which applies a Function of its own, or declines with `NotImplemented`. In the end `own` runs. So it
does under a rule, and once the op or anything that it reaches has been edited.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from torch_backprop.core import Function, devices, extensions, paths, private
from torch_backprop.core.state import state
from torch_backprop.kernels import ACCELERATOR, BACK_ENDS, devices_for, edits, load

K = TypeVar("K")

LEAST = 1 << 13  # elements, for a device's own back end

_declared: dict[str | None, dict[type[Function], Callable[..., Any]]] = collections.defaultdict(dict)

ROOTS: dict[type[Function], tuple[Any, ...]] = {}
"""For each op with a stand-in: the formulas that its twin calls beside it, and the classes of its options."""


def stands_in(op: type[Function], device: str = ACCELERATOR, reaches: tuple[Any, ...] = ()) -> Callable[[K], K]:
    def declare(function: Any) -> Any:
        _declared[device][op], ROOTS[op] = function, (*ROOTS.get(op, ()), *reaches)
        return function

    return declare


def fused_op(op: type[Function]) -> Callable[..., Any]:
    """What runs PyTorch's op in place of this one."""
    return _declared[ACCELERATOR][op]


def named_after(op: type[Function]) -> Callable[[type[K]], type[K]]:
    """A Function that stands in keeps the op's name, which autograd shows as `grad_fn`."""
    return lambda stand_in: type(op.__name__, (stand_in,), {"__module__": op.__module__})


def reaches_of(op: type[Function]) -> list[edits.Reach]:
    classes = [each for each in ROOTS[op] if isinstance(each, type)]
    return [edits.Reach(root, classes) for root in (op, *[each for each in ROOTS[op] if each not in classes])]


class _Verdict(NamedTuple):
    reaches: list[edits.Reach]
    edited: str | None


_verdicts: dict[type[Function], _Verdict] = {}


def _is_as_tested(op: type[Function]) -> bool:
    verdict = _verdicts.get(op)
    if verdict is None or not all(map(edits.Reach.is_current, verdict.reaches)):
        reaches = reaches_of(op)
        verdict = _verdicts[op] = _Verdict(reaches, next(filter(None, [each.edited for each in reaches]), None))
    return verdict.edited is None


def _has_own_back_end(x: Tensor, device: str | None) -> bool:
    if device not in BACK_ENDS or not (x.numel() >= LEAST or paths.forced()) or private.watched():
        return False
    load(device)
    return paths.plain(x)


def run(op: type[Function], own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if x.is_cpu and paths.policy_as_set() is None and _declared["cpu"] and op not in _declared["cpu"]:
        return own(*args, **kwargs)
    policy = paths.kernel_policy()
    for device in () if policy == "never" else devices_for(devices.type_of(x), policy):
        if not (device == ACCELERATOR or _has_own_back_end(x, device)) or op not in _declared[device]:
            continue
        is_traced = private.transforms_active() or private.recording_a_graph()
        if is_traced or (state.rules is not None and state.rules.covers(op)) or not _is_as_tested(op):
            break
        if (result := _declared[device][op](own, *args, **kwargs)) is not NotImplemented:
            return result
    return own(*args, **kwargs)


extensions.run_stand_in = run

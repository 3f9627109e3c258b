"""The seam between formulas and what runs in their place.

A back end imports a formula and declares, beside its kernel, `@implements(formula, ...)`. For each signature of a call,
the seam lists the kernels that suit it, those for its device first. They are tried in turn, and in the end the
formula runs as written. A kernel declines one call by returning `NotImplemented`. A device's kernel declines the whole
signature by raising `Unsuitable`.
"""

import functools
import importlib
import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_backprop.core import extensions, formula, paths, pointwise, private
from torch_backprop.core.state import state
from torch_backprop.kernels import edits, failures
from torch_backprop.kernels.outlines import outliner
from torch_backprop.memory.deferred import Deferred, computed
from torch_backprop.memory.packing import Packed, unpack

__all__ = ["Planner", "formula", "implements", "pointwise"]

K = TypeVar("K")

FLOAT32, WITH_BFLOAT16 = (torch.float32,), (torch.float32, torch.bfloat16)

ACCELERATOR = "accelerator"  # any device but the CPU

BACK_ENDS = {"cpu": "cpu", "cuda": "triton"}  # by device, loaded on first use. `aten` serves every device.
_LOADED_FROM = 16  # elements; no device's kernel takes fewer
_SIGNATURES = 2048  # remembered for each formula
_ALWAYS = functools.partial(bool, True)


class Planner(NamedTuple):
    """A kernel that is made once for each signature: `plan(*args)` returns what runs such calls."""

    plan: Callable[..., Any]


@dataclass(eq=False)
class Implementation:
    kernel: Callable[..., Any] | Planner
    device: str | None = None
    """One that is made of PyTorch's ops has `ACCELERATOR`, or None for any device."""
    dtypes: tuple[torch.dtype, ...] | None = None
    """Those that its floating-point tensors may have."""
    least: int = 1
    """It is worthwhile once some tensor has this many elements."""
    differentiable: bool = False
    """It needs no real memory, so it also runs under autograd, torch.func and tracers."""
    traced: bool = False
    """Likewise under torch.compile, where its formula must call no helper that could be replaced."""
    overwrites: bool = False
    """It takes `out=`, a tensor to write its first result over."""
    from_source: bool = False
    """It is derived from the formula as that stands, so it survives an edit."""
    compiles: tuple[type, ...] = ()
    """Likewise, but only for the methods of these classes."""
    fuses: bool = False
    """It is for the calls that have a `Deferred` argument, and for no others."""


def implements(target: Any, **options: Any) -> Callable[[K], K]:
    """Declare a kernel for a formula, or with `pointwise` as the target, for all such. See `Implementation`."""

    def declare(kernel: Any) -> Any:
        implementation = Implementation(kernel, **options)
        declared = original(target)
        if implementation.traced and not edits.Reach(declared).edited:
            declared.traced = declared.function, kernel
        (pointwise.for_all if target is pointwise else declared.own_implementations).append(implementation)
        return kernel

    return declare


def original(target: Any) -> Any:
    """A program may have replaced a formula before the back end came to import it."""
    for each in list(formula.declared):
        if getattr(sys.modules.get(each.__module__), each.__name__, None) is target:
            return each
    return target


def has_triton(device: str) -> bool:
    """PyTorch's wheels for Windows come without it. Its interpreter runs on the CPU."""
    runs = device == "cuda" or (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")
    return runs and importlib.util.find_spec("triton") is not None


@functools.cache
def devices_for(device: str, policy: str) -> tuple[str | None, ...]:
    """The values of `Implementation.device` that serve this type of device, the best first."""
    if device == "cpu" and policy not in paths.AS_AN_ACCELERATOR:
        return "cpu", None
    return ("cuda", ACCELERATOR, None) if policy != "aten" and has_triton(device) else (ACCELERATOR, None)


@functools.cache
def load(device: str) -> None:
    try:
        importlib.import_module(f"{__name__}.{BACK_ENDS[device]}")
    except Exception as error:  # such as without Numba
        failures.report(error, "a formula")


class Choice:
    """The kernels that suit one signature. It holds until something that the formula reaches is replaced."""

    def __init__(self, target: Any, args: tuple[Any, ...], tensors: Sequence[Tensor], policy: str) -> None:
        device = next((each.device.type for each in tensors if not each.is_cpu), "cpu")
        devices = [each for each in devices_for(device, policy) if not (state.stock_rounding and each in BACK_ENDS)]
        sizes = [each.numel() for each in tensors] or [0]
        fuses = Deferred in map(type, args)
        size = 0 if tensors and not min(sizes) else sys.maxsize if fuses or paths.forced() else max(sizes)
        if devices[0] in BACK_ENDS and size >= _LOADED_FROM and not private.watched():
            load(devices[0])
        floats = {each.dtype for each in tensors if each.is_floating_point()}
        listed = [each for each in target.implementations if each.fuses == fuses]
        served = [each for device in devices for each in listed if each.device == device]
        fitting = [each for each in served if each.dtypes is None or floats.issubset(each.dtypes)]
        suited = [each for each in fitting if size >= each.least]
        steps = {"it has no kernel": served, "no kernel for this dtype": fitting, "too small": suited}
        own = {why: any(each.device for each in left) for why, left in steps.items()}
        self.why = next((why for why in steps if not own[why]), "no kernel suits these shapes")
        self.ran: Implementation | None = None
        state.lost_trial = False
        reach = edits.reach(target, args, sum([each.compiles for each in suited], ())) if suited else None
        self.is_current = reach.is_current if reach else _ALWAYS
        if reach and not all(each.from_source for each in suited) and (edited := reach.edited):
            suited, self.why = [each for each in suited if each.from_source], f"{edited} was edited"
            if not any(each.device for each in suited):
                failures.report_edit(edited, target.__name__)
        self.name, self.fuses = target.__name__, fuses
        self.kernels: dict[Implementation, Any] = {each: each.kernel for each in suited}

    def run(self, args: tuple[Any, ...], tensors: Sequence[Tensor], in_memory: bool, out: Tensor | None) -> Any:
        for each, kernel in self.kernels.items():
            if not (
                in_memory or each.differentiable or (each.device == ACCELERATOR and paths.needs_no_history(tensors))
            ):
                continue
            writes = out is not None and each.overwrites
            try:
                if type(kernel) is Planner:
                    kernel = self.kernels[each] = kernel.plan(*args)
                result = None if writes else kernel(*args)
            except failures.Postponed:
                continue
            except Exception as error:
                if each.device not in BACK_ENDS or isinstance(error, torch.OutOfMemoryError):
                    raise
                self._drop(each, error)
                continue
            if writes:  # outside the `try`: once an input is written over, nothing else can take the call
                result = kernel(*args, out=out)
            if result is not NotImplemented:
                self.ran = each
                return result
        return NotImplemented

    def _drop(self, implementation: Implementation, error: Exception) -> None:
        self.kernels = {each: kernel for each, kernel in self.kernels.items() if each is not implementation}
        if not isinstance(error, failures.Unsuitable):
            failures.report(error, self.name)
            self.why = "its kernel failed"
        elif not self.kernels:
            self.is_current = _ALWAYS
        if state.lost_trial:
            self.why = "the library is faster here"


def _runs_while_watched(implementation: Implementation) -> bool:
    return implementation.differentiable or implementation.device == ACCELERATOR


# All else that a choice depends on.
_SETTINGS = paths.policy_as_set, torch.get_num_threads, private.watched, torch.is_grad_enabled


def run(target: Any, args: tuple[Any, ...], out: Tensor | None, is_observed: bool = False) -> Any:
    if state.chain is not None:
        return state.chain(target, args)
    if state.observer is not None and not is_observed:
        return state.observer(target, args, out)
    try:
        outline, tensors = outliner(*map(type, args))(*args)
        known = target.choices.get(key := (outline, state.stock_rounding, *map(operator.call, _SETTINGS)))
    except TypeError:  # a size is a symbol
        known = key = None
    except RuntimeError:  # a nested tensor has no shape
        return _declined(target, args)
    if known and known[0](*tensors) and all(map(Tensor.data_ptr, tensors)) and (choice := known[1]).is_current():
        result = choice.run(args, tensors, True, out) if choice.kernels else NotImplemented
    elif type(target) is not pointwise and Packed in map(type, args):
        return run(target, tuple(map(unpack, args)), out, is_observed)
    else:
        choice, in_memory = _choose(target, args, tensors, key)
        result = choice.run(args, tensors, in_memory, out) if choice else NotImplemented
    target.last = choice
    return _declined(target, args) if result is NotImplemented and (not choice or choice.fuses) else result


def _choose(target: Any, args: tuple[Any, ...], tensors: Sequence[Tensor], outline: Any) -> tuple[Choice | None, bool]:
    """With whether a kernel may read the tensors. If so, a guard will recognise the next such call."""
    policy, watched = paths.kernel_policy(), private.watched() or outline is None
    if policy == "never" or (watched and not any(map(_runs_while_watched, target.implementations))):
        return None, False
    try:
        key = outline and (outline[:-1], watched, *[(each.stride(), each.dtype, each.device) for each in tensors])
        choice = None if key is None else target.choices.get(key)
    except TypeError:  # a stride is a symbol
        choice, watched, key = None, True, None
    except RuntimeError:  # a sparse tensor has no strides
        return None, False
    if choice is None or not choice.is_current():
        if len(target.choices) >= _SIGNATURES:
            target.choices.clear()
        choice = target.choices[key] = Choice(target, args, tensors, policy)
    if in_memory := not watched and paths.in_memory(tensors):
        target.choices[outline] = private.guard_for(tensors), choice
    return choice, in_memory


def _declined(target: Any, args: tuple[Any, ...]) -> Any:
    """The formula as written cannot take a `Deferred`, and other kernels may take its value."""
    if Deferred not in map(type, args):
        return NotImplemented
    if type(target) is pointwise:
        return target.run(args[1], tuple(map(computed, args[2:])), None)
    return target(*map(computed, args))


def explanation(target: Any, as_written: bool) -> tuple[str, str]:
    """What ran this formula's last call, and unless it was a kernel of ours, why."""
    if (choice := target.last) is None:
        return "formula", "kernels are switched off"
    if as_written or choice.ran is None:
        return "formula", choice.why
    return ("kernel", "") if choice.ran.device in BACK_ENDS else ("PyTorch", choice.why)


extensions.run_kernel = run

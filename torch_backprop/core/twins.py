"""`twin`: what makes a functional a drop-in for its namesake in PyTorch."""

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from torch_backprop.core import devices, extensions, private
from torch_backprop.core.function import Function
from torch_backprop.core.interrupts import without_autocast
from torch_backprop.core.routing import OPS, past_the_mode, route
from torch_backprop.core.scalars import EVERYDAY, Slots, are_plain, as_plain, option_slots
from torch_backprop.core.state import state

P = ParamSpec("P")
R = TypeVar("R")

TWINS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""PyTorch's functions, each mapped to ours."""

MODULES: dict[type[nn.Module], tuple[Callable[..., Any], ...]] = {}
"""Each module that has a twin, or is one of our own, and the functionals that it stands for."""

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Autocast(enum.Enum):
    """What autocast does to an op's inputs, on the CPU and on other devices."""

    KEEP = ("keep", "keep")
    LOWER = ("lower", "lower")
    FLOAT32 = ("float32", "float32")
    FLOAT32_ON_CPU = ("float32", "keep")
    FLOAT32_OFF_CPU = ("keep", "float32")
    REFUSED_OFF_CPU = ("float32", "refuse")

    def where_listed(self, operator: str) -> "ByDevice":
        """For an op that PyTorch lists for some accelerators and not others, or only in some of its versions."""
        unlisted = [each for each in ("cuda", "mps", "xpu") if not private.has_autocast_rule(operator, each)]
        return ByDevice(self, dict.fromkeys(unlisted, Autocast.KEEP))


class ByDevice(NamedTuple):
    usual: Autocast
    exceptions: dict[str, Autocast]


def twin(
    stock: Callable[..., Any],
    op: type[Function] | None = None,
    *modules: type[nn.Module],
    autocast: Autocast | ByDevice | None = Autocast.KEEP,
    lead: int = 0,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Declare a functional the twin of `stock`, whose signature it shares. It applies `op`, and `modules` call it.

    The functional sees only dense tensors, already cast for autocast, and Python's own numbers. Argument number `lead`
    is floating-point and not empty. It returns `NotImplemented` for arguments that it does not cover, and `stock` runs
    instead. That includes invalid arguments, which therefore raise exactly what PyTorch raises.

    A functional that is composed of others passes `autocast=None`, which leaves autocast on for them.
    """

    def decorate(ours: Callable[P, R]) -> Callable[P, R]:
        lead_name, options = ours.__code__.co_varnames[lead], option_slots(ours)

        @functools.wraps(ours)
        def functional(*args: Any, **kwargs: Any) -> R:
            compiling = is_compiling()
            if not compiling and has_torch_function_unary(None):
                # Comes back here with the mode set aside, or `convert` would intercept the primitives too.
                return past_the_mode(functional, args, kwargs)
            x = args[lead] if len(args) > lead else kwargs.get(lead_name)
            if not isinstance(x, Tensor):
                x = x[0] if isinstance(x, (list, tuple)) and x and isinstance(x[0], Tensor) else None
            result: Any = NotImplemented
            stays_stock = private.exporting() if compiling else private.jit_tracing() or state.stock_only
            if x is not None and x.dtype in _FLOATS and not stays_stock:
                given, named = args, kwargs
                if compiling or not are_plain(options, args, kwargs):
                    given = _prepared(enumerate(args), args, options, x)
                    named = _prepared(kwargs.items(), kwargs, options, x) if kwargs else kwargs
                if given is None or named is None or x.numel() == 0:
                    pass
                elif autocast is not None and private.autocast_active():
                    result = with_autocast(autocast, ours, x, *given, **named)
                else:
                    result = ours(*given, **named)
            if result is not NotImplemented:
                return result
            return stock(*args, **kwargs) if compiling else extensions.memory.call_stock(stock, args, kwargs)

        functional.__module__ = "torch_backprop.nn.functional"  # where pickle will look for it
        if "<locals>" in ours.__qualname__:  # one of several, such as conv2d
            functional.__name__ = functional.__qualname__ = stock.__name__
        vars(functional).update(__prepare_scriptable__=functools.partial(_refuse_torchscript, functional.__name__))
        TWINS[stock], OPS[functional] = functional, op
        for module in modules:
            MODULES[module] = (*MODULES.get(module, ()), functional)
        route(functional, stock)
        return functional

    return decorate


def _refuse_torchscript(name: str) -> None:
    raise TypeError(
        f"TorchScript cannot compile our {name}. Call PyTorch's, which torch_backprop.convert routes to ours, "
        "and call torch_backprop.revert on a model before scripting it"
    )


def _prepared(items: Iterable[tuple[Any, Any]], values: Any, options: Slots, x: Tensor) -> Any:
    """The arguments, or the items of one, with their numbers made plain. None if only PyTorch should see them."""
    for slot, value in items:
        kind = type(value)
        if value is None or kind is bool or kind is str:
            continue
        if (kind is int or kind is float) and (is_compiling() or -EVERYDAY <= value <= EVERYDAY):
            continue
        if isinstance(value, (tuple, list)):
            plain = _prepared(enumerate(value), value, frozenset(), x)
            plain = NotImplemented if plain is None else plain
        elif not _ordinary(value):
            return None
        elif slot in options or not isinstance(value, Tensor):
            plain = as_plain(value, slot in options, x.dtype)
        else:
            continue
        if plain is NotImplemented:
            return None
        if plain is not value:
            values = dict(values) if isinstance(values, dict) else list(values)
            values[slot] = plain
    return values


def _ordinary(value: Any) -> bool:
    """Sparse, nested, complex and subclassed tensors have rules of their own, which PyTorch knows."""
    if not isinstance(value, Tensor):
        return not isinstance(value, torch.fx.Proxy)
    kind = type(value)
    if kind is not Tensor and kind is not torch.nn.Parameter and _foreign(kind):
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_complex())


def _foreign(kind: type[Tensor]) -> bool:
    return kind not in private.TRACING_TENSORS and private.overrides_operators(kind)


def autocasting(x: Tensor) -> bool:
    return private.autocast_active() and not x.is_meta and torch.is_autocast_enabled(devices.type_of(x))


def with_autocast(
    policy: Autocast | ByDevice, function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """`function(*args, **kwargs)`, with its arguments cast as autocast would on the device of `x`, and autocast off."""
    if not autocasting(x):
        return function(*args, **kwargs)
    device = devices.type_of(x)
    policy = policy.exceptions.get(device, policy.usual) if isinstance(policy, ByDevice) else policy
    action = policy.value[0 if x.is_cpu else 1]
    if action == "refuse":
        return NotImplemented
    dtype = torch.get_autocast_dtype(device) if action == "lower" else torch.float32

    def cast(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            return [cast(each) for each in value]
        eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not torch.float64
        return value.to(dtype) if eligible and value.dtype is not dtype else value

    if action != "keep":
        args, kwargs = tuple([cast(arg) for arg in args]), {name: cast(arg) for name, arg in kwargs.items()}
    if not is_compiling() and not private.tracer_active():
        return without_autocast(device, functools.partial(function, *args, **kwargs))
    with torch.autocast(device, enabled=False):  # the form that tracers know
        return function(*args, **kwargs)

"""`twin`: what makes a functional a drop-in for its namesake in PyTorch."""

import enum
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from torch_backprop.core import private
from torch_backprop.core.routing import past_the_mode, route
from torch_backprop.core.switch import Switch

P = ParamSpec("P")
R = TypeVar("R")

TWINS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""PyTorch's functions, each mapped to ours."""

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Autocast(enum.Enum):
    """What autocast does to an op's inputs, on the CPU and on other devices."""

    KEEP = ("keep", "keep")
    LOWER = ("lower", "lower")
    FLOAT32 = ("float32", "float32")
    FLOAT32_ON_CPU = ("float32", "keep")
    FLOAT32_OFF_CPU = ("keep", "float32")
    REFUSED_OFF_CPU = ("float32", "refuse")


stock_only = Switch()
"""While it is on, every twin runs PyTorch's own op."""


def twin(
    stock: Callable[..., Any], autocast: Autocast | None = Autocast.KEEP, lead: int = 0
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Declare a functional the twin of `stock`, whose signature it shares.

    The functional sees only dense tensors, already cast for autocast. Argument number `lead` is floating-point and not
    empty. It returns `NotImplemented` for arguments that it does not cover, and `stock` runs instead. That includes
    invalid arguments, which therefore raise exactly what PyTorch raises.

    A functional that is composed of others passes `autocast=None`, which leaves autocast on for them.
    """

    def decorate(ours: Callable[P, R]) -> Callable[P, R]:
        lead_name = ours.__code__.co_varnames[lead]

        @functools.wraps(ours)
        def functional(*args: P.args, **kwargs: P.kwargs) -> R:
            compiling = is_compiling()
            if not compiling and has_torch_function_unary(None):
                # Comes back here with the mode set aside, or `convert` would intercept the primitives too.
                return past_the_mode(functional, args, kwargs)
            x = args[lead] if len(args) > lead else kwargs.get(lead_name)
            if not isinstance(x, Tensor):
                x = x[0] if isinstance(x, (list, tuple)) and x and isinstance(x[0], Tensor) else None
            result: Any = NotImplemented
            if (
                x is not None
                and x.dtype in _FLOATS
                and _ordinary((*args, *kwargs.values()) if kwargs else args)
                and x.numel() > 0
                and (compiling or not stock_only.is_on)
            ):
                if autocast is not None and private.autocast_active():
                    result = with_autocast(autocast, ours, x, *args, **kwargs)
                else:
                    result = ours(*args, **kwargs)
            return stock(*args, **kwargs) if result is NotImplemented else result

        if "<locals>" in ours.__qualname__:  # one of a family, such as conv2d: pickle finds it by this name
            functional.__name__ = functional.__qualname__ = stock.__name__
        TWINS[stock] = functional
        route(functional, stock)
        return functional

    return decorate


def _ordinary(values: Any) -> bool:
    """Sparse, nested, complex and subclassed tensors have rules of their own, which PyTorch knows."""
    for value in values:
        kind = type(value)
        if value is None or kind is int or kind is float or kind is bool:
            continue
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested or value.is_complex():
                return False
            if kind is not Tensor and kind is not torch.nn.Parameter and _foreign(kind):
                return False
        elif isinstance(value, tuple):
            if value and isinstance(value[0], Tensor) and not _ordinary(value):
                return False
        elif isinstance(value, torch.fx.Proxy) or (isinstance(value, list) and not _ordinary(value)):
            return False
    return True


def _foreign(kind: type[Tensor]) -> bool:
    return kind not in private.TRACING_TENSORS and private.overrides_operators(kind)


def autocasting(x: Tensor) -> bool:
    return private.autocast_active() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def with_autocast(policy: Autocast, function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, with its arguments cast as autocast would on the device of `x`, and autocast off."""
    if not autocasting(x):
        return function(*args, **kwargs)
    action, device = policy.value[0 if x.is_cpu else 1], x.device.type
    if action == "refuse":
        return NotImplemented
    dtype = torch.get_autocast_dtype(device) if action == "lower" else torch.float32

    def cast(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            return [cast(each) for each in value]
        eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not torch.float64
        return value.to(dtype) if eligible and action != "keep" else value

    with torch.autocast(device, enabled=False):
        return function(*[cast(arg) for arg in args], **{name: cast(arg) for name, arg in kwargs.items()})


def twin_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Our version of a function that a module keeps as an attribute, or else that function."""
    return function if isinstance(function, torch.nn.Module) else TWINS.get(function, function)

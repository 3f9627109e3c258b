"""Running a module's `forward` as its settings say: under its rules, routed, or just as it is."""

import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_backprop.conversion import inference
from torch_backprop.core import private, routing
from torch_backprop.core.state import Scope, state
from torch_backprop.memory import policy
from torch_backprop.nn.twin_modules import may_take_fast_path


class Settings(NamedTuple):
    scope: Scope | None = None  # None unless it is converted or excluded
    rules: tuple[Any, ...] = ()  # each is a `rules.interception.Binding`


SETTINGS, STOCK = "_torch_backprop", Settings()


def settings_of(module: Module) -> Settings:
    return vars(module).get(SETTINGS, STOCK)


def run(module: Module, previous: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """`previous` is the instance's own `forward`, if it has one."""
    forward, given = (type(module).forward, (module, *args)) if previous is None else (previous, args)
    settings = module.__dict__.get(SETTINGS, STOCK)
    if is_dynamo_compiling() or private.compiler_callback() is not None:
        if settings.rules:  # it runs uncompiled, and `fullgraph=True` raises
            return torch.compiler.disable(run)(module, previous, args, kwargs)
        if not is_dynamo_compiling() and _compiler_would_miss(forward):
            return _compiled(forward, given, kwargs)
        return forward(*given, **kwargs)
    if settings.rules:

        def converted(*args: Any, **kwargs: Any) -> Any:
            return _converted(module, settings.scope, forward, (module, *args) if previous is None else args, kwargs)

        return settings.rules[0].run(module, forward, converted, args, kwargs)
    return _converted(module, settings.scope, forward, given, kwargs)


def _converted(module: Module, scope: Scope | None, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if scope is None:
        return forward(*args, **kwargs)
    if not module.training and may_take_fast_path(module, args, kwargs):
        return routing.unrouted(forward, *args, **kwargs)
    is_watched = state.watch is not None and (routing.is_innermost() or routing.is_routing())
    if not is_watched and (private.module_is_traced() or private.recording_a_graph()):
        return forward(*args, **kwargs)
    if not is_grad_enabled():
        scope = inference.narrowed(scope, module, args[1:] if args and args[0] is module else args)
    if not (scope.on or routing.is_routing()):
        return forward(*args, **kwargs)
    if is_watched or not (scope.on and is_grad_enabled()) or _is_one_layer(module, forward):
        return routing.enter(scope, forward, args, kwargs)
    return policy.watched((*args, *kwargs.values()), routing.enter, scope, forward, args, kwargs)


def _is_one_layer(module: Module, forward: Any) -> bool:
    """It has no writes to watch for. As a pass of its own, it could not share recipes with the next layer."""
    return _is_pytorchs(forward) and not private.has_children(module)


def _is_pytorchs(forward: Any) -> bool:
    return type(forward) is FunctionType and forward.__module__.startswith("torch.nn.")


def _compiler_would_miss(forward: Any) -> bool:
    """torch.compile starts at no frame of `torch.nn`. It adds one of its own, but only for a true method."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith((__package__, Module.__module__)):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == private.COMPILER_ENTRANCE and _is_pytorchs(forward)


def _compiled(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


# All modules share these frames, so torch.compile would soon reach its limit of versions for them.
for _function in (run, _compiler_would_miss, _is_pytorchs):
    private.never_compile_alone(_function.__code__)

"""Standing in front of a module's `forward`, for `convert` and for rules, without touching its class.

The interceptor is an attribute of the instance. It calls whatever `forward` the module had, and to other tools it looks
like that method. What it should do is in the module's `Settings`, so it still obeys once a tool has wrapped it.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_backprop.conversion import inference
from torch_backprop.conversion.inference import LARGE
from torch_backprop.core import ledger, private, routing
from torch_backprop.core.paths import policy_as_set
from torch_backprop.core.private import compiler_callback, function_mode_count, jit_tracing
from torch_backprop.core.twin_modules import may_take_fast_path


class Settings(NamedTuple):
    scope: routing.Scope | None = None  # None unless it is converted or excluded
    rules: tuple[Any, ...] = ()  # each is a `rules.interception.Binding`


_SETTINGS, _STOCK, _SCRIPT_HOOK = "_torch_backprop", Settings(), "__prepare_scriptable__"


def settings_of(module: Module) -> Settings:
    return vars(module).get(_SETTINGS, _STOCK)


def configure(module: Module, **changes: Any) -> None:
    """Change the module's settings. It has an interceptor for as long as it needs one."""
    attributes, settings = vars(module), settings_of(module)._replace(**changes)
    forward = attributes.get("forward")
    if settings_of(module).rules:
        attributes.pop(_SCRIPT_HOOK, None)
    if settings.rules:
        attributes[_SCRIPT_HOOK] = settings.rules[0].use.refuse_to_be_traced
    if settings != _STOCK:
        attributes[_SETTINGS] = settings
        if not (isinstance(forward, Interceptor) and forward.__self__ is module):
            install(module, forward)
        return
    for name in (_SETTINGS, *_COPIERS):
        attributes.pop(name, None)
    while isinstance(forward, Interceptor):
        forward = attributes.pop("forward").previous
        attributes.update({} if forward is None else {"forward": forward})


def install(module: Module, previous: Callable[..., Any] | None = None) -> None:
    if previous is None and not isinstance(inspect.getattr_static(type(module), "forward"), FunctionType):
        previous = module.forward  # such as a static method
    interceptor = Interceptor(module, previous)
    vars(module).update({name: functools.partial(copier, interceptor) for name, copier in _COPIERS.items()})
    vars(module)["forward"] = interceptor


def _entrance(module: Module, previous: Callable[..., Any] | None) -> Any:
    """What runs in place of `forward`.

    It refers to the module weakly, because only the garbage collector could free a cycle. A program may keep
    `model.forward` and drop the model, whose attributes then pass to a stand-in.
    """
    kind, attributes, stand_ins = type(module), vars(module), list[Module]()
    reference, has_kernel = weakref.ref(module, lambda _: _let_go(attributes)), isinstance(module, inference.FASTER)

    def owner() -> Module:
        module = reference()
        if module is None and not stand_ins:
            stand_ins.append(object.__new__(kind))
            vars(stand_ins[0]).update(attributes)
        return stand_ins[0] if module is None else module

    def entrance(*args: Any, **kwargs: Any) -> Any:
        module = reference()
        if (  # Decoding makes a thousand small calls for each token, which leaves no time to call a helper.
            is_grad_enabled()
            or module is None
            or module.training
            or is_dynamo_compiling()
            or compiler_callback() is not None
            or function_mode_count()
            or policy_as_set()
            or module.__dict__.get(_SETTINGS, _STOCK).rules
            or (has_kernel and args and type(args[0]) is Tensor and (jit_tracing() or args[0].numel() >= LARGE))
        ):
            return _run(owner() if module is None else module, previous, args, kwargs)
        return type(module).forward(module, *args, **kwargs) if previous is None else previous(*args, **kwargs)

    vars(entrance).update(owner=owner, previous=previous)
    private.never_compile_alone(entrance.__code__)
    return entrance


def _let_go(attributes: dict[str, Any]) -> None:
    for name in ("forward", *_COPIERS):
        attributes.pop(name, None)


class Interceptor(functools.partial[Any]):
    """As a partial of a plain function, it lets torch.compile share one graph among the modules of a kind."""

    def __new__(cls, module: Module, previous: Callable[..., Any] | None) -> Interceptor:
        return super().__new__(cls, _entrance(module, previous))

    @property
    def previous(self) -> Callable[..., Any] | None:
        """The instance's own `forward`, if it had one."""
        return vars(self.func)["previous"]

    @property
    def __self__(self) -> Module:
        return vars(self.func)["owner"]()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self.__self__
        return type(module).forward.__get__(module) if self.previous is None else self.previous

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this, and binds the result to the module."""
        previous = self.previous

        def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            return _run(module, previous, args, kwargs)

        vars(forward).update(__signature__=inspect.signature(getattr(self.__wrapped__, "__func__", forward)))
        return forward

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript needs `inspect.getfile`, which takes only a method. torch.compile must not take it for one."""
        asking = sys._getframe(1).f_back
        return MethodType if asking is not None and asking.f_code.co_name == "getfile" else type(self)

    def __getattr__(self, name: str) -> Any:
        """TorchScript and torch.export read the method's name, code and globals."""
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return Interceptor, (self.__self__, self.previous)


def _run(module: Module, previous: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
    forward, given = (type(module).forward, (module, *args)) if previous is None else (previous, args)
    settings = module.__dict__.get(_SETTINGS, _STOCK)
    if is_dynamo_compiling() or compiler_callback() is not None:
        if settings.rules:  # it runs uncompiled, and `fullgraph=True` raises
            return torch.compiler.disable(_run)(module, previous, args, kwargs)
        if not is_dynamo_compiling() and _compiler_would_miss(forward):
            return _compiled(forward, given, kwargs)
        return forward(*given, **kwargs)
    if settings.rules:

        def converted(*args: Any, **kwargs: Any) -> Any:
            return _converted(module, settings.scope, forward, (module, *args) if previous is None else args, kwargs)

        return settings.rules[0].run(module, forward, converted, args, kwargs)
    return _converted(module, settings.scope, forward, given, kwargs)


def _converted(module: Module, scope: routing.Scope | None, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if scope is None:
        return forward(*args, **kwargs)
    if not module.training and may_take_fast_path(module, args, kwargs):
        return routing.unrouted(forward, *args, **kwargs)
    is_watched = ledger.current.watch is not None and (routing.is_innermost() or routing.is_routing())
    if not is_watched and (private.module_is_traced() or private.recording_a_graph()):
        return forward(*args, **kwargs)
    if not is_grad_enabled():
        scope = inference.narrowed(scope, module, args[1:] if args and args[0] is module else args)
    if not (scope.on or routing.is_routing()):
        return forward(*args, **kwargs)
    if is_watched or not (scope.on and is_grad_enabled()) or _is_one_layer(module, forward):
        return routing.enter(scope, forward, args, kwargs)
    return routing.enter_watched(scope, forward, args, kwargs)


def _is_one_layer(module: Module, forward: Any) -> bool:
    """It has no writes to watch for. As a pass of its own, it could not share recipes with the next layer."""
    return _is_pytorchs(forward) and not private.has_children(module)


def _is_pytorchs(forward: Any) -> bool:
    return type(forward) is FunctionType and forward.__module__.startswith("torch.nn.")


def _compiler_would_miss(forward: Any) -> bool:
    """torch.compile starts at no frame of `torch.nn`. It adds one of its own, but only for a true method."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, Module.__module__):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == private.COMPILER_ENTRANCE and _is_pytorchs(forward)


def _compiled(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


# All modules share these frames, so torch.compile would soon reach its limit of versions for them.
for _function in (_run, _compiler_would_miss, _is_pytorchs):
    private.never_compile_alone(_function.__code__)


# A shallow copy and a DataParallel replica take the module's attributes as they are, so each needs a new interceptor.


def _replica(interceptor: Interceptor) -> Module:
    replica = private.replicate(module := interceptor.__self__)
    install(replica, interceptor.previous)
    if vars(module).get("forward") is not interceptor:  # a tool has wrapped it
        vars(replica).update(forward=module.forward)
    return replica


def _reduced(interceptor: Interceptor, protocol: int) -> Any:
    module = interceptor.__self__
    ours = {*_COPIERS, *["forward"] * (vars(module).get("forward") is interceptor and interceptor.previous is None)}

    def without_ours(state: Any) -> Any:
        is_attributes = isinstance(state, dict) and _SETTINGS in state
        return {name: value for name, value in state.items() if name not in ours} if is_attributes else state

    reduction: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    constructor, args, *rest = reduction
    return rebuilt, (constructor, *map(without_ours, args)), *map(without_ours, rest)


def rebuilt(constructor: Callable[..., Module], *args: Any) -> Module:
    """Pickled models name this function."""
    install(module := constructor(*args))
    return module


_COPIERS: dict[str, Callable[..., Any]] = {private.REPLICATE: _replica, "__reduce_ex__": _reduced}

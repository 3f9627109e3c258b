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
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_backprop.conversion import inference
from torch_backprop.conversion.inference import LARGE, ONLY_RANDOM
from torch_backprop.conversion.running import SETTINGS, STOCK, run, settings_of
from torch_backprop.core import private, routing
from torch_backprop.core.paths import policy_as_set
from torch_backprop.core.private import compiler_callback, function_mode_count, jit_tracing
from torch_backprop.core.state import EVERYTHING, state

_SCRIPT_HOOK = "__prepare_scriptable__"
_WITHIN_TRAIN_MODE = ONLY_RANDOM, EVERYTHING


def configure(module: Module, **changes: Any) -> None:
    """Change the module's settings. It has an interceptor for as long as it needs one."""
    attributes, settings = vars(module), settings_of(module)._replace(**changes)
    forward = attributes.get("forward")
    if settings_of(module).rules:
        attributes.pop(_SCRIPT_HOOK, None)
    if settings.rules:
        attributes[_SCRIPT_HOOK] = settings.rules[0].use.refuse_to_be_traced
    if settings != STOCK:
        attributes[SETTINGS] = settings
        if not (isinstance(forward, Interceptor) and forward.__self__ is module):
            install(module, forward)
        return
    for name in (SETTINGS, *_COPIERS):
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
        settings = STOCK if module is None else module.__dict__.get(SETTINGS, STOCK)
        # Decoding makes a thousand small calls for each token, which leaves no time to call a helper.
        if is_grad_enabled():
            if not (is_dynamo_compiling() or settings.rules or previous is not None or compiler_callback() is not None):
                is_inner = state.watch is not None and settings.scope == state.scope and routing.is_innermost()
                if is_inner and module is not None and module.training:
                    return routing.enter(state.scope, type(module).forward, (module, *args), kwargs)
        elif not (
            module is None
            or settings.rules
            or is_dynamo_compiling()
            or compiler_callback() is not None
            or policy_as_set()
            or (has_kernel and args and type(args[0]) is Tensor and (jit_tracing() or args[0].numel() >= LARGE))
        ):
            if not (module.training or function_mode_count()):
                return type(module).forward(module, *args, **kwargs) if previous is None else previous(*args, **kwargs)
            if module.training and previous is None and (state.scope, settings.scope) == _WITHIN_TRAIN_MODE:
                return routing.enter(ONLY_RANDOM, type(module).forward, (module, *args), kwargs)
        return run(owner() if module is None else module, previous, args, kwargs)

    vars(entrance).update(owner=owner, previous=previous)
    private.never_compile_alone(entrance.__code__)
    return entrance


def _let_go(attributes: dict[str, Any]) -> None:
    for name in ("forward", *_COPIERS):
        attributes.pop(name, None)


class Interceptor(functools.partial[Any]):
    """As a partial of a plain function, it lets torch.compile share one graph among the modules of a kind."""

    def __new__(cls, module: Module, previous: Callable[..., Any] | None) -> Interceptor:
        self = super().__new__(cls, _entrance(module, previous))
        self.__doc__ = (type(module).forward if previous is None else previous).__doc__
        return self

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
            return run(module, previous, args, kwargs)

        signature = inspect.signature(self.__wrapped__)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward).update(__signature__=signature.replace(parameters=[first, *signature.parameters.values()]))
        return forward

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`inspect` takes it for a method, which TorchScript needs. torch.compile must not."""
        return MethodType if sys._getframe(1).f_globals is vars(inspect) else type(self)

    def __getattr__(self, name: str) -> Any:
        """TorchScript and torch.export read the method's name, code and globals."""
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return Interceptor, (self.__self__, self.previous)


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
        is_attributes = isinstance(state, dict) and SETTINGS in state
        return {name: value for name, value in state.items() if name not in ours} if is_attributes else state

    reduction: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    constructor, args, *rest = reduction
    return rebuilt, (constructor, *map(without_ours, args)), *map(without_ours, rest)


def rebuilt(constructor: Callable[..., Module], *args: Any) -> Module:
    """Pickled models name this function."""
    install(module := constructor(*args))
    return module


_COPIERS: dict[str, Callable[..., Any]] = {private.REPLICATE: _replica, "__reduce_ex__": _reduced}

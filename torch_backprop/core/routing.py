"""The one mode that sends a forward pass's calls to our twins, for `convert`, for rules and for twin modules."""

import functools
import inspect
import math
import re
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from torch_backprop.core import ledger, modes, paths, private, recycling, replay, writes
from torch_backprop.core.function import Function
from torch_backprop.core.interrupts import with_attribute


class _Route(NamedTuple):
    twin: Callable[..., Any]
    keywords: frozenset[str]
    positional: float  # the most that it takes
    only_with_gradients: bool


_ROUTES: dict[Any, _Route] = {}
_OURS: set[Any] = set()


def route(twin: Callable[..., Any], *spellings: Any, only_with_gradients: bool = False) -> None:
    """Send these functions to `twin`. Calls with arguments that it lacks, such as `out=`, stay with PyTorch."""
    parameters = inspect.signature(twin).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    positional = (
        math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    )
    keywords = frozenset(parameter.name for parameter in parameters)
    _ROUTES.update(dict.fromkeys(spellings, _Route(twin, keywords, positional, only_with_gradients)))
    _OURS.add(twin)


def is_ours(function: Any) -> bool:
    return function in _OURS


def twin_for(function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Our function for this call of one of PyTorch's, if we have one that takes these arguments."""
    if function not in _ROUTES:
        return None
    twin, keywords, positional, only_with_gradients = _ROUTES[function]
    wanted = not only_with_gradients or records_history((*args, *kwargs.values()))
    return twin if wanted and len(args) <= positional and keywords.issuperset(kwargs) else None


def records_history(values: Iterable[Any]) -> bool:
    for value in values:
        if (
            value.requires_grad
            if isinstance(value, Tensor)
            else type(value) in (list, tuple) and records_history(value)
        ):
            return torch.is_grad_enabled()
    return False


@functools.cache
def stem(name: str) -> str:
    """What a layer's names have in common: "conv" for Conv2d, conv2d and ConvFunction."""
    return re.sub(r"([123]d)?(withindices|function)?$", "", name.lower().replace("_", ""))


class Scope(NamedTuple):
    """Which of a module's calls go to our twins."""

    on: bool = True
    excluded: frozenset[str] = frozenset()  # by stem
    only: Callable[[Any, Any, dict[str, Any]], bool] | None = None

    def takes(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        wanted = self.on and (self.only is None or self.only(function, args, kwargs))
        return wanted and not (self.excluded and stem(function.__name__) in self.excluded)


EVERYTHING, NOTHING = Scope(), Scope(on=False)


class Rules(Protocol):
    """The rules of the module that is running."""

    def want(self, function: Any) -> bool: ...

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def replace(self, op: type[Function], args: tuple[Any, ...]) -> tuple[type[Function], tuple[Any, ...]]:
        """Given an op and its arguments, those to apply instead."""


class _Current(threading.local):
    scope = NOTHING
    rules: Rules | None = None


current = _Current()


class _Routing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        scope, rules = current.scope, current.rules
        if rules is not None and rules.want(function):
            return rules.call(function, args, kwargs)
        if function in _ROUTES and (scope == EVERYTHING or scope.takes(function, args, kwargs)):
            twin = twin_for(function, args, kwargs)
            if twin is not None and not rerun_would_miss(enter.__code__):
                return twin(*args, **kwargs)
        if function in _OURS or ledger.current.watch is None:
            return function(*args, **kwargs)
        if getattr(function, "__name__", "") == "__get__" and function not in writes.ESCAPES:
            return function(*args, **kwargs)
        if scope.on:
            return replay.call_stock(function, args, kwargs)
        writes.announce(function, args, kwargs)  # a part that is left alone may still edit what others saved
        return function(*args, **kwargs)


_MODE = _Routing()


def is_routing() -> bool:
    return any(mode is _MODE for mode in private.function_modes())


def is_innermost() -> bool:
    return private.innermost_function_mode() is _MODE


def under_the_mode(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs) if is_innermost() else modes.under(_MODE, function, args, kwargs)


def enter(scope: Scope, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a module's forward with these calls routed."""
    if scope == current.scope and private.innermost_function_mode() is _MODE:
        return forward(*args, **kwargs)
    return with_attribute(current, "scope", scope, under_the_mode, forward, args, kwargs)


def enter_watched(scope: Scope, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Likewise, as a whole forward pass, in which replay is told of every write."""
    activations = [x for x in (*args, *kwargs.values()) if type(x) is Tensor and x.requires_grad and paths.plain(x)]
    watch = ledger.Watch([x.untyped_storage() for x in activations])

    def watched() -> Any:
        result = with_attribute(ledger.current, "watch", watch, enter, scope, forward, args, kwargs)
        watch.end()
        return result

    return recycling.in_forward_pass(watched)


_RERUNNERS = (torch.utils.checkpoint.__file__, torch.autograd.function.__file__)


def rerun_would_miss(entrance: CodeType) -> bool:
    """Is this call inside a checkpoint, with no call of `entrance`, which enters the mode, between the two?

    Backward reruns such code outside the mode, where `F.dropout` would draw another mask. Both passes must take the
    same route, so the first leaves the call to PyTorch. The body of a custom Function counts as a checkpoint.
    """
    if not (private.saved_tensor_hooks_installed() or private.inside_function_forward()):
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not entrance:
        if frame.f_code.co_filename in _RERUNNERS:
            return True
        frame = frame.f_back
    return False


def unrouted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function as it would run outside any converted model. Replay does not see what it writes."""
    if torch.compiler.is_compiling() or not is_innermost():
        return function(*args, **kwargs)
    return modes.without_innermost(_MODE, function, args, kwargs)


def past_the_mode(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a twin with the innermost mode set aside. Rules, and a mode that is not ours, get to see the call."""
    if current.rules is None and private.innermost_function_mode() is _MODE:
        return modes.without_innermost(_MODE, function, args, kwargs)
    return handle_torch_function(function, (), *args, **kwargs)

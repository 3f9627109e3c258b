"""The one mode that sends a forward pass's calls to our twins, for `convert`, for rules and for twin modules."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable
from inspect import Parameter
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function

from torch_backprop.core import extensions, private
from torch_backprop.core.function import Function
from torch_backprop.core.interrupts import with_attribute, with_mode, without_mode
from torch_backprop.core.state import EVERYTHING, Scope, state


class _Route(NamedTuple):
    twin: Callable[..., Any]
    call: Callable[..., Any]  # the twin, or a function that adapts one spelling's arguments to it
    keywords: frozenset[str]
    positional: float  # the most that it takes
    only_with_gradients: bool


_ROUTES: dict[Any, _Route] = {}

OPS: dict[Any, type[Function] | None] = {}
"""Each twin, and the op that it applies, if there is one."""


def route(twin: Callable[..., Any], *spellings: Any, through: Any = None, only_with_gradients: bool = False) -> None:
    """Send these functions to `twin`, or to `through(twin)`. Calls that it cannot take, as with `out=`, stay."""
    call = twin if through is None else through(twin)
    parameters = inspect.signature(call).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    most = math.inf if Parameter.VAR_POSITIONAL in kinds else kinds.count(Parameter.POSITIONAL_OR_KEYWORD)
    _ROUTES.update(dict.fromkeys(spellings, _Route(twin, call, frozenset(parameters), most, only_with_gradients)))


def twin_of(function: Any) -> Any:
    """The twin that one of PyTorch's functions is routed to. Any other function comes back as it is."""
    return _ROUTES[function].twin if function in _ROUTES else function


def twin_for(function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Our function for this call of one of PyTorch's, if we have one that takes these arguments."""
    if function not in _ROUTES:
        return None
    _, call, keywords, positional, only_with_gradients = _ROUTES[function]
    wanted = not only_with_gradients or records_history((*args, *kwargs.values()))
    return call if wanted and len(args) <= positional and keywords.issuperset(kwargs) else None


def records_history(values: Iterable[Any]) -> bool:
    for value in values:
        is_list = type(value) in (list, tuple)
        if (is_list and records_history(value)) or (isinstance(value, Tensor) and value.requires_grad):
            return torch.is_grad_enabled()
    return False


def in_scope(scope: Scope, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    wanted = scope.on and (scope.only is None or scope.only(function, args, kwargs))
    return wanted and twin_of(function) not in scope.excluded


# These neither write to a tensor nor save one, and models call them all the time.
_INERT = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "T", "mT")]
    + [getattr(Tensor, name) for name in ("dim", "size", "numel", "is_contiguous", "contiguous", "view", "reshape")]
    + [getattr(Tensor, name) for name in ("permute", "transpose", "unsqueeze", "squeeze", "expand", "unbind", "chunk")]
    + [getattr(Tensor, name) for name in ("split", "__getitem__", "to", "float", "type_as", "sum", "mean", "__neg__")]
)


class _Routing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or function in _INERT:
            return function(*args, **kwargs)
        scope, rules = state.scope, state.rules
        if rules is not None and rules.want(function):
            return rules.call(function, args, kwargs)
        if function in _ROUTES and (scope == EVERYTHING or in_scope(scope, function, args, kwargs)):
            if not scope.small and extensions.is_left_to_stock(_ROUTES[function].twin, args):
                return extensions.memory.call_stock(function, args, kwargs, replay=False)
            twin = twin_for(function, args, kwargs)
            if twin is not None and not rerun_would_miss(enter.__code__):
                return twin(*args, **kwargs)
        if function in OPS or state.watch is None:
            return function(*args, **kwargs)
        return extensions.memory.call_stock(function, args, kwargs, replay=scope.on)


_MODE = _Routing()


def is_routing() -> bool:
    return any(mode is _MODE for mode in private.function_modes())


def is_innermost() -> bool:
    return private.innermost_function_mode() is _MODE


def under_the_mode(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs) if is_innermost() else with_mode(_MODE, function, args, kwargs)


def enter(scope: Scope, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a module's forward with these calls routed."""
    if scope == state.scope and private.innermost_function_mode() is _MODE:
        return forward(*args, **kwargs)
    return with_attribute(state, "scope", scope, under_the_mode, forward, args, kwargs)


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
    return without_mode(_MODE, function, args, kwargs)


def past_the_mode(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a twin with the innermost mode set aside. Rules, and a mode that is not ours, get to see the call."""
    if state.rules is None and private.innermost_function_mode() is _MODE:
        return without_mode(_MODE, function, args, kwargs)
    return handle_torch_function(function, (), *args, **kwargs)

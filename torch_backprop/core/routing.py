"""Sending the functional calls in a module's forward to our twins, without tracing it."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from torch_backprop.core import ledger, modes, paths, private, recycling, replay, writes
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


def is_routing() -> bool:
    return any(isinstance(mode, _Routing) for mode in private.function_modes())


def is_innermost() -> bool:
    return type(private.innermost_function_mode()) is _Routing


def twin_for(function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Our function for this call of one of PyTorch's, if we have one that takes these arguments."""
    if function not in _ROUTES:
        return None
    twin, keywords, positional, only_with_gradients = _ROUTES[function]
    wanted = not only_with_gradients or _records_history((*args, *kwargs.values()))
    return twin if wanted and len(args) <= positional and keywords.issuperset(kwargs) else None


class _Routing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _OURS or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function in _ROUTES:
            twin = twin_for(function, args, kwargs)
            if twin is not None and not rerun_would_miss(_ROUTED_CODE):
                return twin(*args, **kwargs)
        elif getattr(function, "__name__", "") == "__get__" and function not in writes.ESCAPES:
            return function(*args, **kwargs)
        return replay.call_stock(function, args, kwargs)


def _records_history(values: Iterable[Any]) -> bool:
    for value in values:
        if (
            value.requires_grad
            if isinstance(value, Tensor)
            else type(value) in (list, tuple) and _records_history(value)
        ):
            return torch.is_grad_enabled()
    return False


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


def routed(owner: type[torch.nn.Module]) -> Callable[..., Any]:
    """The class's forward, with its functional calls sent to our twins."""

    @functools.wraps(owner.forward)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_innermost():
            return owner.forward(self, *args, **kwargs)
        run = functools.partial(modes.under, _Routing(), owner.forward, (self, *args), kwargs)
        return run() if is_routing() else recycling.in_forward_pass(_watched, run, (*args, *kwargs.values()))

    return forward


_ROUTED_CODE = routed(torch.nn.Module).__code__


def _watched(run: Callable[[], Any], inputs: tuple[Any, ...]) -> Any:
    activations = [x for x in inputs if type(x) is Tensor and x.requires_grad and paths.plain(x)]
    watch = ledger.Watch([x.untyped_storage() for x in activations])
    result = with_attribute(ledger.current, "watch", watch, run)
    watch.end()
    return result


def unrouted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function as it would run outside any converted model. Replay does not see what it writes."""
    if torch.compiler.is_compiling() or not is_innermost():
        return function(*args, **kwargs)
    return past_the_mode(function, args, kwargs)


def past_the_mode(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function with the innermost mode set aside. A mode that is not ours gets to see the call."""
    mode = private.innermost_function_mode()
    if type(mode) is _Routing:
        return modes.without_innermost(mode, function, args, kwargs)
    return handle_torch_function(function, (), *args, **kwargs)

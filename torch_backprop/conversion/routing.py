"""Sending the functional calls in a converted model's forward to our twins, without tracing it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_backprop.core import private, replay
from torch_backprop.core.twins import TWINS
from torch_backprop.nn import functional as ours

Route = tuple[Callable[..., Any], frozenset[str], int]  # our function, its keywords, its most positional arguments


def _route(function: Callable[..., Any]) -> Route:
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return function, frozenset(each.name for each in parameters), len(positional)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input: function(input, inplace=True)


def _with_dtype(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, dim, dtype=None: function(input, dim, dtype=dtype)


def _with_indices(function: Callable[..., Any]) -> Callable[..., Any]:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        return function(input, kernel_size, stride, padding, dilation, ceil_mode, True)

    return pool


def _spellings(*names: str) -> list[Any]:
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


# These are no faster than PyTorch's, so they run only where there is a backward pass to take part in.
_GRAPH_NODES: list[tuple[Callable[..., Any], Iterable[Any]]] = [
    (ours.add, _spellings("add", "__add__", "__radd__")),
    (ours.add_, _spellings("add_", "__iadd__")),
    (ours.multiply, _spellings("mul", "multiply", "__mul__", "__rmul__")),
    (ours.multiply_, _spellings("mul_", "multiply_", "__imul__")),
    (ours.cat, _spellings("cat", "concat", "concatenate")),
]
_OTHER_SPELLINGS: list[tuple[Callable[..., Any], Iterable[Any]]] = [
    (ours.relu, _spellings("relu")),
    (_in_place(ours.relu), _spellings("relu_")),
    (ours.sigmoid, [*_spellings("sigmoid"), torch.special.expit]),
    (ours.tanh, _spellings("tanh")),
    (ours.flatten, _spellings("flatten")),
    (_with_dtype(ours.softmax), _spellings("softmax")),
    (_with_dtype(ours.log_softmax), _spellings("log_softmax")),
    (ours.max_pool1d, [torch.max_pool1d]),
    (ours.max_pool2d, [torch.max_pool2d]),
    (ours.max_pool3d, [torch.max_pool3d]),
    (_with_indices(ours.max_pool1d), [F.max_pool1d_with_indices]),
    (_with_indices(ours.max_pool2d), [F.max_pool2d_with_indices]),
    (_with_indices(ours.max_pool3d), [F.max_pool3d_with_indices]),
]
_ROUTES = {stock: _route(twin) for stock, twin in TWINS.items()}
_ROUTES |= {stock: _route(twin) for twin, spellings in _GRAPH_NODES + _OTHER_SPELLINGS for stock in spellings}
_ONLY_WITH_GRADIENTS = {stock for _, spellings in _GRAPH_NODES for stock in spellings}
_OURS = set(TWINS.values())


class _Routing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _OURS or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if (route := _ROUTES.get(function)) is not None:
            twin, keywords, positional = route
            wanted = function not in _ONLY_WITH_GRADIENTS or _records_history((*args, *kwargs.values()))
            if wanted and len(args) <= positional and keywords.issuperset(kwargs) and not _rerun_would_miss_us():
                return twin(*args, **kwargs)
        elif function.__name__ == "__get__":
            return function(*args, **kwargs)
        return replay.call_stock(function, args, kwargs)


def _records_history(values: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        _records_history(value)
        if isinstance(value, (list, tuple))
        else isinstance(value, Tensor) and value.requires_grad
        for value in values
    )


_RERUNNERS = (torch.utils.checkpoint.__file__, torch.autograd.function.__file__)


def _rerun_would_miss_us() -> bool:
    """Is this call inside a checkpoint, with no converted module between the two?

    Backward reruns such code outside the mode, where `F.dropout` would draw another mask. Both passes must take the
    same route, so the first leaves the call to PyTorch. The body of a custom Function counts as a checkpoint.
    """
    if not (private.saved_tensor_hooks_installed() or private.inside_function_forward()):
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _ROUTED_CODE:
        if frame.f_code.co_filename in _RERUNNERS:
            return True
        frame = frame.f_back
    return False


def routed(owner: type[torch.nn.Module]) -> Callable[..., Any]:
    """The class's forward, with its functional calls sent to our twins."""

    @functools.wraps(owner.forward)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or isinstance(private.innermost_function_mode(), _Routing):
            return owner.forward(self, *args, **kwargs)
        with _Routing():
            return owner.forward(self, *args, **kwargs)

    return forward


_ROUTED_CODE = routed(torch.nn.Module).__code__

"""What twin modules share: running PyTorch's own `forward` on our functionals, and showing it to tracers."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torch_backprop.core import private, routing
from torch_backprop.core.twins import TWINS

TWIN_CLASSES: dict[type[nn.Module], type[nn.Module]] = {}
"""PyTorch's modules, each mapped to ours."""

_WITH_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def may_take_fast_path(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    """PyTorch's inference path for Transformers gives zeros at padded positions. It is never taken under a mode."""
    if module.training or not isinstance(module, _WITH_FAST_PATH):
        return False
    return not (torch.is_grad_enabled() and routing.records_history((*args, *kwargs.values(), *module.parameters())))


class _WhileCompiling(TorchFunctionMode):
    """torch.compile can trace this much of the routing mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return TWINS.get(function, function)(*args, **(kwargs or {}))


def routed(stock: type[nn.Module]) -> Callable[..., Any]:
    """The forward of a module that does more than call a functional: PyTorch's, with its calls sent to our twins."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if may_take_fast_path(self, args, kwargs):
            return routing.unrouted(stock.forward, self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            with _WhileCompiling():
                return stock.forward(self, *args, **kwargs)
        return routing.enter(routing.EVERYTHING, stock.forward, (self, *args), kwargs)

    return forward


def register(namespace: dict[str, Any]) -> None:
    """Note the classes that take the place of their namesakes in `torch.nn`."""
    for name, ours in namespace.items():
        if isinstance(ours, type) and (stock := getattr(nn, name, ours)) is not ours:
            TWIN_CLASSES[stock] = ours
            _show_stock_to_tracers(ours)


def _show_stock_to_tracers(twin: type[nn.Module]) -> None:
    """Export, fx and TorchScript would drop its backward, so they may as well get PyTorch's own graph."""
    ours, stock = twin.forward, twin.__bases__[0].forward  # type: ignore[attr-defined]
    is_traced, traced = private.module_is_traced, _traced

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return traced(self, stock, args, kwargs) if is_traced() else ours(self, *args, **kwargs)

    # TorchScript reads the source of `__wrapped__`, with the wrapper's globals. torch.compile caches by code object.
    code = forward.__code__.replace(co_name=f"{twin.__name__}_forward")
    wrapper = types.FunctionType(code, stock.__globals__, closure=forward.__closure__)
    twin.forward = functools.update_wrapper(wrapper, stock)


def _traced(module: nn.Module, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """torch.fx keeps each of PyTorch's layers as one node. It must keep a twin too, or `eval()` would miss it."""
    proxy = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.fx.Proxy)), None)
    tracer: Any = None if proxy is None else proxy.tracer
    if tracer is None or module is tracer.root:
        return stock(module, *args, **kwargs)
    if private.hook_count(module):  # they would be traced now, and run again by the node
        raise TypeError("torch.fx cannot trace a torch_backprop layer with hooks: call torch_backprop.revert first")
    return tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)

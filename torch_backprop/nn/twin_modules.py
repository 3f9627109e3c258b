"""The twin modules. Each subclasses PyTorch's, and runs PyTorch's own `forward` on our functionals."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torch_backprop.core import private, routing
from torch_backprop.core.state import Scope
from torch_backprop.core.twins import MODULES, TWINS
from torch_backprop.nn import functional as F

_AT_ANY_SIZE = Scope(small=True)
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


def _routed(stock: type[nn.Module]) -> Callable[..., Any]:
    """The forward of a module that does more than call a functional: PyTorch's, with its calls sent to our twins."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if may_take_fast_path(self, args, kwargs):
            return routing.unrouted(stock.forward, self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            with _WhileCompiling():
                return stock.forward(self, *args, **kwargs)
        return routing.enter(_AT_ANY_SIZE, stock.forward, (self, *args), kwargs)

    return forward


# PyTorch's versions of these call no functional. Routing would do, but takes longer than the op on a small input.
_FORWARDS: dict[type[nn.Module], Callable[..., Any]] = {
    nn.Sigmoid: lambda self, input: F.sigmoid(input),
    nn.Tanh: lambda self, input: F.tanh(input),
    nn.Flatten: lambda self, input: F.flatten(input, self.start_dim, self.end_dim),
}


def _our_forward(stock: type[nn.Module]) -> Callable[..., Any]:
    """Most of PyTorch's use no global but `F`. The same code then runs here, where `F` is ours."""
    theirs: Any = stock.forward
    if theirs.__globals__.keys() & theirs.__code__.co_names != {"F"}:
        return _FORWARDS.get(stock) or _routed(stock)
    ours = types.FunctionType(theirs.__code__, globals(), None, theirs.__defaults__, theirs.__closure__)
    ours.__kwdefaults__ = theirs.__kwdefaults__
    return ours


def _twin_class(stock: type[nn.Module], **members: Any) -> type[nn.Module]:
    """Export, fx and TorchScript would drop its backward, so they may as well get PyTorch's own graph."""
    ours, theirs, is_traced, traced = _our_forward(stock), stock.forward, private.module_is_traced, _traced

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return traced(self, theirs, args, kwargs) if is_traced() else ours(self, *args, **kwargs)

    # TorchScript reads the source of `__wrapped__`, with the wrapper's globals. torch.compile caches by code object.
    code = forward.__code__.replace(co_name=f"{stock.__name__}_forward")
    wrapper = functools.update_wrapper(
        types.FunctionType(code, theirs.__globals__, closure=forward.__closure__), theirs
    )
    op = routing.OPS[MODULES[stock][0]] if stock in MODULES else None
    backward = f"`{op.__module__}.{op.__name__}`" if op else "its layers"
    doc = f"`torch.nn.{stock.__name__}`, with the backward pass of {backward}."
    return type(stock.__name__, (stock,), {"forward": wrapper, "__module__": __package__, "__doc__": doc, **members})


def _with_our_layers(stock: type[nn.Module]) -> Callable[..., None]:
    """PyTorch's constructor, followed by turning the layers that it built into ours."""

    @functools.wraps(stock.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        for part in self.modules():
            if type(part) in (*_TRANSFORMERS, nn.Dropout, nn.Linear, nn.LayerNorm, nn.MultiheadAttention):
                part.__class__ = TWIN_CLASSES[type(part)]

    return __init__


def _traced(module: nn.Module, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """torch.fx keeps each of PyTorch's layers as one node. It must keep a twin too, or `eval()` would miss it."""
    proxy = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.fx.Proxy)), None)
    tracer: Any = None if proxy is None else proxy.tracer
    if tracer is None or module is tracer.root:
        return stock(module, *args, **kwargs)
    if private.hook_count(module):  # they would be traced now, and run again by the node
        raise TypeError("torch.fx cannot trace a torch_backprop layer with hooks: call torch_backprop.revert first")
    return tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)


_TRANSFORMERS = [
    getattr(nn, f"Transformer{part}") for part in ("", "Encoder", "Decoder", "EncoderLayer", "DecoderLayer")
]

TWIN_CLASSES = {stock: _twin_class(stock) for stock in MODULES if stock.__module__.startswith("torch.")}
"""PyTorch's modules, each mapped to ours."""

TWIN_CLASSES.update({stock: _twin_class(stock, __init__=_with_our_layers(stock)) for stock in _TRANSFORMERS})

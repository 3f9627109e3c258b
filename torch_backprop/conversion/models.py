"""`convert` and `revert`, which leave parameters, buffers, hooks and ties as they are."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from torch_backprop.conversion.interceptor import configure
from torch_backprop.conversion.selectors import Selectors, functionals_of, is_library_class, listed, selected
from torch_backprop.core import private
from torch_backprop.core.state import NOTHING, Scope
from torch_backprop.nn.twin_modules import TWIN_CLASSES

M = TypeVar("M", bound=Module)


def convert(model: M, exclude: Selectors = None) -> M:
    """Make the model run on hand-coded backward passes, in place, and return it.

    Every module keeps its class and its `forward`, in which calls such as `F.linear`, `F.relu`, `+` and `torch.cat`
    now reach our functionals. `exclude` leaves parts on PyTorch's. It takes what `use_rule` takes as `where`.
    """
    _check(model)
    alone, twins = set[Module](), set[Callable[..., Any]]()
    for selector in listed(exclude):
        found = selected(model, selector)
        alone.update(module for top in found for module in top.modules())
        if is_library_class(selector):  # it also stands for its functional calls
            twins.update(functionals_of(selector))
        elif not found:
            raise ValueError(f"exclude={selector!r} matches nothing in the model")
    for module in filter(_has_calls_to_route, model.modules()):
        is_layer = is_library_class(type(module)) and not private.has_children(module)  # a ReLU6 calls hardtanh
        scope = Scope(excluded=frozenset(() if is_layer else twins))
        configure(module, scope=NOTHING if module in alone else scope)
    return model


def revert(model: M) -> M:
    """Put the model back on PyTorch's own backward passes, in place, and return it. Twins become PyTorch's layers."""
    _check(model)
    stock = {twin: kind for kind, twin in TWIN_CLASSES.items()}
    for module in model.modules():
        configure(module, scope=None)
        kind = type(module)
        if kind in stock:
            module.__class__ = stock[kind]
        elif parametrize.is_parametrized(module) and kind.__bases__[0] in stock:
            # PyTorch keeps the parametrised properties on a subclass, and expects the real class right above it.
            module.__class__ = type(kind.__name__, (stock[kind.__bases__[0]],), dict(vars(kind)))
        if vars(module).get("cls_to_become") in stock:  # a lazy layer in a pickle of release 0.1
            del module.cls_to_become
    return model


def _check(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"expected a torch.nn.Module, not {model!r:.80}")


def _has_calls_to_route(module: Module) -> bool:
    """Compiled and traced modules run code of their own, and a ModuleList or an Identity makes no call."""
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)) or private.is_compiled_wrapper(module):
        return False
    return type(module).forward not in (Module.forward, torch.nn.Identity.forward) or "forward" in vars(module)

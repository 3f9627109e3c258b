"""Swapping each module's class, which leaves its parameters, buffers, hooks and ties as they are."""

import copyreg
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from torch_backprop import nn
from torch_backprop.core import routed

M = TypeVar("M", bound=Module)

TWIN_CLASSES: dict[type[Module], type[Module]] = {
    stock: ours
    for name, ours in vars(nn).items()
    if isinstance(ours, type) and (stock := getattr(torch.nn, name, ours)) is not ours
}
"""PyTorch's modules, each mapped to ours."""

_STOCK_CLASSES = {ours: stock for stock, ours in TWIN_CLASSES.items()}
_routed_classes: dict[type[Module], type[Module]] = {}


def convert(model: M) -> M:
    """Make the model run on hand-coded backward passes, in place, and return it.

    Layers that have a twin become that twin. Every other module keeps its own `forward`, in which calls such as
    `F.relu`, `+` and `torch.cat` now reach our functionals. Parameters, hooks, optimisers and `state_dict` keys are
    untouched.
    """
    return _swap_classes(model, _converted)


def revert(model: M) -> M:
    """Put the model back on PyTorch's own layers, in place, and return it."""
    return _swap_classes(model, _reverted)


def _swap_classes(model: M, swap: Callable[[type[Module]], type[Module]]) -> M:
    if not isinstance(model, Module):
        raise TypeError(f"expected a torch.nn.Module, not {model!r:.80}")
    for module in model.modules():
        kind = type(module)
        if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):  # their classes are their code
            continue
        if isinstance(module, LazyModuleMixin) and module.cls_to_become is not None:
            module.cls_to_become = swap(module.cls_to_become)
        elif parametrize.is_parametrized(module):
            # PyTorch keeps the parametrised properties on a subclass, and expects the real class right above it.
            if (base := swap(kind.__bases__[0])) is not kind.__bases__[0]:
                module.__class__ = type(kind.__name__, (base,), dict(vars(kind)))
        else:
            module.__class__ = swap(kind)
    return model


def _reverted(kind: type[Module]) -> type[Module]:
    return kind.__bases__[0] if _is_routed(kind) else _STOCK_CLASSES.get(kind, kind)


def _converted(kind: type[Module]) -> type[Module]:
    if kind in TWIN_CLASSES:
        return TWIN_CLASSES[kind]
    if kind in _STOCK_CLASSES or _is_routed(kind) or kind.forward is Module.forward or kind is torch.nn.Identity:
        return kind
    if kind not in _routed_classes:
        members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
        members |= {"forward": routed(kind), "__reduce_ex__": _reduce}
        _routed_classes.setdefault(kind, type(kind.__name__, (kind,), members))
    return _routed_classes[kind]


def _is_routed(kind: type[Module]) -> bool:
    return _routed_classes.get(kind.__bases__[0]) is kind


def _reduce(module: Module, protocol: Any) -> Any:
    """A routed class has no name of its own, so pickle and deepcopy rebuild it from the class that it wraps."""
    kind: Any = next(kind for kind in type(module).__mro__ if _is_routed(kind))
    constructor, args, *rest = super(kind, module).__reduce_ex__(max(protocol, 2))
    if constructor is copyreg.__newobj__ and args[0] is kind:  # type: ignore[attr-defined]
        return rebuild, (kind.__bases__[0], *args[1:]), *rest
    return constructor, args, *rest


def rebuild(stock: type[Module], *args: Any) -> Module:
    """Pickled models name this function, so it keeps its name and its place."""
    kind = _converted(stock)
    return kind.__new__(kind, *args)

"""The calls that a model makes to its layers, so that each can be checked alone."""

import contextlib
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from torch_backprop.core import private
from torch_backprop.inspection.checking.subject import module_behind
from torch_backprop.inspection.graph import new_nodes
from torch_backprop.inspection.isolation import isolated, tensors_in


class LayerCall(NamedTuple):
    name: str
    layer: nn.Module
    args: Any
    kwargs: dict[str, Any]
    has_custom_backward: bool  # in its own code, apart from its children's


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def calls_in(function: Any, inputs: Any, keywords: dict[str, Any]) -> list[LayerCall]:
    """Each layer's first call that has a backward pass, children before their parents."""
    model, seen = module_behind(function) or nn.Module(), set[Node]()
    names = {layer: name for name, layer in model.named_modules() if name}
    running: list[LayerCall] = []
    calls: dict[nn.Module, LayerCall] = {}

    def claim(values: Any) -> None:
        if any(map(private.function_of, new_nodes(tensors_in(values), seen))) and running:
            running[-1] = running[-1]._replace(has_custom_backward=True)

    def enter(layer: nn.Module, args: Any, kwargs: Any) -> None:
        claim((args, kwargs))
        running.append(LayerCall(names[layer], layer, *private.map_tensors(_copy, (args, kwargs)), False))  # type: ignore[call-arg]

    def leave(layer: nn.Module, _: Any, output: Any) -> None:
        claim(output)
        call = running.pop()
        if any(y.requires_grad for y in tensors_in(output)):
            calls.setdefault(layer, call)

    with isolated(model, (inputs, keywords)) as (inputs, keywords), contextlib.ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(leave))
        given = list(tensors_in((inputs, keywords)))
        if not any(x.requires_grad for x in given):  # so that layers before the first parameter have a backward pass
            for x in given[:1]:
                x.requires_grad_(x.is_floating_point())
        function(*inputs, **keywords)
    return list(calls.values())

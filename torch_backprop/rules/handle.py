"""`use_rule`: choosing the modules that a rule reaches, and taking it off again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.conversion.interceptor import configure
from torch_backprop.conversion.running import settings_of
from torch_backprop.conversion.selectors import Selectors, is_library_class, listed, selected
from torch_backprop.rules.base import Layer, Rule
from torch_backprop.rules.families import family_of
from torch_backprop.rules.interception import Binding, Use


class RuleHandle:
    """Takes the rule off, by `remove` or at the end of a `with` block, and saves and restores its state."""

    def __init__(self, rule: Rule, bindings: dict[nn.Module, Binding]) -> None:
        self.rule, self._bindings = rule, bindings

    def remove(self) -> None:
        while self._bindings:
            _unbind(*self._bindings.popitem())

    def __enter__(self) -> "RuleHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def state_dict(self) -> dict[str, Tensor]:
        layers = [binding.layer for binding in self._bindings.values()]
        return {
            f"{layer.name}.{name}".lstrip("."): getattr(layer.module, name)
            for layer in layers
            for name in layer.state_names
            if hasattr(layer.module, name)
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Nothing changes unless all of it fits."""
        layers, current = {binding.layer.name: binding.layer for binding in self._bindings.values()}, self.state_dict()
        if missing := sorted(current.keys() - state.keys()):
            raise ValueError(f"the rule's state lacks {missing[0]}")
        for key, value in state.items():
            if key.rpartition(".")[0] not in layers:
                raise ValueError(f"the rule's state has {key}, which belongs to no layer that it applies to")
            if key in current and current[key].shape != value.shape:
                raise ValueError(f"{key} has shape {tuple(value.shape)}, where {tuple(current[key].shape)} is needed")
        for key, value in state.items():
            path, _, name = key.rpartition(".")
            like = current.get(key, next(layers[path].module.parameters(), value))
            layers[path].set_state(name, value.detach().to(like.device, like.dtype, copy=True))


def use_rule(model: nn.Module, rule: Rule, where: Selectors = None) -> RuleHandle:
    """Give the model another backward pass, in place.

    `where` is a type, a name with wildcards ("layer4.*"), a compiled regular expression, a module, or a list of those.
    A container stands for everything in it. A type of layer also stands for its functional calls.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {model!r:.80}")
    if not isinstance(rule, Rule):
        hint = (
            "estimators are called, as in `estimator(model, loss)`"
            if hasattr(rule, "samples")
            else "such as FeedbackAlignment()"
        )
        raise TypeError(f"expected a Rule, not {rule!r:.80}: {hint}")
    if unknown := [kind.__name__ for kind in rule.layers if not family_of(kind)]:
        raise TypeError(f"{unknown[0]} has no single backward pass for a rule to replace: override `around` instead")
    selectors = listed(where)
    if where is None and rule.needs_where:
        raise ValueError(f"{type(rule).__name__} needs `where`, to say which module it goes in front of")
    if where is not None and not selectors:
        raise ValueError("where is empty, so it matches nothing")
    return bind(model, Use(rule, must_apply=bool(rule.layers)), selectors)


def bind(model: nn.Module, use: Use, selectors: list[Any]) -> RuleHandle:
    rule, names = use.rule, {module: name for name, module in model.named_modules()}
    reach, picked = _reach(model, rule, selectors)
    runs = any(_could_run(module, wanted) for module, wanted in reach.items())
    if not (runs or not use.must_apply if rule.layers else picked):
        kinds = ", ".join(dict.fromkeys(kind.__name__ for kind in rule.default_layers())) or "layers"
        raise ValueError(f"{type(rule).__name__} matches nothing: there are no {kinds} in {selectors or 'the model'}")
    modules = dict.fromkeys([model, *reach, *picked])
    if sealed := next((module for module in modules if isinstance(module, torch.jit.ScriptModule)), None):
        raise use.refusal(f"inside {names[sealed] or 'the model'}, which is TorchScript")

    bindings: dict[nn.Module, Binding] = {}
    handle = RuleHandle(rule, bindings)
    try:
        for module in modules:
            wanted, layer = frozenset(reach.get(module, ())), Layer(names[module], module, rule.seed)
            bindings[module] = Binding(use, layer, wanted, module in picked, module is model)
            configure(module, rules=(*settings_of(module).rules, bindings[module]))
            if isinstance(module, rule.layers) and family_of(type(module)) in wanted and not _is_never_called(module):
                rule.prepare(layer)
    except BaseException:
        handle.remove()
        raise
    return handle


def _reach(model: nn.Module, rule: Rule, selectors: list[Any]) -> tuple[dict[nn.Module, set[Any]], list[nn.Module]]:
    """The families of op that the rule takes over in each module, and the modules that were picked by name or type."""
    usual = {family_of(kind) for kind in rule.default_layers()}
    reach: dict[nn.Module, set[Any]] = {}
    picked = (
        []
        if selectors
        else [each for each in model.modules() if list(each.parameters(recurse=False)) and not _is_never_called(each)]
    )
    for selector in selectors or [model]:
        is_layer_type = isinstance(selector, type) and issubclass(selector, rule.layers)
        found = selected(model, selector)
        if is_layer_type and is_library_class(selector):
            wanted = {family_of(selector)}
            for module in model.modules():  # a Conv1d is no Conv2d, though they share their op
                if module in found or not isinstance(module, rule.layers):
                    reach.setdefault(module, set()).update(wanted)
                else:
                    reach.setdefault(module, set())
            picked += found
            continue
        if not found:
            raise ValueError(f"where={selector!r} matches nothing in the model")
        picked += found if selectors else []
        for top in found:
            own = {family_of(type(top))} if isinstance(top, rule.layers) and selectors else set()
            for module in top.modules():
                reach.setdefault(module, set()).update(usual | own)
    return (reach if rule.layers else {}), picked


def _is_never_called(module: nn.Module) -> bool:
    """MultiheadAttention reads the weights of its `out_proj` itself."""
    return isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _could_run(module: nn.Module, families: set[Any]) -> bool:
    """The user's own code might call any functional. A Transformer layer calls its activation as one."""
    own_code = not is_library_class(type(module)) or hasattr(module, "activation")
    return bool(families) and not _is_never_called(module) and (own_code or family_of(type(module)) in families)


def _unbind(module: nn.Module, binding: Binding) -> None:
    for name in filter(module.__dir__().__contains__, binding.layer.state_names):
        delattr(module, name)
    configure(module, rules=tuple(each for each in settings_of(module).rules if each is not binding))


def remove_rules(model: nn.Module) -> None:
    """Take every rule off, as from a copy of a model, which has the rules but no handles."""
    for module in model.modules():
        for binding in settings_of(module).rules:
            _unbind(module, binding)

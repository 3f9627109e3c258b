"""Getting a module's ops to run under its rules, or else raising.

The module's interceptor starts a `_Frame`. The routing mode then sends the calls that a rule wants to our twins, and
`core.apply` asks the frame which op to run.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.conversion.interceptor import Interceptor, configure
from torch_backprop.conversion.running import settings_of
from torch_backprop.core import Function, private, routing
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state
from torch_backprop.memory import policy
from torch_backprop.rules.base import Layer, Rule
from torch_backprop.rules.families import family_of_call
from torch_backprop.rules.ruled import Error, Site, ruled


class RuleError(RuntimeError):
    """A rule cannot take effect here, and the true gradient would be a silent mistake."""


@dataclass(eq=False)
class Use:
    """One application of a rule to a model."""

    rule: Rule
    must_apply: bool = True
    was_reached: bool = False
    was_applied: bool = False

    def refusal(self, reason: str) -> RuleError:
        return RuleError(f"{type(self.rule).__name__} cannot take effect {reason}")

    def refuse_to_be_traced(self) -> None:
        raise self.refusal("under torch.export, torch.fx or torch.jit, which drop custom backward passes")


@dataclass(eq=False)
class Binding:
    """What one use of a rule means for one module."""

    use: Use
    layer: Layer
    families: frozenset[str] = frozenset()
    is_picked: bool = False
    is_root: bool = False

    @staticmethod
    def run(module: nn.Module, wrapped: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`forward`, under all of the module's rules. `wrapped` tells one of its interceptors from another."""
        outer: Any = state.rules
        if state.rules_suspended or (outer is not None and outer.module is module and outer.wrapped is not wrapped):
            return forward(*args, **kwargs)
        bindings = settings_of(module).rules
        _refuse_tracers(bindings[0].use)
        errors = {**(outer.errors if outer else {}), **{each.use: Error() for each in bindings if each.is_root}}
        for binding in bindings:
            binding.use.was_reached |= bool(binding.families)
            if binding.is_picked:
                forward = functools.partial(binding.use.rule.around, binding.layer.of(module), forward)
        frame = _Frame(module, wrapped, bindings, errors)
        output = with_attribute(state, "rules", frame, routing.under_the_mode, forward, args, kwargs)
        for binding in bindings:
            if binding.is_root:
                _finish(binding.use, errors[binding.use], output)
        return output


def suspended() -> contextlib.AbstractContextManager[Any]:
    """A forward pass in this block and thread ignores every rule, so its backward gives the true gradient."""
    return state.changed("rules_suspended", True)


@dataclass
class _Frame:
    """One call of one module."""

    module: nn.Module
    wrapped: Any
    bindings: tuple[Binding, ...]
    errors: dict[Use, Error]
    calls: Counter[Use] = field(default_factory=Counter)
    as_stock: bool = False

    def _uses(self, function: Any) -> list[Use]:
        name = family_of_call(function)
        return [each.use for each in self.bindings if name in each.families]

    def want(self, function: Any) -> bool:
        return (self.module.training or torch.is_grad_enabled()) and bool(self._uses(function))

    def covers(self, op: type[Function]) -> bool:
        return any(op.family in each.families for each in self.bindings)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        use = self._uses(function)[0]
        if routing.rerun_would_miss(Binding.run.__code__):
            raise use.refusal(
                f"on {function.__name__} inside a checkpointed function or a custom Function: checkpoint a module"
            )
        before, twin = self.calls[use], function if function in routing.OPS else None
        if twin is None and (twin := routing.twin_for(function, args, kwargs)) is None:
            result = policy.call_stock(function, args, kwargs)
        else:
            as_stock = twin is not function and not routing.in_scope(state.scope, function, args, kwargs)
            result = with_attribute(self, "as_stock", as_stock, functools.partial(twin, *args, **kwargs))
        first = result[0] if isinstance(result, tuple) else result
        passed_on = isinstance(first, Tensor) and first.requires_grad and first.numel() and torch.is_grad_enabled()
        unchanged = family_of_call(function) == "dropout" and first is args[0]
        if self.calls[use] == before and passed_on and not unchanged:
            raise use.refusal(f"on this call of {function.__name__}, which only PyTorch's own op can run")
        return result

    def replace(self, op: type[Function], args: tuple[Any, ...]) -> tuple[type[Function], tuple[Any, ...]]:
        """Rules stack: to a later one, the earlier one's gradient is the op's own."""
        for binding in () if hasattr(op, "is_ruled") else self.bindings:
            if op.family in binding.families:
                use, layer = binding.use, binding.layer.of(self.module)
                site = Site(use.rule, layer, self.module, self.calls[use], self.errors.get(use), self.as_stock)
                op, args = ruled(op), (*args, site)
                self.calls[use] += 1
                use.was_applied = True
        return op, args


def _refuse_tracers(use: Use) -> None:
    if private.transforms_active():
        raise use.refusal("under torch.func or forward-mode differentiation")
    if private.module_is_traced() or private.recording_a_graph():
        use.refuse_to_be_traced()


def _finish(use: Use, error: Error, output: Any) -> None:
    outputs = [y for y in private.tensor_leaves(output) if y.requires_grad] if torch.is_grad_enabled() else []
    if outputs and use.must_apply and use.was_reached and not use.was_applied:
        kinds = ", ".join(kind.__name__ for kind in use.rule.default_layers())
        raise use.refusal(f"because the model ran none of the layers that it is for ({kinds})")
    if outputs and use.rule.needs_error:
        if len(outputs) > 1:
            raise use.refusal(f"on a model with {len(outputs)} outputs: apply it to the part that gives one")
        outputs[0].register_hook(functools.partial(setattr, error, "value"))


class RuledForward(Interceptor):
    """What the pickles of release 0.1 hold as the `forward` of a module with rules."""

    def __new__(cls) -> "RuledForward":
        return functools.partial.__new__(cls, print)  # a placeholder, until the state arrives

    def __setstate__(self, stored: Any) -> None:
        like = Interceptor(stored["module"], stored["previous"])
        super().__setstate__((like.func, like.args, None, None))  # type: ignore[misc]
        configure(stored["module"], rules=tuple(stored["bindings"]))

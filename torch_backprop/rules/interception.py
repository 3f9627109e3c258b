"""Getting a module's ops to run under its rules, or else raising.

Each module in a rule's reach gets a `forward` of its own, which notes that it is running. A mode sends the functional
calls that a rule wants to our twins, and `core.apply` then asks here which op to run.
"""

import contextlib
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_backprop.core import Function, application, modes, private, routing
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.switch import Switch
from torch_backprop.rules.base import Layer, Rule
from torch_backprop.rules.families import family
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


@dataclass(eq=False)
class Binding:
    """What one use of a rule means for one module."""

    use: Use
    layer: Layer
    families: frozenset[str] = frozenset()
    is_picked: bool = False
    is_root: bool = False


@dataclass
class _Frame:
    bindings: list[Binding]
    errors: dict[Use, Error]
    calls: Counter[Use] = field(default_factory=Counter)


class _State(threading.local):
    frame: _Frame | None = None
    as_stock = False


_state, _suspension = _State(), Switch()


def suspended() -> contextlib.AbstractContextManager[None]:
    """A forward pass in this block and thread ignores every rule, so its backward gives the true gradient."""
    return _suspension.turned_on()


def _replace(op: type[Function], args: tuple[Any, ...]) -> tuple[type[Function], tuple[Any, ...]]:
    """Rules stack: to a later one, the earlier one's gradient is the op's own."""
    frame, name = _state.frame, family(op.__name__)
    for binding in () if frame is None or hasattr(op, "is_ruled") else frame.bindings:
        if frame is not None and name in binding.families:
            use = binding.use
            op, args = (
                ruled(op),
                (*args, Site(use.rule, binding.layer, frame.calls[use], frame.errors.get(use), _state.as_stock)),
            )
            frame.calls[use] += 1
            use.was_applied = True
    return op, args


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, frame, name = kwargs or {}, _state.frame, family(getattr(function, "__name__", ""))
        use = next((each.use for each in frame.bindings if name in each.families), None) if frame else None
        if use is None or frame is None:
            return function(*args, **kwargs)
        if routing.rerun_would_miss(RuledForward.run.__code__):
            raise use.refusal(
                f"on {function.__name__} inside a checkpointed function or a custom Function: checkpoint a module"
            )
        before, twin = frame.calls[use], None if routing.is_ours(function) else routing.twin_for(function, args, kwargs)
        as_stock = twin is not None and not routing.is_routing()
        result = with_attribute(_state, "as_stock", as_stock, functools.partial(twin or function, *args, **kwargs))
        first = result[0] if isinstance(result, tuple) else result
        passed_on = isinstance(first, Tensor) and first.requires_grad and first.numel() and torch.is_grad_enabled()
        if frame.calls[use] == before and passed_on and not (name == "dropout" and first is args[0]):
            raise use.refusal(f"on this call of {function.__name__}, which only PyTorch's own op can run")
        return result


class RuledForward:
    """Stands as a module's `forward`. It is an attribute of the instance, so `convert` and `revert` keep it."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.previous = module, vars(module).get("forward")
        self.bindings: list[Binding] = []

    def _plain(self) -> Callable[..., Any]:
        return self.previous or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._plain())

    @property
    def __code__(self) -> Any:  # torch.export reads it before it gets to our refusal
        return self._plain().__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it runs uncompiled, and `fullgraph=True` raises
            return torch.compiler.disable(self.run)(*args, **kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        forward, outer = self._plain(), _state.frame
        if _suspension.is_on:
            return forward(*args, **kwargs)
        self._refuse_tracers(args, kwargs)
        errors = {**(outer.errors if outer else {}), **{each.use: Error() for each in self.bindings if each.is_root}}
        for binding in self.bindings:
            binding.use.was_reached |= bool(binding.families)
            if binding.is_picked:
                forward = functools.partial(binding.use.rule.around, binding.layer, forward)
        call = functools.partial(forward, *args, **kwargs)
        if outer is None:
            call = functools.partial(with_attribute, application.current, "replace", _replace, call)
            call = functools.partial(modes.under, _Mode(), call, (), {})
        output = with_attribute(_state, "frame", _Frame(self.bindings, errors), call)
        for binding in self.bindings:
            if binding.is_root:
                _finish(binding.use, errors[binding.use], output)
        return output

    def _refuse_tracers(self, args: Any, kwargs: Any) -> None:
        if private.transforms_active():
            raise self.bindings[0].use.refusal("under torch.func or forward-mode differentiation")
        proxies = any(isinstance(arg, torch.fx.Proxy) for arg in (*args, *kwargs.values()))
        if proxies or torch.compiler.is_compiling() or private.recording_a_graph():
            raise self.bindings[0].use.refusal(
                "under torch.export, torch.fx or torch.jit, which drop custom backward passes"
            )


def _finish(use: Use, error: Error, output: Any) -> None:
    outputs = [y for y in private.tensor_leaves(output) if y.requires_grad] if torch.is_grad_enabled() else []
    if outputs and use.must_apply and use.was_reached and not use.was_applied:
        kinds = ", ".join(kind.__name__ for kind in use.rule.default_layers())
        raise use.refusal(f"because the model ran none of the layers that it is for ({kinds})")
    if outputs and use.rule.needs_error:
        if len(outputs) > 1:
            raise use.refusal(f"on a model with {len(outputs)} outputs: apply it to the part that gives one")
        outputs[0].register_hook(functools.partial(setattr, error, "value"))

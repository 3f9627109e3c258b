"""Where a step's time goes: for each kind of op, what ran and why, beside PyTorch's time for it."""

import collections
import contextlib
import functools
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from torch_backprop import kernels
from torch_backprop.core import Function, devices, pointwise, private, routing
from torch_backprop.core.formulas import as_written
from torch_backprop.core.state import state
from torch_backprop.inspection.graph import is_plumbing, new_nodes
from torch_backprop.inspection.isolation import isolated, tensors_in
from torch_backprop.kernels.aten.fused.graphs import ThroughGraph

_VIEWS = "views and copies"
_MOSTLY_PYTHON = 5e-4  # seconds for both passes of a call


@dataclass
class OpTime:
    """All the calls of one function, forward and backward."""

    op: str
    calls: int = 0
    seconds: float = 0.0
    stock_seconds: float = 0.0
    ways: Any = field(default_factory=collections.Counter, repr=False)  # seconds, by what ran and why

    @property
    def runs_on(self) -> str:
        """Of "kernel", "formula" and "PyTorch", each that takes a tenth of its time, the most first."""
        shares = collections.Counter[str]()
        for (way, _), seconds in self.ways.items():
            shares[way] += seconds
        return ", ".join(way for way, each in shares.most_common() if 10 * each >= shares.total())

    @property
    def why(self) -> str:
        """The reason that accounts for the most time off our kernels."""
        reasons = [why for (way, why), _ in self.ways.most_common() if why and way in self.runs_on]
        if self.runs_on != "PyTorch" and self.stock_seconds < self.seconds < _MOSTLY_PYTHON * self.calls:
            return "calls this short are mostly Python"
        return reasons[0] if reasons else ""


class _Stopwatch(TorchFunctionMode):
    """Beneath the routing mode, it sees our functional where that took the call, and otherwise PyTorch's."""

    def __init__(self, given: list[torch.Tensor]) -> None:
        super().__init__()
        self.ops: dict[str, OpTime] = {}
        self.devices, self.seen = {x.device for x in given}, {x.grad_fn for x in given if x.grad_fn is not None}
        self.owners: dict[Node, OpTime] = {}
        self.running, self.since = OpTime(""), 0.0

    def now(self) -> float:
        for device in self.devices:
            devices.synchronize(device)
        return time.perf_counter()

    def switch(self, op: OpTime, *_: Any) -> None:
        now = self.now()
        self.running.seconds += now - self.since
        self.running, self.since = op, now

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.switch(call := OpTime("", 1))
        result = function(*args, **(kwargs or {}))
        self.switch(OpTime(""))
        if outputs := list(tensors_in(result)):
            self._file(function, call, new_nodes(outputs, self.seen))
        return result

    def _file(self, function: Any, call: OpTime, nodes: list[Node]) -> None:
        twin, working = routing.twin_of(function), [node for node in nodes if not is_plumbing(node)]
        name = getattr(twin, "__name__", "").strip("_")
        name = _VIEWS if (nodes and not working) or name in ("get", "detach") else name
        if working and not any(issubclass(private.function_of(node) or object, Function) for node in working):
            call.ways[("PyTorch", _why_pytorch(function, twin))] = call.seconds
        elif any(issubclass(private.function_of(node) or object, ThroughGraph) for node in working):
            call.ways[("PyTorch", "its fused op is faster here")] = call.seconds
        elif function not in routing.OPS:
            call.ways[("PyTorch", "" if name == _VIEWS else _why_pytorch(function, twin))] = call.seconds
        elif not call.ways:
            call.ways[("formula", "it has no kernel")] = call.seconds
        op = self.ops.setdefault(name, OpTime(name))
        op.calls, op.seconds = op.calls + 1, op.seconds + call.seconds
        op.ways.update(call.ways)
        self.owners.update(dict.fromkeys(nodes, op))

    def formula(self, target: Any, args: tuple[Any, ...], out: Any) -> Any:
        start, op = self.now(), self.running
        result = kernels.run(target, args, out, is_observed=True)
        way = kernels.explanation(target, result is NotImplemented)
        if result is NotImplemented and type(target) is pointwise:
            result = as_written(target.function, args[1], out, *args[2:])
        elif result is NotImplemented:
            result = target.function(*args)
        op.ways[way] += self.now() - start
        return result


def _why_pytorch(function: Any, twin: Any) -> str:
    if function in routing.OPS:
        return "ours does not cover these arguments"
    return "not converted, too small, or no gradient" if twin in routing.OPS else "we have no such op"


def _step(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, OpTime]:
    with isolated(model, (inputs, keywords)) as (inputs, keywords), torch.enable_grad():
        watch = _Stopwatch(given := [*model.parameters(), *tensors_in((inputs, keywords))])
        with state.changed("observer", watch.formula), state.changed("rules_suspended", True):
            with watch:
                outputs = [y for y in tensors_in(model(*inputs, **keywords)) if y.requires_grad]
            outputs = [y for y in outputs if not y.dim()] or outputs  # a model that computes its loss
            sources = [x for x in given if x.requires_grad]
            for node, op in watch.owners.items():
                private.watch_start(node, functools.partial(watch.switch, op))
            # A backward pass that cannot run leaves the forward's times.
            with contextlib.suppress(RuntimeError), torch.autograd.set_multithreading_enabled(False):
                if outputs and sources:
                    torch.autograd.grad(outputs, sources, list(map(torch.randn_like, outputs)), allow_unused=True)
            watch.switch(OpTime(""))
    return watch.ops


def times(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[OpTime]:
    """The slowest first. Earlier steps compile the kernels, which takes two."""
    ours = [_step(model, inputs, keywords) for _ in range(3)][-1]
    with state.changed("stock_only", True):
        stock = [_step(model, inputs, keywords) for _ in range(2)][-1]
    for name, op in ours.items():
        op.stock_seconds = stock.get(name, OpTime(name)).seconds
    return sorted(ours.values(), key=lambda op: -op.seconds)

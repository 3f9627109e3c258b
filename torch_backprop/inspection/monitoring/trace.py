"""Watching one call of a model, and its backward pass.

Module hooks mark the boundaries in the forward pass. Backward is watched on the graph's own nodes, which in-place edits
and reused modules do not disturb. Nothing here keeps an activation alive.

Looking at every tensor would cost a tenth of a step or more. So most steps pass over the library's own layers, which
give the same result when they are rerun.
"""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from torch_backprop.core import private
from torch_backprop.inspection.graph import is_plumbing, new_nodes, op_name, op_names
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.inspection.monitoring import measures

_LIBRARIES = ("torch.nn.", "torch_backprop.")
_numbers = itertools.count()


@dataclass(eq=False)
class Layer:
    """One call of a module that calls no other, or what a module computes itself between two of its children."""

    path: str
    kind: str
    module: nn.Module | None = None
    is_whole: bool = True
    output: Tensor | None = None  # a sample
    shares: dict[str, Tensor] = field(default_factory=dict)  # dead, saturated
    arriving: list[Tensor] = field(default_factory=list)  # the norms of its outputs' gradients
    leaving: list[Tensor] = field(default_factory=list)  # and of its inputs'
    gradient: Tensor | None = None  # a sample

    def __str__(self) -> str:
        if self.module is None:
            return self.kind
        owner = f"{self.path or 'the model'} ({type(self.module).__name__})"
        return owner if self.is_whole else f"{self.kind or 'the code'} in {owner}"


INPUT, LOSS, SOMEWHERE = (Layer("", kind) for kind in ("the model's input", "the loss", "the model"))


class Sighting(NamedTuple):
    layer: Layer
    op: str  # in backward
    witness: Any


class GraphNode(NamedTuple):
    layer: Layer
    op: str
    sends_to: list[int]


@dataclass
class _Running:
    path: str
    module: nn.Module
    is_leaf: bool = True


class Trace:
    def __init__(self, detailed: bool, thorough: bool, on_backward: Callable[["Trace"], None]) -> None:
        """A `detailed` trace measures each layer. A `thorough` one looks at every tensor for NaN."""
        self.detailed, self.thorough, self._on_backward = detailed, thorough or detailed, on_backward
        self.number = next(_numbers)
        self.running: list[_Running] = []
        self.layers: list[Layer] = []
        self.forward: list[Sighting] = []
        self.backward: list[Sighting] = []
        self.graph: dict[int, GraphNode] = {}
        self.dy: dict[int, Tensor] = {}  # by output, for a rerun
        self.passing_over: nn.Module | None = None
        self.skipped = False
        self.rerun: Any = None
        self._nodes: set[Node] = set()
        self._tensors: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def enter(self, path: str, module: nn.Module, inputs: Any) -> None:
        passes_over = not self.thorough and _is_repeatable(module)
        if self.running:
            self.running[-1].is_leaf = False
            self._claim(self.running[-1], inputs)
        elif not passes_over:
            tensors = self._unseen(inputs)
            self._nodes.update(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)
            self.forward += [Sighting(INPUT, "", measures.witness(tensor)) for tensor in tensors]
        self.running.append(_Running(path, module))
        if passes_over:
            self.passing_over = module

    def leave(self, output: Any) -> None:
        self._claim(self.running.pop(), output)
        self.passing_over = None
        if self.running:
            return
        for place, y in enumerate(tensors_in(output)):
            if measures.is_measurable(y):
                self.forward.append(Sighting(SOMEWHERE, "", measures.witness(y)))
                if y.grad_fn is not None:
                    _on_gradient(y, functools.partial(self._from_the_loss, place))
        self._nodes, self._tensors = set(), {}  # the nodes hold this trace, and it must not hold them

    def _unseen(self, values: Any) -> list[Tensor]:
        found = []
        for tensor in tensors_in(values):
            known, version = self._tensors.get(id(tensor)), 0 if tensor.is_inference() else private.version(tensor)
            if not (known and known[0]() is tensor and known[1] == version) and measures.is_measurable(tensor):
                self._tensors[id(tensor)] = weakref.ref(tensor), version
                found.append(tensor)
        return found

    def _claim(self, running: _Running, values: Any) -> None:
        if not (tensors := self._unseen(values)):
            return
        module = running.module
        if module is self.passing_over:
            self._nodes.update([tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None])
            self.skipped = True
            return
        nodes = new_nodes(tensors, self._nodes)
        working = [node for node in nodes if not is_plumbing(node)]
        kind = type(module).__name__ if running.is_leaf else op_names(working)
        layer = Layer(running.path, kind, module, running.is_leaf)
        self.forward += [Sighting(layer, "", measures.witness(tensor)) for tensor in tensors]
        for node in working:
            node.register_hook(functools.partial(self._look_at, layer, op_name(node)))
        if running.is_leaf or working:
            self.layers.append(layer)
        if self.detailed:
            self._measure(layer, tensors, nodes, op_name(working[0]) if working else layer.kind)

    def _look_at(self, layer: Layer, op: str, gradients: Any, _: Any) -> None:
        self._on_backward(self)
        for gradient in gradients:
            if measures.is_measurable(gradient) and private.has_values(gradient):
                self.backward.append(Sighting(layer, op, measures.witness(gradient)))

    def _from_the_loss(self, place: int, dy: Tensor) -> None:
        self._on_backward(self)
        self.backward.insert(0, Sighting(LOSS, "", measures.witness(dy)))
        if not self.thorough:
            self.dy[place] = dy

    def _measure(self, layer: Layer, tensors: list[Tensor], nodes: list[Node], op: str) -> None:
        y, module = tensors[0].detach(), layer.module
        layer.output = measures.sample(y)
        bounds = (module.min_val, module.max_val) if isinstance(module, nn.Hardtanh) else None
        shares = {"dead": measures.dead_share(y, op), "saturated": measures.saturated_share(layer.output, op, bounds)}
        layer.shares = {name: share for name, share in shares.items() if share is not None}
        for tensor in tensors:
            if tensor.grad_fn is not None:
                _on_gradient(tensor, functools.partial(_note_arrival, layer))

        def leads_out(parent: Any) -> bool:
            is_leaf = hasattr(parent, "variable")
            return parent is not None and (
                not isinstance(parent.variable, nn.Parameter) if is_leaf else parent not in own
            )

        own = set(nodes)
        exits = {
            node: [(id(edge[0]), edge[1]) if leads_out(edge[0]) else None for edge in node.next_functions]
            for node in nodes
        }
        sums = _Departures(layer, Counter(edge for edges in exits.values() for edge in edges))
        for node in nodes:
            self.graph[id(node)] = GraphNode(
                layer, op_name(node), [id(parent) for parent, _ in node.next_functions if parent]
            )
            if any(exits[node]):
                node.register_hook(functools.partial(sums.add, exits[node]))


def _is_repeatable(module: nn.Module) -> bool:
    """Two of its hooks are the monitor's."""
    ordinary = type(module).__module__.startswith(_LIBRARIES) and private.hook_count(module) <= 2
    return ordinary and all(map(_is_repeatable, module.children()))


class _Departures:
    """Adds up what a layer's nodes send to each of its inputs."""

    def __init__(self, layer: Layer, expected: Counter[Any]) -> None:
        self._layer, self._expected = layer, expected
        self._waiting: dict[Any, list[Tensor]] = {}

    def add(self, edges: list[Any], gradients: Any, _: Any) -> None:
        for edge, gradient in zip(edges, gradients, strict=True):
            if edge and measures.is_measurable(gradient) and private.has_values(gradient):
                parts = self._waiting.setdefault(edge, [])
                parts.append(gradient.detach())
                if len(parts) == self._expected[edge]:
                    self._layer.leaving.append(measures.norm(functools.reduce(Tensor.add, self._waiting.pop(edge))))


def _note_arrival(layer: Layer, dy: Tensor) -> None:
    layer.arriving.append(measures.norm(dy))
    if layer.gradient is None:
        layer.gradient = measures.sample(dy)


def _on_gradient(tensor: Tensor, note: Callable[[Tensor], None]) -> None:
    """An in-place edit of a view cuts the view's own node out of the graph, so a reshaped tensor's base stands in."""
    base = private.base(tensor)
    shape = tensor.shape
    if (
        base is not None
        and base.grad_fn is not None
        and base.numel() == tensor.numel()
        and base.is_contiguous()
        and tensor.is_contiguous()
    ):
        tensor = base
    place = tensor.output_nr

    def hook(gradients: Any) -> None:
        if gradients[place] is not None and private.has_values(gradients[place]):
            note(gradients[place].detach().reshape(shape))

    assert tensor.grad_fn is not None
    tensor.grad_fn.register_prehook(hook)

"""Running one of PyTorch's ops inside a Function, along with the backward op that PyTorch pairs it with.

Which kernel runs (FlashAttention, cuDNN, MPS), and what it saves, depends on the device and PyTorch's version. So the
op records a small graph of its own. All that it saves goes through our context, where replay and checkpoints find it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torch_backprop.core import Function, apply, differentiating, private
from torch_backprop.core.function import Kept
from torch_backprop.core.interrupts import with_gradients, with_saved_tensor_hooks
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels.stand_ins import named_after


@dataclass
class Call:
    """Each function takes the call's tensors, and refers to no other large one."""

    stock: Callable[..., Any]
    own: Callable[..., Any] | None
    """Our formula, for second derivatives, which most fused ops lack. None if it would draw other noise."""
    rerun: Callable[..., Any] | None = None
    """What a replay runs, if `stock` has an effect that must not be repeated."""
    kept: tuple[Kept, ...] = ()
    extends: Graph | None = None


class _Entry(torch.autograd.Function):
    """Where a graph begins. Unlike a leaf, this holds no memory."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple([x.detach() for x in tensors])


class Graph:
    """Its nodes save only places in `shelf`, which is filled for as long as they run.

    A graph of gradients extends the one that they are of. Its first inputs are all that that one saved.
    """

    def __init__(self, extends: Graph | None) -> None:
        self.shelf: list[Any] = extends.shelf if extends else []
        self.inputs: dict[int, GradientEdge] = dict(extends.inputs) if extends else {}
        self.outputs: list[GradientEdge | None] = []

    def record(self, function: Callable[..., Any], tensors: Sequence[Any], needs: Sequence[bool]) -> Any:
        """The results, and what to save: the inputs, and then whatever else the nodes need."""
        given, shelf = list(tensors), self.shelf
        fresh = [slot for slot in range(len(given)) if needs[slot] and slot not in self.inputs]
        anchor = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        for slot, alias in zip(fresh, _Entry.apply(anchor, [given[slot] for slot in fresh]), strict=True):
            given[slot], self.inputs[slot] = alias, get_gradient_edge(alias)
        places = {id(x): slot for slot, x in enumerate(given)}

        def pack(x: Tensor) -> int:
            if id(x) in places:
                return places[id(x)]
            shelf.append(x.detach())
            return len(shelf) - 1

        try:
            shelf[:] = tensors
            results = with_saved_tensor_hooks(pack, shelf.__getitem__, function, given, {})
            self.outputs = [
                (y is not None and y.requires_grad and get_gradient_edge(y)) or None for y in as_tuple(results)
            ]
            return results, list(shelf)
        finally:
            shelf.clear()

    def gradients(self, dys: Sequence[Any], count: int, **options: bool) -> tuple[Any, ...]:
        """Those of the first `count` inputs."""
        return _gradients(self.outputs, dys, self.inputs, count, **options)


def _gradients(outputs: Any, dys: Sequence[Any], inputs: dict[int, Any], count: int, **options: bool) -> Any:
    pairs = [(y, dy) for y, dy in zip(outputs, dys, strict=True) if y is not None and dy is not None]
    found: Any = ()
    if pairs:
        ys, dys = zip(*pairs, strict=True)
        found = torch.autograd.grad(ys, list(inputs.values()), dys, allow_unused=True, **options)
    return tuple(map(dict(zip(inputs, found, strict=False)).get, range(count)))


class ThroughGraph(Function):
    """Takes tensors, and then a `Call`. Saves them, and what PyTorch's op saves."""

    @staticmethod
    def kept_by_stock(*args: Any) -> tuple[Kept, ...]:
        return args[-1].kept

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *tensors, call = args
        function, call.stock = call.stock, call.rerun or call.stock
        if not any(ctx.needs_input_grad):
            return function(*tensors)
        ctx.graph, ctx.own, ctx.count, ctx.is_extended = Graph(call.extends), call.own, len(tensors), bool(call.extends)
        results, saved = with_gradients(ctx.graph.record, function, tensors, ctx.needs_input_grad)
        FunctionCtx.save_for_backward(ctx, *saved)  # as they are: a workspace of bytes is no mask
        ctx.set_materialize_grads(False)
        outputs = tuple([None if y is None else y.detach() for y in as_tuple(results)])
        pairs = zip(outputs, ctx.graph.outputs, strict=True)
        ctx.mark_non_differentiable(*[y for y, edge in pairs if y is not None and edge is None])
        return outputs if isinstance(results, tuple) else outputs[0]

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Any, ...]:
        saved, graph = ctx.saved_tensors, ctx.graph
        if differentiating():
            ctx.is_extended = True
            return *_differentiable_gradients(ctx, saved, dys), None
        dys = tuple([dy if dy is None or 0 not in dy.stride() else dy.contiguous() for dy in dys])
        try:
            graph.shelf[:] = saved
            return *graph.gradients(dys, ctx.count, retain_graph=ctx.is_extended or private.keeps_graph()), None
        finally:
            graph.shelf.clear()


def _differentiable_gradients(ctx: Any, saved: Sequence[Any], dys: Sequence[Any]) -> Any:
    """From our formula if possible, and otherwise from the derivative of PyTorch's backward op, if it has one."""
    graph, count, first = ctx.graph, ctx.count, len(saved)
    given = [x.view_as(x) if slot in graph.inputs else x for slot, x in enumerate(saved[:count])]
    if ctx.own and (results := ctx.own(*given)) is not NotImplemented:
        return _gradients(
            as_tuple(results), dys, {slot: given[slot] for slot in graph.inputs}, count, create_graph=True
        )
    call = Call(lambda *tensors: graph.gradients(tensors[first:], count, create_graph=True), None, extends=graph)
    return ThroughGraph.apply(*saved, *dys, call)


@functools.cache
def _standing_for(op: type[Function]) -> type[Function]:
    stand_in = named_after(op)(ThroughGraph)
    stand_in.replayable = op.replayable
    return stand_in


def through_graph(op: type[Function], call: Call, *tensors: Tensor | None) -> Any:
    return apply(_standing_for(op), *tensors, call)

"""Running a node's `backward`, so that it can share its passes over memory with its neighbours'.

An op that a back end lists in `FUSING` is given `Deferred`s for dy and for its replayed tensors, and its pointwise
formulas then return `Deferred`s too. Such a gradient is computed as the node ends, over dy if no one else holds that.
But if the next node is listed too, and no one is watching, it gets there uncomputed, inside a `Carrier`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torch_backprop.core import Function, paths, pointwise, private
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state
from torch_backprop.memory import ownership, pool
from torch_backprop.memory.deferred import Deferred, computed


class Fusing(NamedTuple):
    """What an op's `backward` hands to nothing but formulas."""

    dy: bool
    saved: bool
    is_as_tested: Callable[[], bool]


FUSING: dict[type[Function], Fusing] = {}


@functools.cache
def _plain_form(op: Any) -> Any:
    """The op behind its in-place forms. A rule's `backward`, and one that widens, want tensors."""
    while vars(op).get("wraps") and not (op.needs_float32 or hasattr(op, "is_ruled")):
        op = op.wraps
    return op


@pointwise
def gradient_sum(a: Tensor, b: Tensor) -> Tensor:
    return a + b


class Carrier(Tensor):
    """Autograd passes only tensors. To any op, this one is the gradient that it stands for."""

    deferred: Deferred
    versions: list[int]

    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.add.Tensor and not kwargs and _are_alike(*args):  # autograd is adding up
            return computed(gradient_sum(*[each.opened() if type(each) is cls else each for each in args]))
        args, kwargs = private.map_tensors(lambda each: each.opened().tensor(), (args, kwargs or {}), cls)
        return function(*args, **kwargs)

    def opened(self) -> Deferred:
        if self.deferred.expression is not None and self.versions != _versions(self.deferred):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation "
                "during the backward pass"
            )
        return self.deferred


def _are_alike(a: Any, b: Any) -> bool:
    kinds = {type(a), type(b)} <= {Tensor, Carrier}
    return kinds and (a.shape, a.dtype, a.layout) == (b.shape, b.dtype, b.layout) and not torch.is_grad_enabled()


def _versions(deferred: Deferred) -> list[int]:
    return [private.version(each) for each in deferred.operands if type(each) is Tensor]


def run(ctx: Any, dys: tuple[Any, ...]) -> Any:
    op = private.function_of(ctx)
    fusing = FUSING.get(_plain_form(op))
    if fusing is not None and _may_fuse(dys) and fusing.is_as_tested():
        gradients = _fused(op, fusing, ctx, dys)
    elif type(dys[0]) is Carrier:
        gradients = BackwardCFunction.apply(ctx, dys[0].opened().tensor())
    else:
        gradients = BackwardCFunction.apply(ctx, *dys)
    if ctx.lends:
        pool.lend_gradients(ctx.lends, gradients)
    return gradients


def _may_fuse(dys: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled() or type(dys[0]) not in (Tensor, Carrier) or private.watched():
        return False
    least = paths.FUSION_ELEMENTS.get(paths.kernel_policy()) if private.compiler_callback() is None else None
    return least is not None and dys[0].is_cpu and dys[0].numel() >= least


for _function in (run, _may_fuse):
    private.never_compile_alone(_function.__code__)


def _incoming(dys: tuple[Any, ...]) -> Deferred:
    is_unshared = ownership.is_unshared(dys)
    if type(dy := dys[0]) is not Carrier:
        return Deferred.of(dy, is_unshared and ownership.is_alone_in_its_memory(dy))
    if not is_unshared:
        return Deferred.of(dy.opened().tensor(), False)
    deferred = dy.opened()
    del dy.deferred
    return deferred


def _fused(op: Any, fusing: Fusing, ctx: Any, dys: tuple[Any, ...]) -> Any:
    dy = _incoming(dys) if fusing.dy else dys[0]
    if fusing.dy and fusing.saved and sum(ctx.needs_input_grad) > 1 + (op.backward is not _plain_form(op).backward):
        dy.compute()  # it will be read twice
    if fusing.saved and ctx.has_plans:
        gradients = with_attribute(state, "deferring", ctx, op.backward, ctx, dy)
    else:
        gradients = op.backward(ctx, dy)
    del dy
    if type(gradients) is not tuple:
        return _outgoing(ctx, 0, gradients) if type(gradients) is Deferred else gradients
    return tuple([_outgoing(ctx, at, each) if type(each) is Deferred else each for at, each in enumerate(gradients)])


def _outgoing(ctx: Any, slot: int, gradient: Deferred) -> Tensor:
    if gradient.may_wait and (expression := gradient.expression) is not None and not ctx.is_observed:
        node = ctx.next_functions[slot][0]
        fusing = FUSING.get(_plain_form(private.function_of(node))) if hasattr(node, "is_observed") else None
        if fusing is not None and fusing.dy and not node.is_observed and private.captures_no_gradient():
            carrier = private.wrapper_tensor(Carrier, expression.layout, expression.dtype)
            carrier.deferred, carrier.versions = gradient, _versions(gradient)
            return carrier
    return gradient.tensor()


def saved_tensors(ctx: Any, read: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Autograd unpacks only tensors, so each `Deferred` comes by way of a list, and a meta tensor keeps its place."""
    found = list[Deferred]()
    tensors = with_attribute(state, "deferring", found, read, ctx)
    return tuple([found.pop(0) if found and each is not None and each.is_meta else each for each in tensors])

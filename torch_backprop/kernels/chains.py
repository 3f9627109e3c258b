"""Replaying several cheap ops as one kernel, such as a norm, a residual sum and the activation after them.

Each op's `forward` runs on placeholders, while its pointwise formulas are noted and not run. That is done once for
each signature.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Function, Positions, devices, extensions, formula, paths, pointwise, private
from torch_backprop.core.function import run_forward
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.layout import Layout
from torch_backprop.core.state import state
from torch_backprop.core.variants import HALF
from torch_backprop.kernels import devices_for, edits, failures
from torch_backprop.layers import arithmetic
from torch_backprop.memory.deferred import Deferred
from torch_backprop.memory.ledger import Recipe, View
from torch_backprop.memory.recipes import Plan

_SIGNATURES = 4096  # that are remembered

_unchainable: set[type[Function]] = set()  # found to do more than call pointwise formulas


class Step(NamedTuple):
    """Its arguments are places in the list of the operands, followed by every earlier step's results."""

    reach: Any  # another object once the formula has been edited
    function: Any
    arguments: tuple[int, ...]
    dtype: torch.dtype  # that its numbers are rounded to


class Chain(NamedTuple):
    operands: tuple[Any, ...]  # the kind of each, in the back end's terms
    steps: tuple[Step, ...]


class Chainer(NamedTuple):
    """What a back end supplies. Each function may raise `Unsuitable`."""

    dtypes: tuple[torch.dtype, ...]
    kind_of: Callable[[Any, Layout, torch.device, bool], Any]
    """An operand's kind. The last argument says whether a hash reads it."""
    masks: Callable[[Chain], tuple[bool, ...]]
    """Which results of a chain of one step are masks."""
    plan: Callable[[Chain, Layout, list[Any], Tensor, int], Callable[[list[Any], Tensor | None], Tensor]]
    """Given operands, a tensor like the result, and which of the last step's it is. Later it gets their bases."""
    patience: int = 0
    """How many calls of a signature go op by op before its kernel is worth compiling."""


chainers: dict[str | None, Chainer] = {}  # by device


def add(a: Any, b: Any, alpha: Any) -> Any:
    return a + alpha * b


def multiply(a: Any, b: Any) -> Any:
    return a * b


_AS_POINTWISE: dict[Any, Any] = {arithmetic.scaled_sum: add, arithmetic.elementwise_product: multiply}


@functools.cache
def _calls_only_pointwise(op: type[Function]) -> bool:
    """Anyone else's `forward` must get real tensors."""
    if op.promised_forward.__module__.startswith(f"{__package__}.triton."):
        return True
    named = map(op.promised_forward.__globals__.get, edits.names_in(op.promised_forward.__code__)[1])
    kinds = {type(each) is pointwise or each in _AS_POINTWISE for each in named if isinstance(each, formula)}
    return op.promised_forward.__module__.startswith("torch_backprop.layers.") and kinds == {True}


def _is_chainable(op: type[Function]) -> bool:
    return op not in _unchainable and _calls_only_pointwise(op)


def _rounds_otherwise(device: torch.device, a: Tensor, b: Any, alpha: Any) -> bool:
    """Than PyTorch's sum, which on the CPU first rounds a number to the tensor's dtype."""
    return alpha != 1 or (device.type == "cpu" and a.dtype in HALF and not isinstance(b, Tensor))


class _NotPointwise(Exception):
    pass


class _Leaf(NamedTuple):
    slot: int
    view: View
    dtype: torch.dtype
    spare: bool  # it is replayed for this call alone


class _Call(NamedTuple):
    """The signature of a replay. Its arguments are other calls, leaves and options."""

    op: type[Function]
    view: View
    dtype: torch.dtype
    args: tuple[Any, ...]


def _signature(plan: Plan, leaves: list[Any]) -> _Call:
    """The tensors, and the plans that cannot join the chain, are added to the list."""
    recipe: Any = plan.source
    args = list(recipe.args)
    for slot, arg in enumerate(args):
        if type(arg) is Plan:
            inner: Any = arg.source
            is_whole = type(inner) is Recipe and arg.view == inner.view
            if is_whole and arg.view[0] == recipe.view[0] and _is_chainable(inner.op):
                args[slot] = _signature(arg, leaves)
                continue
            args[slot] = _Leaf(len(leaves), arg.view[:2], arg.dtype, is_whole and not arg.is_saved_join())
            leaves.append(arg)
        elif isinstance(arg, Tensor):
            args[slot] = _Leaf(len(leaves), (arg.shape, arg.stride(), arg.device), arg.dtype, False)
            leaves.append(arg)
        elif type(arg) is list:
            args[slot] = tuple(arg)
    return _Call(recipe.op, recipe.view, plan.dtype, tuple(args))


class _Recorder:
    """Until the operands have all been seen, the results have negative places."""

    def __init__(self, chainer: Chainer, layout: Layout, leaves: list[Tensor]) -> None:
        self.chainer, self.layout, self.device = chainer, layout, max(leaves, key=Tensor.get_device).device
        self.spares: set[int] = set()
        self.leaves = [each.detach() for each in leaves]  # so that each is its own views' base
        self.reaches: list[edits.Reach] = []
        self.operands: list[Any] = []
        self.kinds: list[Any] = []
        self.steps: list[Step] = []
        self.results: dict[int, tuple[int, Tensor]] = {}  # by the placeholder's id
        self.count = 0
        self.latest: list[Tensor] = []  # the last step's results

    def __call__(self, target: Any, args: tuple[Any, ...]) -> Any:
        if type(target) is pointwise and args[1] is None:
            function, args = target.function, args[2:]
        elif target in _AS_POINTWISE and not edits.reach(target).edited:
            function = _AS_POINTWISE[target]
        else:
            raise _NotPointwise
        hashing = type(args[0]) is Positions
        first = args[0].like if hashing else args[0]
        mixed = type(target) is not pointwise and getattr(args[1], "dtype", first.dtype) is not first.dtype
        if hashing and first.shape != self.layout.shape:  # it draws for whole channels
            raise _NotPointwise
        if (
            first.dtype not in self.chainer.dtypes
            or mixed
            or (function is add and _rounds_otherwise(self.device, *args))
        ):
            raise failures.Unsuitable
        kinds = tuple([self.chainer.kind_of(arg, self.layout, self.device, hashing) for arg in args])
        step = Step(edits.reach(target), function, tuple(map(self._place, args, kinds)), first.dtype)
        self.steps.append(step)
        masks = self.chainer.masks(Chain(kinds, (step._replace(arguments=tuple(range(len(args)))),)))
        results = []
        for is_mask in masks:
            self.count += 1
            results.append(self._placeholder(-self.count, *self.layout, torch.bool if is_mask else first.dtype))
        self.latest = results
        return results[0] if len(results) == 1 else tuple(results)

    def _placeholder(self, place: int, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        self.results[id(tensor)] = place, tensor
        return tensor

    def _place(self, arg: Any, kind: Any) -> int:
        if id(arg) in self.results:
            return self.results[id(arg)][0]
        if isinstance(arg, Tensor) and arg.is_meta:  # something else was done to a placeholder
            raise _NotPointwise
        self.kinds.append(kind)
        self.operands.append(arg)
        return len(self.operands) - 1

    def record(self, call: _Call) -> Tensor:
        """A placeholder for the call's result."""
        args = [
            self.record(arg) if type(arg) is _Call else self.leaves[arg.slot] if type(arg) is _Leaf else arg
            for arg in call.args
        ]
        self.spares.update(arg.slot for arg in call.args if type(arg) is _Leaf and arg.spare)
        self.reaches.append(edits.reach(call.op.promised_forward, tuple(args)))
        try:
            y, _ = with_attribute(state, "chain", self, run_forward, call.op.promised_forward, args)
            if id(y) not in self.results:
                raise _NotPointwise
        except _NotPointwise:
            _unchainable.add(call.op)
            raise
        if y.dtype is not call.dtype:
            raise failures.Unsuitable
        return self._placeholder(self.results[id(y)][0], call.view[0], call.view[1], y.dtype)

    def origin(self, operand: Any) -> int | None:
        """The leaf whose address it has, or None for a number."""
        if not isinstance(operand, Tensor):
            return None
        for slot, leaf in enumerate(self.leaves):
            if (operand is leaf or private.base(operand) is leaf) and operand.data_ptr() == leaf.data_ptr():
                return slot
        raise failures.Unsuitable  # `forward` computed it

    def chain(self) -> Chain:
        def final(step: Step) -> Step:
            return step._replace(arguments=tuple(at if at >= 0 else len(self.kinds) - 1 - at for at in step.arguments))

        return Chain(tuple(self.kinds), tuple(map(final, self.steps)))


class _Known(NamedTuple):
    launch: Callable[[list[Any], Tensor | None], Tensor]
    operands: list[tuple[int | None, Any]]  # a leaf's slot, or else a number
    out: int | None  # a leaf to write over
    reaches: list[edits.Reach]


def _compile(chainer: Chainer, call: _Call, leaves: list[Tensor]) -> _Known:
    recorder = _Recorder(chainer, layout := Layout(*call.view[:2]), leaves)
    place = recorder.results[id(recorder.record(call))][0]
    if (result := len(recorder.latest) - recorder.count - 1 - place) < 0:
        raise failures.Unsuitable
    operands, origins = recorder.operands, list(map(recorder.origin, recorder.operands))
    like = torch.empty(0, dtype=call.dtype, device=recorder.device)
    launch = chainer.plan(recorder.chain(), layout, operands, like, result)
    misread = {at for at, x in zip(origins, operands, strict=True) if at is not None and not layout.matches(x)}
    outs = [at for at in recorder.spares - misread if layout.matches(leaves[at]) and leaves[at].dtype is call.dtype]
    numbers = [0 if isinstance(x, (Tensor, Positions)) else x for x in operands]
    reaches, out = list(dict.fromkeys(recorder.reaches)), None if result else min(outs, default=None)
    return _Known(launch, list(zip(origins, numbers, strict=True)), out, reaches)


_known: dict[Any, _Known | int | None] = {}  # or how often it has been seen, or None if no kernel suits it


def _chainer(x: Tensor) -> Chainer | None:
    policy = paths.kernel_policy()
    return None if policy == "never" else chainers.get(devices_for(devices.type_of(x), policy)[0])


def is_chained(op: type[Function], y: Tensor) -> bool:
    return _chainer(y) is not None and _is_chainable(op)


def run(plan: Plan, defer: bool) -> Any:
    recipe, first = plan.source, plan.first_tensor()
    chainer = _chainer(first)
    if not (chainer and type(recipe) is Recipe and _is_chainable(recipe.op)) or private.watched():
        return NotImplemented
    call = _signature(plan, leaves := list[Any]())
    known = _known.get(key := (call, chainer.plan, first.device, torch.get_num_threads()), 0)
    if type(known) is _Known and not all(map(edits.Reach.is_current, known.reaches)):
        known = 0
    if type(known) is int and len(_known) >= _SIGNATURES:
        _known.clear()
    if type(known) is int and known < chainer.patience:
        _known[key], known = known + (not defer), None  # one that is not deferred is asked for again
    if known is None:
        return NotImplemented
    leaves = [each.as_ingredient() if type(each) is Plan else each for each in leaves]
    if not isinstance(known, _Known):
        try:
            known = _known[key] = _compile(chainer, call, leaves)
        except failures.Postponed:
            return NotImplemented
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not isinstance(error, (_NotPointwise, failures.Unsuitable)):
                failures.report(error, "a replay")
            _known[key] = None
            return NotImplemented
    operands = [number if slot is None else leaves[slot] for slot, number in known.operands]
    if defer:
        return Deferred(known.launch, operands, [] if known.out is None else [[leaves[known.out]]], True, plan.view[0])
    return known.launch(operands, None if known.out is None else leaves[known.out])


extensions.run_chain, extensions.is_chained = run, is_chained

"""Replaying several cheap ops as one kernel, such as a norm, a residual sum and the activation after them.

Each op's `forward` runs on placeholders, while its pointwise formulas are noted and not run. That is done once for
each signature.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Function, Positions, formula, pointwise, private
from torch_backprop.core.function import run_forward
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.layout import Layout
from torch_backprop.core.state import state
from torch_backprop.kernels import edits, failures, stand_ins
from torch_backprop.kernels.triton import codegen
from torch_backprop.kernels.triton.codegen import FLAT, Chain, Step
from torch_backprop.kernels.triton.launch import DTYPES
from torch_backprop.kernels.triton.pointwise import Plan as Launch
from torch_backprop.kernels.triton.pointwise import operand_of, plan_for
from torch_backprop.layers import arithmetic
from torch_backprop.memory.ledger import Recipe, View
from torch_backprop.memory.recipes import Plan

_SIGNATURES = 4096  # that are remembered

_unchainable: set[type[Function]] = set()  # found to do more than call pointwise formulas


def add(a: Any, b: Any, alpha: Any) -> Any:
    return a + alpha * b


def multiply(a: Any, b: Any) -> Any:
    return a * b


_AS_POINTWISE: dict[Any, Any] = {arithmetic.scaled_sum: add, arithmetic.elementwise_product: multiply}


@functools.cache
def _is_as_tested(reach: edits.Reach) -> bool:
    return not reach.edited


@functools.cache
def _calls_only_pointwise(op: type[Function]) -> bool:
    """Anyone else's `forward` must get real tensors."""
    if op.promised_forward.__module__.startswith(f"{__package__}."):
        return True
    named = map(op.promised_forward.__globals__.get, edits.names_in(op.promised_forward.__code__)[1])
    kinds = {type(each) is pointwise or each in _AS_POINTWISE for each in named if isinstance(each, formula)}
    return op.promised_forward.__module__.startswith("torch_backprop.layers.") and kinds == {True}


def is_chainable(op: type[Function]) -> bool:
    return op not in _unchainable and _calls_only_pointwise(op)


class _NotPointwise(Exception):
    pass


class _Leaf(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Call(NamedTuple):
    """The signature of a replay. Its arguments are other calls, leaves and options."""

    op: type[Function]
    view: View
    dtype: torch.dtype
    args: tuple[Any, ...]


def _signature(plan: Plan, leaves: list[Tensor]) -> _Call:
    """Whatever cannot join the chain is replayed now. The tensors are added to the list."""
    recipe: Any = plan.source
    args = list(recipe.args)
    for slot, arg in enumerate(args):
        if type(arg) is Plan:
            inner: Any = arg.source
            joins = type(inner) is Recipe and arg.view == inner.view and arg.view[0] == recipe.view[0]
            args[slot] = arg = _signature(arg, leaves) if joins and is_chainable(inner.op) else arg.run()
        if isinstance(arg, Tensor):
            args[slot] = _Leaf(len(leaves), arg.shape, arg.stride(), arg.dtype, arg.device)
            leaves.append(arg)
        elif type(arg) is list:
            args[slot] = tuple(arg)
    return _Call(recipe.op, recipe.view, plan.dtype, tuple(args))


class _Recorder:
    """Until the operands have all been seen, the results have negative places."""

    def __init__(self, layout: Layout, leaves: list[Tensor]) -> None:
        self.layout, self.device = layout, max(leaves, key=Tensor.get_device).device
        self.leaves = [each.detach() for each in leaves]  # so that each is its own views' base
        self.reaches: list[edits.Reach] = []
        self.operands: list[Any] = []
        self.kinds: list[tuple[str, Any]] = []
        self.steps: list[Step] = []
        self.results: dict[int, tuple[int, Tensor]] = {}  # by the placeholder's id
        self.count = 0

    def __call__(self, target: Any, args: tuple[Any, ...]) -> Any:
        if type(target) is pointwise and args[1] is None:
            function, args = target.function, args[2:]
        elif target in _AS_POINTWISE and _is_as_tested(edits.reach(target)):
            function = _AS_POINTWISE[target]
        else:
            raise _NotPointwise
        hashing = type(args[0]) is Positions
        first = args[0].like if hashing else args[0]
        mixed = type(target) is not pointwise and getattr(args[1], "dtype", first.dtype) is not first.dtype
        if hashing and first.shape != self.layout.shape:  # it draws for whole channels
            raise _NotPointwise
        if first.dtype not in DTYPES or mixed:
            raise failures.Unsuitable
        places = tuple(self._place(arg, hashing) for arg in args)
        kinds = tuple(self.kinds[at] if at >= 0 else (FLAT, arg.dtype) for at, arg in zip(places, args, strict=True))
        self.steps.append(step := Step(edits.reach(target), function, places, first.dtype))
        masks = codegen.result_masks(Chain(kinds, (step._replace(arguments=tuple(range(len(args)))),)))
        results = []
        for is_mask in masks:
            self.count += 1
            results.append(self._placeholder(-self.count, *self.layout, torch.bool if is_mask else first.dtype))
        return results[0] if len(results) == 1 else tuple(results)

    def _placeholder(self, place: int, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        self.results[id(tensor)] = place, tensor
        return tensor

    def _place(self, arg: Any, hashing: bool) -> int:
        if id(arg) in self.results:
            return self.results[id(arg)][0]
        if isinstance(arg, Tensor) and arg.is_meta:  # something else was done to a placeholder
            raise _NotPointwise
        self.kinds.append(operand_of(arg, self.layout, self.device, hashing))
        self.operands.append(arg)
        return len(self.operands) - 1

    def record(self, call: _Call) -> Tensor:
        """A placeholder for the call's result."""
        args = [
            self.record(arg) if type(arg) is _Call else self.leaves[arg.slot] if type(arg) is _Leaf else arg
            for arg in call.args
        ]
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

    def origins(self) -> list[Any]:
        """For each operand: its number, or the leaf that it is a view of, or None if it was computed."""
        slots = {id(leaf): slot for slot, leaf in enumerate(self.leaves)}

        def origin(operand: Any) -> Any:
            if not isinstance(operand, Tensor):
                return 0 if type(operand) is Positions else operand
            slot = slots.get(id(operand), slots.get(id(private.base(operand))))
            if slot is None or operand.data_ptr() != self.leaves[slot].data_ptr():
                return None
            return _Leaf(slot, operand.shape, (), operand.dtype, operand.device)

        return list(map(origin, self.operands))

    def chain(self) -> Chain:
        def final(step: Step) -> Step:
            return step._replace(arguments=tuple(at if at >= 0 else len(self.kinds) - 1 - at for at in step.arguments))

        return Chain(tuple(self.kinds), tuple(map(final, self.steps)))


class _Known(NamedTuple):
    launch: Launch
    origins: list[Any]
    result: int
    reaches: list[edits.Reach]


_known: dict[_Call, _Known] = {}


def _run(call: _Call, leaves: list[Tensor]) -> Any:
    known = _known.get(call)
    if known is not None and all(map(edits.Reach.is_current, known.reaches)):
        return known.launch([leaves[each.slot] if type(each) is _Leaf else each for each in known.origins])[
            known.result
        ]
    recorder = _Recorder(Layout(*call.view[:2]), leaves)
    place = recorder.results[id(recorder.record(call))][0]
    like = torch.empty(0, dtype=call.dtype, device=recorder.device)
    launch = plan_for(recorder.chain(), recorder.layout, recorder.operands, like)
    if (result := len(launch.masks) - recorder.count - 1 - place) < 0:
        return NotImplemented
    if not (launch.copies or None in (origins := recorder.origins())):
        if len(_known) >= _SIGNATURES:
            _known.clear()
        _known[call] = _Known(launch, origins, result, list(dict.fromkeys(recorder.reaches)))
    return launch(recorder.operands)[result]


def run(plan: Plan) -> Any:
    if not (type(plan.source) is Recipe and is_chainable(plan.source.op)):
        return NotImplemented
    call = _signature(plan, leaves := list[Tensor]())
    try:
        return _run(call, leaves)
    except (_NotPointwise, failures.Unsuitable, failures.Postponed):
        return NotImplemented
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failures.report(error, "a replay")
        return NotImplemented


stand_ins.chainers["cuda"] = stand_ins.Chainer(is_chainable, run)

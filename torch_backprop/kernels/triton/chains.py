"""Replaying several cheap ops as one kernel, such as a norm, a residual sum and the activation after them.

Each op's `forward` runs on placeholders, while its pointwise formulas are noted and not run.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Function, Positions, formula, pointwise
from torch_backprop.core.function import run_forward
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.layout import Layout
from torch_backprop.core.state import state
from torch_backprop.kernels import edits, failures, stand_ins
from torch_backprop.kernels.triton import codegen
from torch_backprop.kernels.triton.codegen import FLAT, Chain, Step
from torch_backprop.kernels.triton.launch import DTYPES
from torch_backprop.kernels.triton.pointwise import operand_of, plan_for
from torch_backprop.layers import arithmetic
from torch_backprop.memory.ledger import Recipe
from torch_backprop.memory.recipes import Plan

_unchainable: set[type[Function]] = set()  # found to do more than call pointwise formulas


def add(a: Any, b: Any, alpha: Any) -> Any:
    return a + alpha * b


def multiply(a: Any, b: Any) -> Any:
    return a * b


_AS_POINTWISE = {arithmetic.scaled_sum: add, arithmetic.elementwise_product: multiply}


@functools.cache
def _is_as_tested(reach: edits.Reach) -> bool:
    return not reach.edited()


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


class _Recorder:
    """Until the operands have all been seen, the results have negative places."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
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

    def takes(self, plan: Plan) -> bool:
        recipe = plan.source
        return isinstance(recipe, Recipe) and recipe.view[0] == self.layout.shape and is_chainable(recipe.op)

    def record(self, plan: Plan) -> Tensor:
        """A placeholder for the plan's whole result."""
        recipe: Any = plan.source
        args = [
            arg
            if type(arg) is not Plan
            else self.record(arg)
            if arg.is_whole_temporary() and self.takes(arg)
            else arg.run()
            for arg in recipe.args
        ]
        try:
            y, _ = with_attribute(state, "chain", self, run_forward, recipe.op.promised_forward, args)
            if id(y) not in self.results:
                raise _NotPointwise
        except _NotPointwise:
            _unchainable.add(recipe.op)
            raise
        if y.dtype is not plan.dtype:
            raise failures.Unsuitable
        return self._placeholder(self.results[id(y)][0], *recipe.view[:2], y.dtype)

    def chain(self) -> Chain:
        def final(step: Step) -> Step:
            return step._replace(arguments=tuple(at if at >= 0 else len(self.kinds) - 1 - at for at in step.arguments))

        return Chain(tuple(self.kinds), tuple(map(final, self.steps)))


def run(plan: Plan) -> Any:
    recipe: Any = plan.source
    device = next(plan.tensors()).device
    recorder = _Recorder(Layout(*recipe.view[:2]), device)
    if not recorder.takes(plan):
        return NotImplemented
    try:
        place = recorder.results[id(recorder.record(plan))][0]
        like = torch.empty(0, dtype=plan.dtype, device=device)
        results = plan_for(recorder.chain(), recorder.layout, recorder.operands, like)(recorder.operands)
    except (_NotPointwise, failures.Unsuitable, failures.Postponed):
        return NotImplemented
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failures.report(error, "a replay")
        return NotImplemented
    at = len(results) - recorder.count - 1 - place
    return results[at] if at >= 0 else NotImplemented


stand_ins.chainers["cuda"] = stand_ins.Chainer(is_chainable, run)

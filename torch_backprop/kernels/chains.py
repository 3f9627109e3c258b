"""Replaying several pointwise ops in one pass over memory.

Each op's own `forward` runs on stand-ins, which note the formulas that it calls. Anything else that it does to one
raises, and that op is then replayed alone. The formulas' usual kernels take turns on each block of the result, so the
bits are the same, nothing more is compiled, and no intermediate leaves the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import paths, recipes
from torch_backprop.core.function import Context
from torch_backprop.core.layout import Layout
from torch_backprop.core.recipes import Plan, Recipe
from torch_backprop.kernels import failures

_FEWEST_ELEMENTS = 1 << 21  # smaller intermediates stay in the cache anyway
_DTYPES = (torch.float32, torch.bfloat16)


class Unchainable(Exception):
    pass


class Step(NamedTuple):
    """A call of a formula whose first result is the value that it stands for."""

    plan: Any
    args: tuple[Any, ...]  # a `Step` or a `Plan` in the place of each stand-in
    words: list[int]


def _sum(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a * b


_ARITHMETIC = {torch.add: _sum, torch.mul: _product}
_DEFAULTS = {"alpha": 1, "out": None}
_HARMLESS = (Tensor.dim, Tensor.numel, Tensor.shape.__get__, Tensor.dtype.__get__)  # type: ignore[attr-defined]


class StandIn(Tensor):
    """A tensor that has yet to be computed. Its `source` is None for a result that replay has no use for."""

    source: Step | Plan | None
    like: Plan

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: value for name, value in (kwargs or {}).items() if value is not _DEFAULTS.get(name, cls)}
        if function in _HARMLESS:
            return super().__torch_function__(function, types, args, kwargs)
        if function is Tensor.clone and not options:
            return args[0]
        if function in _ARITHMETIC and not options and all(isinstance(arg, Tensor) for arg in args):
            first, second = args if type(args[0]) is StandIn else args[::-1]
            if first.like.dtype is second.dtype:
                return note(_ARITHMETIC[function], (first, second))
        raise Unchainable


def _stand_in(source: Step | Plan | None, like: Plan) -> StandIn:
    made = torch.empty(like.view[0], dtype=like.dtype, device="meta").as_subclass(StandIn)
    made.source, made.like = source, like
    return made


def _step(formula: Callable[..., Any], sources: tuple[Any, ...], like: Plan) -> Step:
    loops = failures.loaded("chain_loops")
    step = loops and loops.step_for(formula, sources, Layout(*like.view[:2]), like.dtype)
    if step is None:
        raise Unchainable
    return step


def note(formula: Callable[..., Any], args: tuple[Any, ...], out: Tensor | None = None) -> Any:
    """Stand-ins for the results of `formula(*args)`, where the first argument is one."""
    like, sources = args[0].like, tuple([arg.source if type(arg) is StandIn else arg for arg in args])
    if out is not None or 0 in (step := _step(formula, sources, like)).plan.masks:
        raise Unchainable
    results = [_stand_in(None if slot else step, like) for slot in range(len(step.plan.results))]
    return results[0] if len(results) == 1 else tuple(results)


def _is_like(part: Any, like: Plan) -> bool:
    return type(part) is Plan and part.view[:2] == like.view[:2] and part.dtype is like.dtype


def _traced(plan: Plan) -> Step | Plan:
    """The steps that make this value, or the plan itself if it must run alone."""
    recipe = plan.source
    if not isinstance(recipe, Recipe) or plan.view != recipe.view or recipe.op.joins_inputs:
        return plan
    inputs = [arg for arg in recipe.args if type(arg) is Plan]
    unlike = [arg for arg in inputs if not _is_like(arg, plan)]  # these run now, and again if the op then runs alone
    if len(unlike) == len(inputs) or any(
        arg.steps and math.prod(arg.view[0]) >= math.prod(plan.view[0]) for arg in unlike
    ):
        return plan
    args = [
        _stand_in(_traced(arg), plan) if _is_like(arg, plan) else arg.run() if type(arg) is Plan else arg
        for arg in recipe.args
    ]
    try:
        y = recipe.op.promised_forward(Context((False,) * len(args)), *args)
    except Unchainable:
        return plan
    return y.source if type(y) is StandIn and y.source is not None else plan


def _is_worthwhile(plan: Plan, fewest: int) -> bool:
    policy = paths.eager_policy()
    large = policy == "always" or (policy == "auto" and math.prod(plan.view[0]) >= fewest)
    return large and plan.dtype in _DTYPES and next(plan.tensors()).is_cpu


def _launched(last: Step, plan: Plan) -> Tensor:
    return failures.loaded("chain_loops").run(last, Layout(*plan.view[:2]), plan.dtype)


def run(plan: Plan) -> Tensor:
    last = _traced(plan) if _is_worthwhile(plan, _FEWEST_ELEMENTS) else plan
    chained = type(last) is Step and any(type(arg) is Step for arg in last.args)
    return _launched(last, plan) if chained else NotImplemented  # type: ignore[arg-type]


def _differs(a: Tensor, b: Tensor) -> Tensor:
    return a != b


def gives(plan: Plan, tensor: Tensor) -> bool:
    """Compares each block as it is replayed, which writes next to nothing."""
    last = _traced(plan) if _is_worthwhile(plan, _FEWEST_ELEMENTS // 8) else plan
    try:
        check = _step(_differs, (last, tensor), plan) if type(last) is Step else None
    except Unchainable:
        return NotImplemented
    differences = NotImplemented if check is None else _launched(check, plan)
    return NotImplemented if differences is NotImplemented else not differences.any()


recipes.shortcuts.append(run)
recipes.checks.append(gives)

"""Pointwise formulas on `Deferred` arguments, which give a `Deferred` result. `memory/backward.py` says when."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Function, pointwise
from torch_backprop.core.formulas import Reduction
from torch_backprop.kernels import WITH_BFLOAT16, Planner, edits, implements
from torch_backprop.kernels.chains import Chain, Step, chainers
from torch_backprop.kernels.cpu.pointwise.composition import Expression
from torch_backprop.kernels.cpu.pointwise.loops import MOVING, POSITIONS
from torch_backprop.kernels.cpu.pointwise.plan import leading_layout, plan_for, signature_of
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers import arithmetic, convolution, dropout, normalization
from torch_backprop.layers.activations import elu, gated, hard, relu, shrink, sigmoid
from torch_backprop.memory import ledger
from torch_backprop.memory.backward import FUSING, Fusing
from torch_backprop.memory.deferred import Deferred

_MOST_OPERANDS = 40
_COPY_RATIO = 16  # an operand this many times smaller than the result is copied, since it may be a parameter


def _fusing(op: type[Function], dy: bool, saved: bool, *options: type) -> None:
    reach = edits.Reach(op, options)

    def is_as_tested() -> bool:
        nonlocal reach
        reach = reach if reach.is_current() else edits.Reach(op, options)
        return not reach.edited

    FUSING[op] = Fusing(dy, saved, is_as_tested)


for _op in (
    *(relu.ReLUFunction, relu.LeakyReLUFunction, relu.ThresholdFunction, shrink.ShrinkFunction),
    *(hard.HardtanhFunction, hard.HardsigmoidFunction, hard.HardswishFunction, elu.ELUFunction, elu.SoftplusFunction),
    *(gated.SiLUFunction, gated.GELUFunction, gated.TanhGELUFunction, gated.MishFunction),
    *(sigmoid.SigmoidFunction, sigmoid.TanhFunction, dropout.DropoutFunction, arithmetic.MultiplyFunction),
):
    _fusing(_op, True, True)
for _norm in normalization.NormFunction.__subclasses__():
    if _norm.__module__ == normalization.__name__:
        _fusing(_norm, True, False, normalization.Scheme)
_fusing(convolution.ConvFunction, False, True, convolution.Geometry)


def expression_of(arg: Any) -> Expression | None:
    return arg.expression if type(arg) is Deferred else None


def patiently(args: Sequence[Any], make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """A new kernel is compiled for a signature's second call. One that takes in a chain is past that already."""
    expressions = list(filter(None, map(expression_of, args)))
    if not (expressions and chainers["cpu"].patience) or any(each.is_chain for each in expressions):
        return make()
    made: list[Any] = []

    def run(*args: Any) -> Any:
        if len(made) < 2:
            made.append(make() if made else lambda *_: NotImplemented)
        return made[-1](*args)

    return run


def _joined(target: pointwise, args: Sequence[Any]) -> Expression:
    """The arguments' chains side by side, and then this formula."""
    inner = list(map(expression_of, args))
    signatures: Any = [
        (MOVING, *each.layout, each.dtype)
        if each
        else signature_of(arg.operands[0] if type(arg) is Deferred else arg, hashing=False)
        for each, arg in zip(inner, args, strict=True)
    ]
    if None in signatures or signatures[0][3] not in WITH_BFLOAT16 or signatures[0][0] == POSITIONS:
        raise Unsuitable
    layout, dtype = leading_layout(tuple(signatures)), signatures[0][3]
    count = sum(len(each.chain.operands) if each else 1 for each in inner)
    if count > _MOST_OPERANDS or any(each and each.layout != layout for each in inner):
        raise Unsuitable
    kinds, steps, arguments, made = list[Any](), list[Step](), list[int](), count
    for each, signature in zip(inner, signatures, strict=True):
        operands = each.chain.operands if each else (signature,)
        places = [*range(len(kinds), len(kinds) + len(operands)), *range(made, made + (each.results if each else 0))]
        for step in each.chain.steps if each else ():
            steps.append(step._replace(arguments=tuple([places[at] for at in step.arguments])))
        arguments.append(places[each.place if each else 0])
        kinds, made = [*kinds, *operands], made + len(places) - len(operands)
    steps.append(Step(edits.reach(target), target.function, tuple(arguments), dtype))
    expression = Expression(Chain(tuple(kinds), tuple(steps)), layout, dtype, 0, is_chain=len(steps) > 1)
    if expression.place != count + expression.results - 1 or expression.dtypes[-1] != (dtype,):
        raise Unsuitable
    return expression


@implements(pointwise, device="cpu", dtypes=WITH_BFLOAT16, from_source=True, fuses=True)
@Planner
def plan(target: pointwise, reduction: Reduction | None, *args: Any) -> Callable[..., Any]:
    expression = _joined(target, args)
    most_copied = expression.layout.elements // _COPY_RATIO

    def defer(_: Any, __: Any, *args: Any) -> Deferred:
        operands, spares, may_wait = [], [], True
        for arg in args:
            if type(arg) is Deferred:
                operands += arg.operands
                spares += arg.spares
                may_wait &= arg.may_wait
            elif not isinstance(arg, Tensor) or reduction is not None:
                operands.append(arg)
            elif arg.numel() <= most_copied and arg.is_contiguous():
                operands.append(arg.clone())
            else:
                operands.append(arg)
                may_wait &= ledger.contents_of(arg) is not None
        return Deferred(expression, operands, spares, may_wait, shape)

    def summer() -> Callable[..., Any]:
        found = plan_for(
            expression.source, expression.chain.operands, expression.layout, (expression.dtype,), reduction
        )
        if found.copies:
            raise Unsuitable
        return lambda *args: found(None, None, *defer(*args).operands)

    shape = torch.Size(expression.layout.shape)
    if reduction is not None and not reduction.dims:
        raise Unsuitable
    return patiently(args, summer if reduction is not None else lambda: defer)

"""An op with its own forward and a rule's backward."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_backprop.core import Context, Function
from torch_backprop.core.function import run_forward
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state
from torch_backprop.core.variants import subclass
from torch_backprop.rules.base import Call, Layer, Rule


@dataclass
class Error:
    """The gradient of the model's output, once backward has begun."""

    value: Tensor | None = None


class Site(NamedTuple):
    rule: Rule
    layer: Layer
    module: nn.Module  # the graph keeps it, for the rule's state
    number: int
    error: Error | None
    as_stock: bool  # kernels round differently, and a stock model's values must stay the same


@functools.cache
def ruled(op: type[Function]) -> type[Function]:
    """It takes a `Site` as an extra last argument."""

    def forward(ctx: Context, *arguments: Any) -> Any:
        *args, site = arguments
        rounding, needs = site.as_stock or state.stock_rounding, ctx.needs_input_grad[:-1]
        y, inner = with_attribute(state, "stock_rounding", rounding, run_forward, op.forward, args, needs)
        if not isinstance(y, Tensor):
            raise TypeError(f"a rule cannot apply to {op.__name__}, which has several outputs")
        kept = list(inner.saved_tensors)
        if site.rule.keeps_inputs:
            kept += [arg for arg in args if isinstance(arg, Tensor) and not any(arg is each for each in kept)]
        places = {id(tensor): place for place, tensor in enumerate(kept) if tensor is not None}
        ctx.site, ctx.own = site, len(inner.saved_tensors)
        inner.hand_to(ctx, kept)
        ctx.args = [(places.get(id(arg)), None) if isinstance(arg, Tensor) else (None, arg) for arg in args]
        ctx.x_shape = args[0].shape
        return y

    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, site, needs = ctx.saved_tensors, ctx.site, ctx.needs_input_grad[:-1]
        inner = ctx.inner.holding(saved[: ctx.own])
        args = [arg if place is None else saved[place] for place, arg in ctx.args]
        call = Call(site.layer, op, site.number, args, inner, site.error and site.error.value, ctx.x_shape, id(ctx))
        others = tuple(site.rule.parameter_gradients(call, dy)) if any(needs[1:]) else ()
        dx = site.rule.backward(call, dy) if needs[0] else None
        return dx, *others, *[None] * (len(args) - len(others))

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return subclass(op, **passes, __module__=__name__, overwrites=False, stock_masks_by=None, is_ruled=True)

"""The half-precision and in-place forms of an op, derived from its one plain definition."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.function import Context, Function

HALF = (torch.float16, torch.bfloat16)


def widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def _subclass(op: type[Function], **members: Any) -> type[Function]:
    """Keeps the op's name, which autograd shows as `grad_fn`."""
    return type(op.__name__, (op,), {"__module__": op.__module__, **members})


@functools.cache
def widened(op: type[Function]) -> type[Function]:
    """Computes in float32, and saves the half-precision originals."""

    def forward(ctx: Context, *args: Any) -> Tensor:
        inner, wide_args = Context(ctx.needs_input_grad), [widen(arg) for arg in args]
        wide_y = op.forward(inner, *wide_args)
        y = wide_y.to(args[0].dtype)
        originals = {id(wide): narrow for wide, narrow in zip((*wide_args, wide_y), (*args, y), strict=True)}
        ctx.save_for_backward(*(originals.get(id(saved), saved) for saved in inner.saved_tensors))
        inner.saved_tensors = ()
        ctx.notes = vars(inner)
        return y

    def backward(ctx: Context, dy: Tensor) -> Any:
        inner = Context(())
        vars(inner).update(ctx.notes, saved_tensors=tuple(map(widen, ctx.saved_tensors)))
        return op.backward(inner, widen(dy))  # autograd casts each gradient to its input's dtype

    return _subclass(op, forward=staticmethod(forward), backward=staticmethod(backward), overwrites=False)


@functools.cache
def in_place(op: type[Function]) -> type[Function]:
    """Writes the result over the first input."""

    def forward(ctx: Context, x: Tensor, *args: Any) -> Tensor:
        ctx.destination = x
        try:
            y = op.forward(ctx, x, *args)
        finally:
            del ctx.destination
        if y is not x:  # an edited forward may ignore its destination
            x.copy_(y)
        if not isinstance(ctx, Context):
            ctx.mark_dirty(x)
        return x

    return _subclass(op, forward=staticmethod(forward))

"""The half-precision and in-place forms of an op, derived from its one plain definition."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import extensions
from torch_backprop.core.function import Context, Function, destination, forward_into, run_forward

HALF = (torch.float16, torch.bfloat16)


def widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def narrow(outputs: Any, dtype: torch.dtype) -> Any:
    return tuple([y.to(dtype) for y in outputs]) if isinstance(outputs, tuple) else outputs.to(dtype)


def as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def subclass(op: type[Function], **members: Any) -> type[Function]:
    """Keeps the op's name, which autograd shows as `grad_fn`."""
    return type(op.__name__, (op,), {"__module__": op.__module__, "wraps": op, **members})


@functools.cache
def widened(op: type[Function]) -> type[Function]:
    """Computes in float32, and saves the half-precision originals."""

    def forward(ctx: Context, *args: Any) -> Any:
        wide_args = [widen(arg) for arg in args]
        wide_y, inner = run_forward(op.forward, wide_args, ctx.needs_input_grad)
        y = narrow(wide_y, args[0].dtype)
        pairs = zip((*wide_args, *as_tuple(wide_y)), (*args, *as_tuple(y)), strict=True)
        originals = {id(wide): original for wide, original in pairs}
        inner.hand_to(ctx, [originals.get(id(saved), saved) for saved in inner.saved_tensors])
        return y

    def backward(ctx: Context, *dy: Tensor) -> Any:
        inner = ctx.inner.holding([widen(saved) for saved in ctx.saved_tensors])
        return op.backward(inner, *map(widen, dy))  # autograd casts each gradient to its input's dtype

    return subclass(op, forward=staticmethod(forward), backward=staticmethod(backward))


def _write_over(x: Tensor, op: type[Function], ctx: Context, args: tuple[Any, ...]) -> Tensor:
    extensions.memory.before_write(x)
    y = forward_into(x, op.forward, ctx, args)
    if y is not x:  # an op may ignore its destination
        x.copy_(y)
    if not isinstance(ctx, Context):
        ctx.mark_dirty(x)
    return x


@functools.cache
def in_place(op: type[Function]) -> type[Function]:
    """Writes the result over the first input."""
    return subclass(op, forward=staticmethod(lambda ctx, *args: _write_over(args[0], op, ctx, args)))


@functools.cache
def into(op: type[Function]) -> type[Function]:
    """Takes an extra first argument, of which the second is a copy, and writes the result over that."""

    def forward(ctx: Context, x: Tensor, *args: Any) -> Tensor:
        inner = Context(ctx.needs_input_grad[1:])
        _write_over(x, op, inner, args)
        inner.hand_to(ctx, inner.saved_tensors)
        ctx.mark_dirty(x)
        return x

    def backward(ctx: Context, dy: Tensor) -> Any:
        dx, *others = as_tuple(op.backward(ctx.inner.holding(ctx.saved_tensors), dy))
        return dx, None, *others

    return subclass(op, forward=staticmethod(forward), backward=staticmethod(backward))


class Copy(Function):
    """Keeps the input of an in-place op that needs it for backward."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        if not isinstance(ctx, Context):  # only a second derivative comes this way
            ctx.set_materialize_grads(False)
        return x if destination(ctx) is x else x.clone()

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return dy

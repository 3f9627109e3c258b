"""`apply`: the one door through which every op runs."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import private, replay
from torch_backprop.core.function import Context, Function
from torch_backprop.core.layout import is_dense
from torch_backprop.core.transforms import transformed
from torch_backprop.core.variants import HALF, Copy, in_place, into, narrow, widen, widened


def apply(op: type[Function], *args: Any, inplace: bool = False) -> Any:
    """`op.apply(*args)`, with replay, torch.func and half precision. `inplace` writes over the first argument."""
    x = args[0]
    half = op.widens() and x.dtype in HALF
    compiling = torch.compiler.is_compiling()
    traced = compiling or private.transforms_active()

    if inplace and (traced or half or not _safe_to_overwrite(x, args[1:])):
        # The op may save its input, so it gets a copy. `copy_` knows all of autograd's rules for in-place edits.
        return x.copy_(apply(op, *[arg.clone() if arg is x else arg for arg in args]))

    if traced:
        args = tuple([widen(arg) for arg in args]) if half else args
        y = op.apply(*_distinct(args)) if compiling else transformed(op, args)
        return narrow(y, x.dtype) if half else y

    op = widened(op) if half else op
    if not _recording(args):
        return (in_place(op) if inplace else op).forward(Context((False,) * len(args)), *args)
    if not inplace or op.overwrites:
        return replay.apply(op, args, (in_place(op) if inplace else op).apply)
    return replay.apply(op, (apply(Copy, x), *args[1:]), functools.partial(into(op).apply, x))


def _recording(args: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                return True
    return False


def _safe_to_overwrite(x: Tensor, others: tuple[Any, ...]) -> bool:
    """Autograd refuses an edit only after a Function has made it, and kernels do not look for overlapping memory."""
    return (
        private.base(x) is None
        and not (x.is_leaf and x.requires_grad)
        and not x.is_inference()
        and not private.tracer_active()
        and is_dense(x)
        and not any(other is x for other in others)
    )


def _distinct(args: tuple[Any, ...]) -> list[Any]:
    """torch.compile refuses a Function that is given one tensor twice."""
    return [
        arg.view_as(arg) if isinstance(arg, Tensor) and any(arg is earlier for earlier in args[:slot]) else arg
        for slot, arg in enumerate(args)
    ]

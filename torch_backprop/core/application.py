"""`apply`, through which every op runs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from torch_backprop.core import extensions, paths, private, routing
from torch_backprop.core.function import Function, run_forward
from torch_backprop.core.layout import is_dense
from torch_backprop.core.state import state
from torch_backprop.core.transforms import transformed
from torch_backprop.core.variants import HALF, in_place, narrow, widen, widened


def apply(op: type[Function], *args: Any, inplace: bool = False) -> Any:
    """`op.apply(*args)`, with replay, torch.func and half precision. `inplace` writes over the first argument."""
    x = args[0]
    if is_compiling() or private.transforms_active():
        return _apply_to_a_copy(op, args) if inplace else _apply_traced(op, args)
    if has_torch_function_unary(None) and routing.is_innermost():  # it would take our bookkeeping for the program's
        return routing.unrouted(apply, op, *args, inplace=inplace)
    if state.rules is not None:
        op, args = state.rules.replace(op, args)
    half = op.needs_float32 and x.dtype in HALF
    if inplace and (half or not _safe_to_overwrite(x, args[1:])):
        return _apply_to_a_copy(op, args)
    op = widened(op) if half else op

    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                return extensions.memory.apply(op, args, inplace)
    return run_forward((in_place(op) if inplace else op).forward, args)[0]


def stand_in(op: type[Function], own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`own(*args, **kwargs)`, which applies `op`, unless a back end has a better way to run both of its passes.

    That is for a fused op whose backward needs what its own forward saved. The first argument is a tensor.
    """
    return own(*args, **kwargs) if is_compiling() else extensions.run_stand_in(op, own, args, kwargs)


def apply_or_stand_in(op: type[Function], *args: Any, **kwargs: Any) -> Any:
    return apply(op, *args, **kwargs) if is_compiling() else stand_in(op, functools.partial(apply, op), *args, **kwargs)


def _apply_to_a_copy(op: type[Function], args: tuple[Any, ...]) -> Tensor:
    """The op may save its input, so it gets a copy. `copy_` knows all of autograd's rules for in-place edits."""
    x = args[0] if is_compiling() else private.past_its_hooks(args[0])
    y = apply(op, *[x.clone() if arg is args[0] else arg for arg in args])
    if not is_compiling():
        extensions.memory.before_write(args[0])
    return args[0].copy_(y)


def _apply_traced(op: type[Function], args: tuple[Any, ...]) -> Any:
    half = op.widens() and args[0].dtype in HALF
    wide = tuple([widen(arg) for arg in args]) if half else args
    if is_compiling():
        with private.no_function_modes():  # an enclosing twin's mode would route the op's own calls
            y = op.apply(*_distinct(wide))
    else:
        y = transformed(op, wide)
    return narrow(y, args[0].dtype) if half else y


def _safe_to_overwrite(x: Tensor, others: tuple[Any, ...]) -> bool:
    """Autograd refuses an edit only after a Function has made it, and kernels do not look for overlapping memory."""
    return (
        private.base(x) is None
        and not (x.is_leaf and x.requires_grad)
        and not x.is_inference()
        and not private.tracer_active()
        and paths.plain(x)
        and is_dense(x)
        and not any(paths.share_memory(x, other) for other in others)
    )


def _distinct(args: tuple[Any, ...]) -> list[Any]:
    """torch.compile refuses a Function that is given one tensor twice."""
    return [
        arg.view_as(arg) if isinstance(arg, Tensor) and any(arg is earlier for earlier in args[:slot]) else arg
        for slot, arg in enumerate(args)
    ]

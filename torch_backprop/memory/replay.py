"""Replay: saving the recipe for a tensor in place of the tensor.

A cheap op leaves a recipe for its output. When a later op saves that output, saved-tensor hooks swap in the recipe and
run it in backward. Autograd gives the replayed tensor its history back, so the later op need not know, and may be one
of PyTorch's own.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import devices, paths, private
from torch_backprop.core.function import Function, Kept, is_replayable
from torch_backprop.core.state import state
from torch_backprop.core.variants import Copy, into
from torch_backprop.memory import ledger, pool, recipes, saving

_PLAIN = (Tensor, torch.nn.Parameter)
_UNREAD = object()
_NOISY = weakref.WeakSet[type[Function]]()  # ops that have been seen to draw random numbers


def apply(op: type[Function], args: Sequence[Any], call: Callable[..., Any], inplace: bool = False) -> Any:
    """`call(*args)`, where `call` applies `op` or an in-place form of it."""
    least, ways = paths.replay_threshold(), op.kept_by_stock(*args) if op.kept_by_stock else ()
    large = [arg for arg in args if type(arg) in _PLAIN and arg.numel() >= least]
    if not ((large or ways) and saving.available() and all(map(paths.plain, large))):
        if ways and private.saved_tensor_hooks_installed():  # they get what PyTorch's op would give them
            args = [*map(_as_stock_keeps, args, ways), *args[len(ways) :]]
        return _with_mask_watched(op, args, call(*args), inplace)

    known = {id(arg): contents for arg in large if (contents := ledger.contents_of(arg))}
    noise = _generator_state(op, large[0]) if large and op.replayable else None
    saved: list[saving.Saved] = []
    if op.overwrites and not op.saves_output:
        y = _with_mask_watched(op, args, call(*args), inplace)
    else:
        kept = dict.fromkeys(map(id, args), Kept.ITSELF)
        if ways:
            kept.update(zip(map(id, args), ways, strict=False))
        y, saved = saving.with_hooks(call, args, {}, kept)
    if large and not inplace:
        pool.note_uses(args, large, y)
    if op.overwrites and len(large) > 1:
        pool.note_sum(y)
    pure = noise is not None and _drew_nothing(op, large[0], noise)
    return _settled(op, args, y, saved, known if pure else None, least)


def _as_stock_keeps(arg: Any, kept: Kept) -> Any:
    if kept is Kept.ITSELF or not isinstance(arg, Tensor):
        return arg
    return Copy.apply(arg) if kept in saving.COPIES else arg.view_as(arg)


def _generator_state(op: type[Function], x: Tensor) -> object:
    """`_UNREAD` where it need not be read, or cannot be."""
    unread = op.repeats_its_noise or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    return _UNREAD if unread else devices.generator_position(x)


def _drew_nothing(op: type[Function], x: Tensor, before: object) -> bool:
    """A `forward` that draws from PyTorch's generator would draw something else in a replay."""
    if before is _UNREAD:  # a CUDA graph is captured after some ordinary steps, which have shown what the op does
        return op not in _NOISY
    if noisy := before != devices.generator_position(x):
        _NOISY.add(op)
    return not noisy


def _with_mask_watched(op: type[Function], args: Sequence[Any], y: Any, inplace: bool) -> Any:
    if op.stock_masks_by and state.watch is not None and not private.watched():
        subject = {"input": args[0], "output": y}.get(op.stock_masks_by[inplace] or "")
        if subject is not None and paths.plain(subject):
            saving.Mask(op, args[1:], subject, y.grad_fn)
    return y


def apply_over(op: type[Function], args: Sequence[Any]) -> Any:
    """Apply in place an op that saves its input. That takes a copy of the input, unless it can be replayed."""
    x, call, least = args[0], functools.partial(into(op).apply, args[0]), paths.replay_threshold()
    alone = is_replayable(op) and type(x) is Tensor and not any(isinstance(arg, Tensor) for arg in args[1:])
    contents = ledger.contents_of(x) if alone and saving.available() and paths.plain(x) else None
    bound = recipes.plan(x, contents) if contents else None
    if not (contents and bound):
        return apply(op, (apply(Copy, (x,), Copy.apply), *args[1:]), call, inplace=True)
    alias = private.unsafe_view(x, x.shape)  # it has a version of its own, and only a recipe for it is saved
    args, noise = (alias, *args[1:]), _generator_state(op, x)
    y, saved = saving.with_hooks(call, args, {}, {})
    for entry in saved:
        if entry.tensor.untyped_storage() is x.untyped_storage() and entry.version == 0:  # type: ignore[union-attr]
            entry.plan, entry.tensor = bound._replace(view=ledger.view_of(entry.tensor)), None  # type: ignore[arg-type]
    y.grad_fn.has_plans = True
    known = {id(args[0]): contents} if _drew_nothing(op, x, noise) else None
    return _settled(op, args, y, [entry for entry in saved if not entry.plan], known, least)


def _settled(
    op: type[Function],
    args: Sequence[Any],
    y: Any,
    saved: Sequence[Any],
    known: Mapping[int, ledger.Contents] | None,
    least: int,
) -> Any:
    """The inputs that this op holds make its recipe possible, and that recipe serves its own saved output too."""
    replayable, output = known is not None and is_replayable(op) and y.numel() >= least, []
    for entry in saved:
        if entry.tensor.numel() < least:
            continue
        if replayable and entry.tensor.is_set_to(y):
            output.append(entry)
        else:
            entry.settle(least)
    if replayable and known is not None:
        recipes.write(op, args, y, known)
    for entry in output:
        entry.settle(least)
    for entry in saved:
        if entry.kept in saving.COPIES:
            entry.protect()
        if entry.plan and type(y) is Tensor and y.grad_fn is not None:
            y.grad_fn.has_plans = True  # type: ignore[attr-defined]
    return y

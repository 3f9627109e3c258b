"""Replay: saving the recipe for a tensor in place of the tensor.

A cheap op leaves a recipe for its output. When a later op saves that output, saved-tensor hooks swap in the recipe and
run it in backward. Autograd gives the replayed tensor its history back, so the later op need not know, and may be one
of PyTorch's own.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import ledger, paths, private, recipes, recycling
from torch_backprop.core.function import Function
from torch_backprop.core.variants import Alias, Copy, into


class _Audit(threading.local):
    entries: list[weakref.ref[Saved]] | None = None


_audit = _Audit()


@contextlib.contextmanager
def audited() -> Iterator[list[weakref.ref[Saved]]]:
    """Yields a list that grows by each tensor saved through replay's hooks, in this block and thread."""
    before, _audit.entries = _audit.entries, []
    try:
        yield _audit.entries
    finally:
        _audit.entries = before


class Saved:
    """One tensor that autograd was asked to keep: the tensor itself, or a plan to remake it."""

    __slots__ = ("__weakref__", "held", "plan", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # An op's own output would form a cycle with its node. A leaf stays itself, so `.data = ...` is seen as usual.
        self.tensor: Tensor | None = tensor if tensor.is_leaf else tensor.detach()
        self.version = private.version(tensor)
        self.plan: recipes.Plan | None = None
        self.held = False
        if _audit.entries is not None:
            _audit.entries.append(weakref.ref(self))

    def settle(self, least: int) -> None:
        """Swap the tensor for its recipe if possible. If not, let other recipes know that it is held."""
        tensor = self.tensor
        if type(tensor) is not Tensor or tensor.numel() < least or not paths.plain(tensor):
            return
        contents = ledger.contents_of(tensor)
        if contents and self.version == contents.version:
            self.plan = recipes.plan(tensor, contents)
        if self.plan and self.plan.steps:
            self.tensor = None
            return
        self.plan, self.held, storage = None, True, tensor.untyped_storage()
        ledger.hold(self, storage)
        recycling.withdraw(storage)
        if contents:
            contents.recipe = None

    def tensors(self) -> Iterator[Tensor]:
        """The memory that this keeps alive."""
        if self.plan:
            yield from self.plan.tensors()
        elif self.tensor is not None:
            yield self.tensor

    def unpack(self) -> Tensor:
        if self.plan:
            return recipes.replay(self.plan)
        assert self.tensor is not None
        if (version := private.version(self.tensor)) != self.version:  # hooks switch autograd's own check off
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self.tensor.type()} {list(self.tensor.shape)}] is at version {version}; "
                f"expected version {self.version} instead."
            )
        if self.held:
            recycling.offer(self.tensor)
        return self.tensor


def _available() -> bool:
    """Hooks that the user or checkpointing installed come first."""
    return not private.watched() and private.saved_tensor_hooks_allowed() and not private.saved_tensor_hooks_installed()


def apply(op: type[Function], args: Sequence[Any], call: Callable[..., Any]) -> Any:
    """`call(*args)`, where `call` applies `op` or an in-place form of it."""
    least = paths.replay_threshold()
    large = [arg for arg in args if type(arg) is Tensor and arg.numel() >= least]
    if not (large and _available() and all(map(paths.plain, large))):
        return call(*args)

    known = {id(arg): contents for arg in large if (contents := ledger.contents_of(arg))}
    y, saved = (call(*args), ()) if op.overwrites else _with_hooks(call, args)
    for arg in large if known else ():
        if id(arg) in known and arg is not y and not private.is_copy_on_write(arg):
            ledger.mark(arg)  # a library asked for write access, but `forward` is pure
    x = args[0]
    if large[0] is x and y is not x and x.nbytes >= recycling.SMALLEST_BYTES and not x.is_leaf:
        recycling.note_use(x, y)
    return _settled(op, args, y, saved, known, least)


def apply_over(op: type[Function], args: Sequence[Any]) -> Any:
    """Apply in place an op that saves its input. That takes a copy of the input, unless it can be replayed."""
    x, call, least = args[0], functools.partial(into(op).apply, args[0]), paths.replay_threshold()
    alone = op.replayable and type(x) is Tensor and not any(isinstance(arg, Tensor) for arg in args[1:])
    contents = ledger.contents_of(x) if alone and _available() and paths.plain(x) else None
    bound = recipes.plan(x, contents) if contents else None
    if not (bound and bound.steps):
        return apply(op, (apply(Copy, (x,), Copy.apply), *args[1:]), call)
    args = Alias.apply(x), *args[1:]
    y, saved = _with_hooks(call, args)
    for entry in saved:
        if entry.tensor.untyped_storage() is x.untyped_storage() and entry.version == 0:  # the alias, and not `y`
            entry.plan, entry.tensor = bound._replace(view=ledger.view_of(entry.tensor)), None
    return _settled(op, args, y, [entry for entry in saved if not entry.plan], {id(args[0]): contents}, least)


def _settled(op: type[Function], args: Sequence[Any], y: Any, saved: Sequence[Any], known: Any, least: int) -> Any:
    """The inputs that this op holds make its recipe possible, and that recipe serves its own saved output too."""
    replayable, output = op.replayable and y.numel() >= least, []
    for entry in saved:
        if entry.tensor.numel() < least:
            continue
        if replayable and entry.tensor.is_set_to(y):
            output.append(entry)
        else:
            entry.settle(least)
    if replayable:
        recipes.write(op, args, y, known)
    for entry in output:
        entry.settle(least)
    return y


def _with_hooks(call: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Any]:
    pending: list[Saved] = []

    def pack(tensor: Tensor) -> Saved:
        pending.append(Saved(tensor))
        return pending[-1]

    private.push_saved_tensor_hooks(pack, Saved.unpack)
    try:
        return call(*args), pending
    finally:
        private.pop_saved_tensor_hooks()
        pending = []  # autograd keeps `pack` alive


def call_stock(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call one of PyTorch's own ops, and let it save recipes too."""
    for arg in args:
        if type(arg) is Tensor and arg.requires_grad and paths.plain(arg) and ledger.contents_of(arg):
            if torch.is_grad_enabled() and _available():
                with torch.autograd.graph.saved_tensors_hooks(_pack_at_once, Saved.unpack):
                    return function(*args, **kwargs)
            break
    return function(*args, **kwargs)


def _pack_at_once(tensor: Tensor) -> Saved:
    saved = Saved(tensor)
    saved.settle(paths.replay_threshold())
    return saved

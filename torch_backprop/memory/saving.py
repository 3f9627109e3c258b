"""What stands in the graph for a saved tensor, and how it answers an edit.

A program may edit a tensor after an op has used it. What then happens to the gradient depends on how PyTorch's own op
would have kept that tensor, so that is imitated here, whatever our op keeps.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import extensions, paths, private
from torch_backprop.core.function import Function, Kept, run_forward
from torch_backprop.core.interrupts import with_saved_tensor_hooks
from torch_backprop.core.state import state
from torch_backprop.memory import ledger, packing, pool, recipes

COPIES = (Kept.COPY, Kept.LARGE_COPY)
_ITSELF, _VIEW = Kept.ITSELF, Kept.VIEW  # an enum's members are slow to look up
_PLACEHOLDER = torch.empty(0, dtype=torch.float32, device="meta")


class Saved(ledger.Holder):
    """One tensor that autograd was asked to keep: the tensor itself, or a plan to remake it."""

    plan: recipes.Plan | None = None
    contents: ledger.Contents | None = None  # that the plan remakes
    original: weakref.ref[Tensor] | None = None
    checksum: int | None = None
    held = shares = False

    def __init__(self, tensor: Tensor, kept: Kept) -> None:
        self.tensor = tensor if kept is _ITSELF else tensor.detach()
        self.kept, self.version = kept, private.version(tensor)
        if state.audit is not None:
            state.audit.append(weakref.ref(self))

    def settle(self, least: int) -> None:
        """Swap the tensor for its recipe if possible. If not, let other recipes know that it is held."""
        tensor = self.tensor
        if type(tensor) is not Tensor or tensor.numel() < least or not paths.plain(tensor):
            return
        storage, contents = tensor.untyped_storage(), ledger.contents_of(tensor)
        ledger.hold(self, storage)
        self.tensor = None  # or the plan would be to read it
        if contents and self.version == contents.version:
            self.plan = recipes.plan(tensor, contents)
        if self.plan:
            self.contents, self.original = contents, weakref.ref(tensor) if self.kept is Kept.ITSELF else None
            self.shares = paths.accelerated(tensor)
            return
        self.tensor, self.held = tensor, True
        pool.withdraw(storage)
        if contents:
            contents.recipe = None

    def protect(self) -> None:
        """Where PyTorch's op would hold a copy, no edit may reach this tensor unnoticed."""
        if self.tensor is not None and paths.plain(self.tensor):
            ledger.hold(self, storage := self.tensor.untyped_storage())
            if state.watch is None or ledger.has_escaped(storage):
                self.before_unwatched()
            else:
                state.watch.borrowers.append(weakref.ref(self))

    def before_unwatched(self) -> None:
        if self.kept is Kept.COPY:
            self.before_write()
        elif self.tensor is not None and self.tensor.is_cpu:
            self.checksum = _checksum(self.tensor)

    def before_write(self) -> None:
        if self.kept in COPIES:  # PyTorch's op would not see the write
            if self.tensor is not None and private.version(self.tensor) == self.version:
                ledger.release(self, self.tensor.untyped_storage())
                self.tensor = self.tensor.clone()
                self.version = private.version(self.tensor)
        elif self.tensor is None and self.plan and self.contents:  # it would
            self.tensor = self.original() if self.original else None
            if self.tensor is None and (whole := self.contents.live_tensor()) is not None:
                self.tensor = whole.detach().as_strided(*self.plan.view)

    def loosen(self) -> weakref.ref[Tensor] | None:
        original = self.tensor
        if original is None or self.kept is not Kept.ITSELF or private.version(original) != self.version:
            return None
        self.tensor = original.detach()
        return weakref.ref(original)

    def tensors(self) -> Iterator[Tensor]:
        """The memory that this keeps alive."""
        if self.plan:
            yield from self.plan.tensors()
        if self.tensor is not None:
            yield self.tensor

    def unpack(self) -> Tensor:
        tensor = self.original() if self.tensor is None and self.original else self.tensor
        if self.plan and (tensor is None or private.version(tensor) != self.version):
            return self._replayed(self.plan)
        assert tensor is not None
        if self.kept is Kept.UNREAD:
            return tensor
        if private.version(tensor) != self.version:
            ledger.check_version(tensor, self.version)
        if self.checksum is not None and self.checksum != _checksum(tensor):
            raise RuntimeError(
                f"a tensor of shape {list(tensor.shape)} that is needed for gradient computation has been modified "
                "through `.data`, NumPy or the like. Edit a clone of it, or wait until after backward."
            )
        if self.held:
            pool.offer(tensor)
        return tensor

    def _replayed(self, plan: recipes.Plan) -> Tensor:
        """A fused ReLU saves what the next layer saves. On an accelerator, one replay serves them both."""
        backward = pool.current_pool() if plan.is_saved_join() else None
        if backward and (tensor := backward.joined.pop((plan.contents, plan.view), None)) is not None:
            return tensor
        defers = type(state.deferring) is list and plan.is_whole_temporary() and not private.autocast_active()
        if defers and (deferred := extensions.run_chain(plan, True)) is not NotImplemented:
            state.deferring.append(deferred)
            return _PLACEHOLDER
        if not (self.contents and self.shares and (backward := pool.current_pool())):
            return recipes.replay(plan)
        key = self.contents, plan.view
        if key in backward.replayed:
            tensor, waiting = backward.replayed.pop(key)
        else:
            others = [each for reference in tuple(self.contents.holders) if type(each := reference()) is Saved]
            waiting = sum(each.plan is not None and (each.contents, each.plan.view) == key for each in others)
            tensor = recipes.replay(plan)
        if waiting > 1:
            backward.replayed[key] = tensor, waiting - 1
        return tensor


def _checksum(tensor: Tensor) -> int:
    if tensor.itemsize == 1:  # a mask
        return int(tensor.count_nonzero())
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return int(tensor.view(words).sum(dtype=words))


def available() -> bool:
    """Hooks that the user or checkpointing installed come first."""
    free = private.saved_tensor_hooks_allowed() and not private.saved_tensor_hooks_installed()
    return free and not (private.watched() or private.MISSING)


def with_hooks(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], kept: dict[int, Kept]
) -> tuple[Any, list[Saved]]:
    """The function's result, and what it saved. `kept` is by `id`. PyTorch keeps any other tensor as a view would."""
    pending: list[Saved] = []

    def pack(tensor: Tensor) -> Saved:
        pending.append(entry := Saved(tensor, kept.get(id(tensor), _VIEW)))
        return entry

    try:
        result = with_saved_tensor_hooks(pack, Saved.unpack, function, args, kwargs)
    except BaseException:
        pending.clear()
        raise
    saved, pending = pending, []  # autograd keeps `pack` alive
    return result, saved


class Mask(ledger.Holder):
    """Our op saved a mask where PyTorch's keeps a tensor. If that is edited behind autograd's back, so is the mask."""

    __slots__ = ("node", "op", "options", "subject", "version")

    def __init__(self, op: type[Function], options: Sequence[Any], subject: Tensor, node: Any) -> None:
        self.tensor, self.op, self.options = None, op, options
        self.subject, self.version, self.node = weakref.ref(subject), private.version(subject), weakref.ref(node)
        node.mask = self
        ledger.hold(self, subject.untyped_storage())

    def before_write(self) -> None:
        node, subject, version, op, options = self.node(), self.subject(), self.version, self.op, self.options
        if node is None or subject is None or private.version(subject) != version:
            return
        del node.mask
        subject, reference = subject.detach() if subject.grad_fn is node else subject, self.node

        def remade(saved: tuple[Tensor, Tensor]) -> Tensor:
            mask, edited = saved
            if private.version(edited) != version:  # PyTorch would raise, and the mask is still right
                return mask
            with torch.no_grad():
                _, ctx = run_forward(op.forward, (edited.detach(), *options), (True, *[False] * len(options)))
            return packing.pack_saved(reference(), ctx.saved_tensors)[0]

        waiting = [subject]  # autograd keeps the hook alive after backward
        private.hook_first_saved(node, lambda mask: (mask, waiting.pop()), remade)

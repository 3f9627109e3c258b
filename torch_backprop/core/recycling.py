"""Reusing large buffers within one forward or backward pass. Faulting in fresh memory costs more than most ops.

A bin lasts for one pass and no longer. It watches the storages that kernels allocate, and hands one out again when
nothing else refers to it. It keeps free ones only while the total stays near the most that was ever in use at once, so
the peak barely rises.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_backprop.core import ledger, paths, private
from torch_backprop.core.interrupts import with_attribute

SMALLEST_BYTES = 4 << 20  # malloc reuses smaller buffers by itself
_SLACK = 32
_OURS = "torch_backprop_recyclable"  # an attribute of the storages that kernels allocate
RELEASE = "torch_backprop_release"  # and of some, a faster way to give back (address, bytes) than freeing them
_USED = "torch_backprop_used"  # the version at which an op last read a storage


class Bin:
    def __init__(self) -> None:
        self.storages: dict[int, UntypedStorage] = {}  # by handle, oldest first
        self.sizes: dict[int, int] = {}
        self.most = 0  # bytes in use at once
        self.lent: dict[int, int] = {}  # by address, the versions of the buffers that autograd may add to

    def add(self, storage: UntypedStorage) -> None:
        setattr(storage, _OURS, True)
        handle = private.storage_handle(storage)
        self.storages[handle], self.sizes[handle] = storage, storage.nbytes()

    def remove(self, handle: int) -> int:
        del self.storages[handle]
        return self.sizes.pop(handle)

    def take(self, size: int, exactly: bool) -> UntypedStorage | None:
        """A free storage of this many bytes, or if not `exactly`, of at least this many."""
        sizes, chosen = self.sizes, None
        spare = [handle for handle in sizes if self._is_free(handle)]
        total = sum(sizes.values())
        for handle in spare:
            if size <= sizes[handle] <= (size if exactly else total if chosen is None else sizes[chosen]):
                chosen = handle
        if chosen is None:
            total += size
        else:
            spare.remove(chosen)

        self._trim(spare, total)
        if chosen is None:
            return None
        found = self.storages[chosen]
        ledger.forget(found)
        vars(found).pop(_USED, None)
        found.data_ptr()  # claims the right to write, so a lazy clone that still shares the memory keeps its values
        return found

    def make_room(self, size: int) -> None:
        """This many bytes are about to be taken for good, and perhaps not from the bin."""
        self.most -= size
        self._trim(list(filter(self._is_free, self.sizes)), sum(self.sizes.values()))

    def _trim(self, spare: list[int], total: int) -> None:
        self.most = max(self.most, total - sum(map(self.sizes.__getitem__, spare)))
        for handle in spare:
            if total > self.most + self.most // _SLACK:
                total -= self._drop(handle)

    def _is_free(self, handle: int, tensors: int = 0) -> bool:
        """Does nothing see this storage, apart from so many tensors?"""
        if private.storage_users(handle) > 1 + tensors or sys.getrefcount(self.storages[handle]) > 2 + tensors:
            return False
        storage = self.storages[handle]
        return storage.resizable() and not storage.is_shared() and storage.nbytes() == self.sizes[handle]

    def _drop(self, handle: int) -> int:
        """Let go of a free storage."""
        storage = self.storages[handle]
        if hasattr(storage, RELEASE):
            getattr(storage, RELEASE)(storage.data_ptr(), self.sizes[handle])
        return self.remove(handle)

    def hand_over(self, dy: Tensor) -> None:
        """Let autograd add to this gradient in place. It refuses to for a storage that Python has seen."""
        handle = private.storage_handle_of(dy)
        if handle in self.sizes and self._is_free(handle, tensors=1):
            self.remove(handle)
            private.move_to_new_storage(dy)
            self.lent[dy.data_ptr()] = private.version(dy)

    def empty(self) -> None:
        for handle in list(filter(self._is_free, self.sizes)):
            self._drop(handle)
        self.storages, self.sizes = {}, {}


class _Current(threading.local):
    def __init__(self) -> None:
        self.forward: Bin | None = None
        self.backward: weakref.WeakValueDictionary[int, Bin] = weakref.WeakValueDictionary()  # passes can nest


_current = _Current()


def in_forward_pass(function: Callable[..., Any], *args: Any) -> Any:
    result = with_attribute(_current, "forward", found := Bin(), function, *args)
    found.empty()
    return result


def current_bin() -> Bin | None:
    if private.MISSING:
        return None
    task = private.backward_pass_number()
    if task < 0:
        return _current.forward
    found = _current.backward.get(task)
    if found is None:
        found = _current.backward[task] = Bin()
        private.call_after_backward(found.empty)  # the pass now owns the bin, and drops it even after an exception
    return found


def withdraw(storage: UntypedStorage) -> None:
    """This storage is held for backward, so the forward pass need not watch it."""
    found, handle = _current.forward, private.storage_handle(storage)
    if found is not None and handle in found.sizes:
        found.most -= found.remove(handle)


def offer(tensor: Tensor) -> None:
    """A saved tensor is about to be used up. If a kernel allocated it, backward may have its memory next."""
    if hasattr(storage := tensor.untyped_storage(), _OURS) and (found := current_bin()):
        found.add(storage)


def hand_over(dy: Any) -> None:
    """Other gradients will be added to this one. Unless that can be done in place, it faults in another buffer."""
    large = type(dy) is Tensor and paths.eager() and paths.plain(dy) and dy.nbytes >= SMALLEST_BYTES
    if large and not torch.is_grad_enabled() and (found := current_bin()):
        found.hand_over(dy)


def note_uses(args: Sequence[Any], y: Any) -> None:
    """`y` was computed from these. A parameter's gradient will outlast the pass, and that of a fork will be a sum."""
    node = (y[0] if isinstance(y, tuple) else y).grad_fn
    for slot, x in enumerate([arg for arg in args if isinstance(arg, Tensor)]):
        if node is None or not (x.requires_grad and paths.plain(x) and x.nbytes >= SMALLEST_BYTES):
            continue
        if x.is_leaf:
            node.register_prehook(functools.partial(_make_room, x.nbytes))
        storage, version = x.untyped_storage(), private.version(x)
        if x.is_leaf or getattr(storage, _USED, None) == version:
            node.register_hook(functools.partial(_hand_over_gradient, slot))
        else:
            setattr(storage, _USED, version)


def _make_room(size: int, _: Any) -> None:
    if found := current_bin():
        found.make_room(size)


def _hand_over_gradient(slot: int, gradients: Sequence[Any], _: Any) -> None:
    hand_over(gradients[slot])


def reclaim(dy: Tensor) -> None:
    """If this is a buffer that autograd was handed, and has since added to, it may be recycled again."""
    found, address = current_bin(), dy.data_ptr()
    if found is not None and found.lent.get(address, version := private.version(dy)) != version:
        del found.lent[address]
        found.add(dy.untyped_storage())

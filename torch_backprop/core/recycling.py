"""Reusing large buffers within one forward or backward pass. Faulting in fresh memory costs more than most ops.

A bin lasts for one pass and no longer. It watches the storages that kernels allocate, and hands one out again when
nothing else refers to it. It keeps free ones only while the total stays near the most that was ever in use at once, so
the peak barely rises.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_backprop.core import ledger, paths, private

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
        self.lent: set[int] = set()  # the addresses of buffers that autograd may add to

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

        self.most = max(self.most, total - sum(map(sizes.__getitem__, spare)))
        for handle in spare:
            if total > self.most + self.most // _SLACK:
                total -= self._drop(handle)
        if chosen is None:
            return None
        found = self.storages[chosen]
        ledger.forget(found)
        vars(found).pop(_USED, None)
        found.data_ptr()  # claims the right to write, so a snapshot that still shares the memory keeps its values
        return found

    def _is_free(self, handle: int) -> bool:
        if private.storage_users(handle) > 1 or sys.getrefcount(self.storages[handle]) > 2:
            return False
        storage = self.storages[handle]
        return storage.resizable() and not storage.is_shared() and storage.nbytes() == self.sizes[handle]

    def _drop(self, handle: int) -> int:
        """Let go of a free storage."""
        storage = self.storages[handle]
        if hasattr(storage, RELEASE) and not ledger.has_snapshot(storage):
            getattr(storage, RELEASE)(storage.data_ptr(), self.sizes[handle])
        return self.remove(handle)

    def empty(self) -> None:
        for handle in list(filter(self._is_free, self.sizes)):
            self._drop(handle)
        self.storages, self.sizes = {}, {}


class _Current(threading.local):
    def __init__(self) -> None:
        self.forward: Bin | None = None
        self.backward: weakref.WeakValueDictionary[int, Bin] = weakref.WeakValueDictionary()  # passes can nest


_current = _Current()


@contextlib.contextmanager
def forward_pass() -> Iterator[None]:
    before, _current.forward = _current.forward, Bin()
    try:
        yield
        _current.forward.empty()
    finally:
        _current.forward = before


def current_bin() -> Bin | None:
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


def _lent(dy: Any, copies: int) -> tuple[Any, ...]:
    """Gradients with these values that autograd may add to in place, each once the others are gone.

    It refuses to for a storage that Python has seen, as every recycled one is, and would fault in another.
    """
    large = type(dy) is Tensor and paths.eager() and paths.plain(dy) and dy.nbytes >= SMALLEST_BYTES
    found = current_bin() if large and not torch.is_grad_enabled() else None
    if found is None or (handle := private.storage_handle(dy.untyped_storage())) not in found.sizes:
        return (dy,) * copies
    found.remove(handle)
    found.lent.add(private.storage_address(dy))
    return tuple([private.lazy_clone(dy) for _ in range(copies)])


def apart(dy: Tensor) -> tuple[Tensor, ...]:
    """One gradient for two inputs."""
    return _lent(dy, 2)


def note_use(x: Tensor, y: Any) -> None:
    """`y` was computed from `x`. If something else was too, autograd will add their gradients up."""
    storage, version = x.untyped_storage(), private.version(x)
    if getattr(storage, _USED, None) == version and type(y) is Tensor and y.grad_fn is not None:
        y.grad_fn.register_hook(lambda gradients, _: (*_lent(gradients[0], 1), *gradients[1:]))
    setattr(storage, _USED, version)


def reclaim(dy: Tensor) -> None:
    """If this is a buffer that autograd was lent, and has since added to, it may be recycled again."""
    found, address = current_bin(), private.storage_address(dy)
    if found is not None and address in found.lent and not private.is_copy_on_write(dy):
        found.lent.remove(address)
        found.add(dy.untyped_storage())

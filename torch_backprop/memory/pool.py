"""Reusing large buffers within one forward or backward pass. Faulting in fresh memory costs more than most ops.

A pool lasts for one pass and no longer. It watches the storages that kernels allocate, and hands one out again when
nothing else refers to it. It keeps free ones only while the total stays near the most that was ever in use at once, so
the peak barely rises.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_backprop.core import paths, private
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state
from torch_backprop.memory import ledger

SMALLEST_BYTES = 4 << 20  # malloc reuses smaller buffers by itself
_SLACK = 32
_OURS = "torch_backprop_recyclable"  # an attribute of the storages that kernels allocate
RELEASE = "torch_backprop_release"  # and of some, a faster way to give back (address, bytes) than freeing them
_USED = "torch_backprop_used"  # the version at which an op last read a storage

on_allocation: list[Callable[[UntypedStorage], None]] = []
"""A back end may prepare the pages of each new storage."""


class Pool:
    def __init__(self) -> None:
        self.storages: dict[int, UntypedStorage] = {}  # by handle, oldest first
        self.sizes: dict[int, int] = {}
        self.most = 0  # bytes in use at once
        self.lent: dict[int, int] = {}  # by address, the versions of the buffers that autograd may add to
        self.replayed: dict[Any, tuple[Tensor, int]] = {}  # each with the number of layers that still want it
        self.joined: dict[Any, Tensor] = {}  # the last concatenation that was replayed, if a layer still wants it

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
        storage = self.storages[chosen]
        ledger.forget(storage)
        vars(storage).pop(_USED, None)
        storage.data_ptr()  # claims the right to write, so a lazy clone that still shares the memory keeps its values
        return storage

    def reserve(self, size: int) -> None:
        """This many bytes are about to be taken for good, and perhaps not from the pool."""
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

    def lend(self, dy: Tensor) -> None:
        """Let autograd add to this gradient in place. It refuses to for a storage that Python has seen."""
        handle = private.storage_handle_of(dy)
        if handle in self.sizes and self._is_free(handle, tensors=1):
            self.remove(handle)
            private.move_to_new_storage(dy)
            self.lent[dy.data_ptr()] = private.version(dy)

    def empty(self) -> None:
        for handle in list(filter(self._is_free, self.sizes)):
            self._drop(handle)
        self.storages, self.sizes, self.replayed, self.joined = {}, {}, {}, {}


def in_forward_pass(function: Callable[..., Any], *args: Any) -> Any:
    result = with_attribute(state, "forward_pool", pool := Pool(), function, *args)
    pool.empty()
    return result


def current_pool() -> Pool | None:
    if private.MISSING:
        return None
    task = private.backward_pass_number()
    if task < 0:
        return state.forward_pool
    pool = state.backward_pools.get(task)
    if pool is None:
        pool = state.backward_pools[task] = Pool()
        private.call_after_backward(pool.empty)  # the pass now owns the pool, and drops it even after an exception
    return pool


def storage_of(size: int, exactly: bool) -> UntypedStorage:
    """A CPU storage of this many bytes, or if not `exactly`, of at least this many."""
    pool = current_pool()
    storage = None if pool is None else pool.take(size, exactly)
    if storage is None:
        storage = private.empty_strided((size,), (1,), torch.uint8).untyped_storage()
        for prepare in on_allocation:
            prepare(storage)
        if pool is not None:
            pool.add(storage)
    return storage


def withdraw(storage: UntypedStorage) -> None:
    """This storage is held for backward, so the forward pass need not watch it."""
    pool, handle = state.forward_pool, private.storage_handle(storage)
    if pool is not None and handle in pool.sizes:
        pool.most -= pool.remove(handle)


def offer(tensor: Tensor) -> None:
    """Backward is about to read this saved tensor. If a kernel allocated it, its memory can be reused afterwards."""
    if hasattr(storage := tensor.untyped_storage(), _OURS) and (pool := current_pool()):
        pool.add(storage)


def _lend(dy: Any) -> None:
    """Other gradients will be added to this one. Unless that can be done in place, it faults in another buffer."""
    large = type(dy) is Tensor and paths.eager() and paths.plain(dy) and dy.nbytes >= SMALLEST_BYTES
    if large and not torch.is_grad_enabled() and (pool := current_pool()):
        pool.lend(dy)


def note_uses(args: Sequence[Any], large: Sequence[Tensor], y: Any) -> None:
    """`y` was computed from these. A parameter's gradient outlasts the pass, and a tensor used twice gets a sum."""
    for x in large:
        if not (x.nbytes >= SMALLEST_BYTES and x.requires_grad and x.is_cpu):
            continue
        if (node := (y[0] if isinstance(y, tuple) else y).grad_fn) is None:
            return
        if x.is_leaf:
            private.watch_start(node, functools.partial(_reserve, x.nbytes))
        storage, version = x.untyped_storage(), private.version(x)
        if x.is_leaf or getattr(storage, _USED, None) == version:
            node.lends = (*node.lends, next(at for at, arg in enumerate(args) if arg is x))
        else:
            setattr(storage, _USED, version)


def _reserve(size: int, _: Any) -> None:
    if pool := current_pool():
        pool.reserve(size)


def lend_gradients(slots: Sequence[int], gradients: Any) -> None:
    for slot in slots:
        _lend(gradients[slot] if isinstance(gradients, tuple) else gradients)


def note_sum(y: Tensor) -> None:
    """Both terms of a sum get dy itself, and in a residual network one of them will have more added to it."""
    if y.grad_fn is not None and y.is_cpu and y.nbytes >= SMALLEST_BYTES:
        y.grad_fn.lends = (0,)  # type: ignore[attr-defined]


def reclaim(dy: Tensor) -> None:
    """If this is a buffer that autograd was lent, and has since added to, it may be recycled again."""
    pool, address = current_pool(), dy.data_ptr()
    if pool is not None and pool.lent.get(address, version := private.version(dy)) != version:
        del pool.lent[address]
        pool.add(dy.untyped_storage())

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

from torch import Tensor, UntypedStorage

from torch_backprop.core import ledger, private

SMALLEST_BYTES = 1 << 20
_SLACK = 32

_ours: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


class Bin:
    def __init__(self) -> None:
        self.storages: list[UntypedStorage] = []
        self.most = 0  # bytes in use at once

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        _ours.add(storage)
        if not any(storage is each for each in self.storages):
            self.storages.append(storage)

    def take(self, size: int, exactly: bool) -> UntypedStorage | None:
        """A free storage of this many bytes, or if not `exactly`, of at least this many."""
        sizes = [storage.nbytes() for storage in self.storages]
        free = [place for place in range(len(sizes)) if self._is_free(place)]
        fitting = [place for place in free if sizes[place] == size or (sizes[place] > size and not exactly)]
        chosen = min(reversed(fitting), key=sizes.__getitem__, default=None)
        found = None if chosen is None else self.storages[chosen]

        spare = [place for place in free if place != chosen]
        total, dropped = sum(sizes) + (size if found is None else 0), set()
        self.most = max(self.most, total - sum(sizes[place] for place in spare))
        for place in spare:  # the oldest first
            if total > self.most + self.most // _SLACK:
                dropped.add(place)
                total -= sizes[place]
        self.storages = [storage for place, storage in enumerate(self.storages) if place not in dropped]

        if found is not None:
            ledger.forget(found)
            found.data_ptr()  # claims the right to write, so a snapshot that still shares the memory keeps its values
        return found

    def _is_free(self, place: int) -> bool:
        if private.storage_users(self.storages[place]) > 1 or sys.getrefcount(self.storages[place]) > 2:
            return False
        return self.storages[place].resizable() and not self.storages[place].is_shared()

    def empty(self) -> None:
        self.storages = []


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


def offer(tensor: Tensor) -> None:
    """A saved tensor is about to be used up. If a kernel allocated it, backward may have its memory next."""
    if tensor.nbytes >= SMALLEST_BYTES and tensor.untyped_storage() in _ours and (found := current_bin()):
        found.add(tensor)

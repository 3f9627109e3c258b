"""What replay knows about each storage: who holds it for backward, and how its contents were made.

A storage is freed only when every layer that saved it lets go, and its views share its fate, so the ledger is kept by
storage and not by tensor. It holds no activation itself.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from torch_backprop.core import private
from torch_backprop.core.function import Function


class Holder(Protocol):
    tensor: Tensor | None


View = tuple[Any, ...]
"""Where a tensor lies in its storage: its shape, strides and offset."""


def view_of(tensor: Tensor) -> View:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()  # the collector stops tracking plain tuples


class Ingredient(NamedTuple):
    contents: Contents
    view: View


class Recipe(NamedTuple):
    """A call of a cheap op. Its large tensor arguments are `Ingredient`s, and its small ones are copies."""

    op: type[Function]
    args: list[Any]
    view: View  # of the output
    depth: int


class Contents:
    """The values of one storage between two writes.

    Autograd's version counter misses writes through `.data` and NumPy. A copy-on-write mark sees them all, and costs no
    copy while nothing shares the memory.
    """

    __slots__ = ("_snapshot", "dtype", "holders", "origin", "recipe", "version")

    def __init__(self, tensor: Tensor, holders: set[weakref.ref[Holder]]) -> None:
        self.dtype = tensor.dtype
        self.version = private.version(tensor)
        self.holders = holders
        self.origin = weakref.ref(tensor)
        self.recipe: Recipe | None = None
        self._snapshot: weakref.ref[Tensor] | None = None

    def held_tensor(self) -> Tensor | None:
        """A tensor with these contents that the graph already holds for backward."""
        for reference in tuple(self.holders):
            holder = reference()
            if holder is not None and holder.tensor is not None and contents_of(holder.tensor) is self:
                return holder.tensor
        return None

    def live_tensor(self) -> Tensor | None:
        """A tensor with these contents that the program has yet to drop."""
        tensor = self.origin()
        return tensor if tensor is not None and contents_of(tensor) is self else None

    def existing_snapshot(self) -> Tensor | None:
        return self._snapshot() if self._snapshot else None

    def snapshot(self, tensor: Tensor) -> Tensor:
        """Shares the tensor's memory, and keeps these values whatever is written to the tensor later."""
        snapshot = private.lazy_clone(tensor.detach())
        self._snapshot = weakref.ref(snapshot)
        return snapshot


# The entries are attributes of the storage's Python object, which PyTorch keeps for as long as the storage.
_CONTENTS, _HOLDERS = "torch_backprop_contents", "torch_backprop_holders"


def is_held(tensor: Tensor) -> bool:
    return bool(getattr(tensor.untyped_storage(), _HOLDERS, None))


def hold(holder: Holder, storage: UntypedStorage) -> None:
    holders = vars(storage).setdefault(_HOLDERS, set())
    holders.add(weakref.ref(holder, holders.discard))


def forget(storage: UntypedStorage) -> None:
    vars(storage).pop(_CONTENTS, None)


def has_snapshot(storage: UntypedStorage) -> bool:
    contents = getattr(storage, _CONTENTS, None)
    return contents is not None and contents.existing_snapshot() is not None


def contents_of(tensor: Tensor) -> Contents | None:
    """The ledger's entry for this tensor, unless it was written to since."""
    if not private.is_copy_on_write(tensor):
        return None
    contents = getattr(tensor.untyped_storage(), _CONTENTS, None)
    intact = contents is not None and contents.dtype is tensor.dtype and contents.version == private.version(tensor)
    return contents if intact else None


def watch(tensor: Tensor) -> Contents | None:
    """The entry for this tensor, started now if need be. None if writes to it cannot be watched."""
    contents = contents_of(tensor)
    if contents is None:
        storage, root = tensor.untyped_storage(), private.base(tensor)
        root = tensor if root is None else root
        if (
            # PyTorch corrupts a marked storage that is resized, and only tensors without history can be.
            root.requires_grad
            # Optimisers and distributed wrappers keep the addresses of parameters.
            and (type(root) is Tensor or not isinstance(root, torch.nn.Parameter))
            # A storage that NumPy has seen is no longer resizable, and can be written to behind the mark's back.
            and storage.resizable()
            and mark(tensor)
        ):
            contents = Contents(tensor, vars(storage).setdefault(_HOLDERS, set()))
        setattr(storage, _CONTENTS, contents)
    return contents


def mark(tensor: Tensor) -> bool:
    try:
        private.lazy_clone(tensor.detach())
    except RuntimeError:  # shared, pinned or borrowed memory
        return False
    return True

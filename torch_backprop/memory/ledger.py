"""What replay knows about each storage: who holds it for backward, and how its contents were made.

A storage is freed only when every layer that saved it lets go, and its views share its fate, so the ledger is kept by
storage and not by tensor. It holds no activation itself, and changes nothing in the tensors that it describes.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torch_backprop.core import devices, private
from torch_backprop.core.function import Function
from torch_backprop.core.state import state

View = tuple[Any, ...]
"""Where a tensor lies in its storage: its shape, strides and offset."""


def view_of(tensor: Tensor) -> View:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()  # the collector stops tracking plain tuples


class Recipe(NamedTuple):
    """A call of a cheap op. Its small tensor arguments are copies."""

    op: type[Function]
    args: list[Any]
    view: View  # of the output
    cost: int  # in steps, of this op alone
    depth: int
    ingredients: tuple[int, ...]  # the places of its large arguments, each a `Contents` and a `View`


class Holder:
    """Something in the graph that depends on a storage. `tensor` is None unless it keeps that storage alive."""

    __slots__ = ("__weakref__", "tensor")
    tensor: Tensor | None

    def before_write(self) -> None:
        """The program is about to write to the storage."""

    def before_unwatched(self) -> None:
        """The program can still reach the storage, and its writes will no longer be announced."""
        self.before_write()

    def loosen(self) -> weakref.ref[Tensor] | None:
        """If `tensor` is the program's own object, hold an alias in its place, and return a reference to the object."""
        return None


class Source(Holder):
    """The memory that plans start from. It is shared with the program for only as long as nothing can change it."""

    __slots__ = ("version",)
    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), private.version(tensor)
        hold(self, tensor.untyped_storage())
        if state.watch is not None:
            state.watch.borrowers.append(weakref.ref(self))

    def is_intact(self) -> bool:
        return private.version(self.tensor) == self.version

    def before_write(self) -> None:
        if self.is_intact():
            release(self, storage := self.tensor.untyped_storage())
            self.tensor = self.tensor.new_empty(0).set_(storage).clone()
            self.version = private.version(self.tensor)

    def read(self, view: View) -> Tensor:
        check_version(self.tensor, self.version)
        return self.tensor.as_strided(*view)


def check_version(tensor: Tensor, expected: int) -> None:
    """Saved-tensor hooks switch autograd's own check off."""
    if (version := private.version(tensor)) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.type()} {list(tensor.shape)}] is at version {version}; expected version {expected} instead."
        )


class Watch:
    """A forward pass under the routing mode, which announces each write before it happens."""

    __slots__ = ("borrowers", "inputs", "snapshots", "streams", "unedited")

    def __init__(self, inputs: list[UntypedStorage]) -> None:
        self.inputs = inputs  # the caller keeps these, so no plan starts from them
        self.borrowers: list[weakref.ref[Holder]] = []  # they share memory that must not change
        self.snapshots: list[Any] = []
        self.streams = devices.current_streams()
        self.unedited: dict[Any, bool] = {}  # by twin

    def end(self) -> None:
        """No later write will be announced, so the graph stops sharing whatever the program can still reach."""
        for reference in self.borrowers:
            holder = reference()
            if holder is not None and holder.tensor is not None and _is_reachable(holder.tensor.untyped_storage()):
                holder.before_unwatched()
        self.inputs, self.borrowers = [], []


def _is_reachable(storage: UntypedStorage) -> bool:
    """Does anything but the graph's own holders refer to this memory?"""
    holders = holders_of(storage)
    if not holders:  # they have all made copies
        return False
    survivors = False
    for holder, reference in [(holder, holder.loosen()) for holder in holders]:
        if reference is not None and (tensor := reference()) is not None:
            holder.tensor, survivors = tensor, True
    ours = sum(each.tensor is not None and each.tensor.untyped_storage() is storage for each in holders)
    return survivors or private.storage_users(private.storage_handle(storage)) > ours + 1  # one is the Python object


class Contents:
    """The values of one storage between two writes. Only during its `watch` is every write known."""

    __slots__ = ("_source", "dtype", "holders", "origin", "recipe", "version", "watch")

    def __init__(self, tensor: Tensor, holders: set[weakref.ref[Holder]]) -> None:
        self.dtype = tensor.dtype
        self.version = private.version(tensor)
        self.holders = holders
        self.origin = weakref.ref(tensor)
        self.recipe: Recipe | None = None
        self.watch = state.watch
        self._source: weakref.ref[Source] | None = None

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

    def existing_source(self) -> Source | None:
        return self._source() if self._source else None

    def source(self, tensor: Tensor | None) -> Source | None:
        """One that shares this tensor's memory, if plans may start from it."""
        if tensor is None or (state.watch is not None and tensor.untyped_storage() in state.watch.inputs):
            return None
        source = Source(tensor)
        self._source = weakref.ref(source)
        return source


# The entries are attributes of the storage's Python object, which PyTorch keeps for as long as the storage.
_CONTENTS, _HOLDERS, _ESCAPED = "torch_backprop_contents", "torch_backprop_holders", "torch_backprop_escaped"


def holders_of(storage: UntypedStorage) -> list[Holder]:
    return [holder for reference in tuple(getattr(storage, _HOLDERS, ())) if (holder := reference()) is not None]


def is_held(tensor: Tensor) -> bool:
    return any(holder.tensor is not None for holder in holders_of(tensor.untyped_storage()))


def hold(holder: Holder, storage: UntypedStorage) -> None:
    holders = vars(storage).setdefault(_HOLDERS, set())
    holders.add(weakref.ref(holder, holders.discard))


def release(holder: Holder, storage: UntypedStorage) -> None:
    getattr(storage, _HOLDERS, set()).discard(weakref.ref(holder))


def forget(storage: UntypedStorage) -> None:
    """Nothing refers to this storage any more, and it is about to be used for something else."""
    for name in (_CONTENTS, _HOLDERS, _ESCAPED):
        vars(storage).pop(name, None)


def before_write(storage: UntypedStorage) -> None:
    if vars(storage):
        for holder in holders_of(storage):
            holder.before_write()
        vars(storage).pop(_CONTENTS, None)


def before_escape(storage: UntypedStorage) -> None:
    """The memory is about to be handed to code that may write to it at any time, unannounced."""
    before_write(storage)
    setattr(storage, _ESCAPED, True)


def before_peek(storage: UntypedStorage) -> None:
    """The program is about to get the storage itself, so plans that involve it must be tried before they are used."""
    if (contents := getattr(storage, _CONTENTS, None)) is not None:
        contents.watch = None


def has_escaped(storage: UntypedStorage) -> bool:
    """A storage that cannot be resized has been seen by NumPy, or is another library's memory."""
    return hasattr(storage, _ESCAPED) or not storage.resizable()


def contents_of(tensor: Tensor) -> Contents | None:
    """The ledger's entry for this tensor, unless it is known to have been written to since."""
    contents = getattr(tensor.untyped_storage(), _CONTENTS, None)
    intact = contents is not None and contents.dtype is tensor.dtype and contents.version == private.version(tensor)
    return contents if intact else None


def enter(tensor: Tensor) -> Contents | None:
    """The entry for this tensor, started now if need be. None unless it is an activation that only PyTorch has seen."""
    contents = contents_of(tensor)
    if contents is None:
        storage, root = tensor.untyped_storage(), private.base(tensor)
        root = tensor if root is None else root
        if (
            root.requires_grad
            and (type(root) is Tensor or not isinstance(root, torch.nn.Parameter))
            and not has_escaped(storage)
        ):
            contents = Contents(tensor, vars(storage).setdefault(_HOLDERS, set()))
        setattr(storage, _CONTENTS, contents)
    return contents

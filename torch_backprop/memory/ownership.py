"""Is the gradient that autograd hands to a node held by no one else?

How many references the engine itself has depends on PyTorch's and Python's versions, so a small pass finds out.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths, private
from torch_backprop.memory import ledger, pool


def _references(dys: tuple[Any, ...]) -> tuple[int, int]:
    return sys.getrefcount(dys[0]), private.tensor_users(dys[0])


@functools.cache
def _unshared() -> tuple[int, int] | None:
    """None unless a hook that keeps the gradient, and one that will see it afterwards, both show in the counts."""
    seen, kept = list[tuple[int, int]](), list[Any]()

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    private.context_class(Probe).apply = lambda ctx, *dys: seen.append(_references(dys))
    with torch.inference_mode(False), torch.enable_grad():
        for hook in (lambda y: None, lambda y: y.register_hook(kept.append), lambda y: y.grad_fn.register_hook(_none)):
            hook(y := Probe.apply(torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)))
            y.neg().backward()
    return seen[0] if seen[0] not in seen[1:] else None


def _none(*_: Any) -> None:
    pass


def is_unshared(dys: tuple[Any, ...]) -> bool:
    """`dys` is the tuple of a context's `apply(ctx, *dys)`. The caller must not have taken the first out of it yet."""
    return private.backward_pass_number() >= 0 and _references(dys) == _unshared()


def _storage_references(tensor: Tensor) -> tuple[int, int]:
    """Apart from the pool's."""
    count, handle = sys.getrefcount(tensor.untyped_storage()), private.storage_handle_of(tensor)
    current = pool.current_pool()
    return count - (current is not None and handle in current.storages), private.storage_users(handle)


@functools.cache
def _unshared_storage() -> tuple[int, int]:
    return _storage_references(torch.empty(1, device="cpu"))


def is_alone_in_its_memory(dy: Tensor) -> bool:
    if dy.requires_grad or private.base(dy) is not None or not paths.plain(dy):
        return False
    if _storage_references(dy) != _unshared_storage():
        return False
    storage = dy.untyped_storage()
    return storage.nbytes() == dy.nbytes and not (storage.is_shared() or ledger.has_escaped(storage))

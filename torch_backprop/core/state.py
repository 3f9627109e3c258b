"""Everything that the library keeps for each thread. The packages above the core define what some of it holds."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Scope(NamedTuple):
    """Which of a module's calls go to our twins."""

    on: bool = True
    excluded: frozenset[Callable[..., Any]] = frozenset()  # twins
    only: Callable[[Any, Any, dict[str, Any]], bool] | None = None
    small: bool = False  # even those on tensors that are small for their accelerator


EVERYTHING, NOTHING = Scope(), Scope(on=False)


class State(threading.local):
    scope = NOTHING
    rules: Any = None  # those of the module that is running
    rules_suspended = False
    stock_only = False  # every twin runs PyTorch's own op
    stock_rounding = False  # no kernel runs that rounds differently from PyTorch's ops
    destination: Any = None  # what the running `forward` may write its result over
    watch: Any = None  # the forward pass whose writes are announced
    forward_pool: Any = None
    audit: list[Any] | None = None  # grows by each tensor that is saved through our hooks
    tape: Any = None  # notes a kernel's launches
    chain: Any = None  # takes each call of a formula, while a kernel is being derived from them
    observer: Any = None  # takes each call of a formula, while a step is being timed
    lost_trial = False  # the kernel that last declined did so because the library is faster
    deferring: Any = None  # the context whose replays may be `Deferred`, or while it unpacks, a list for them
    isolated = False  # a model is running on copies, which monitors ignore

    def __init__(self) -> None:
        self.backward_pools = weakref.WeakValueDictionary[int, Any]()  # by pass, since passes can nest
        self.traces = weakref.WeakKeyDictionary[Any, Any]()  # by monitor

    @contextlib.contextmanager
    def changed(self, name: str, value: Any) -> Iterator[Any]:
        before = getattr(self, name)
        try:
            setattr(self, name, value)
            yield value
        finally:
            setattr(self, name, before)


state = State()

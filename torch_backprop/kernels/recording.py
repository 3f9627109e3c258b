"""Noting what a call of a kernel's Python code allocates and launches, so that later calls can skip that code.

Working out blocks, scratch space and arguments takes longer than a small convolution does, and depends only on shapes.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_backprop.core import private
from torch_backprop.core.layout import extent, is_dense

F = TypeVar("F", bound=Callable[..., Any])

REPEATABLE: dict[Callable[..., Any], tuple[int, ...]] = {}


def repeatable(*writes: int) -> Callable[[F], F]:
    """Declare that this code looks at no tensor's values, and that only its kernels write to tensors.

    `writes` are the places of the arguments that they write to. A call that also makes a tensor with PyTorch's own ops,
    such as a contiguous copy, runs in full each time.
    """

    def declare(function: F) -> F:
        REPEATABLE[function] = writes
        return function

    return declare


class Tape:
    def __init__(self) -> None:
        self.allocations: list[Tensor] = []
        self.tables: list[Tensor] = []
        self.launches: list[Any] = []
        self.declined = False


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


@contextlib.contextmanager
def taping() -> Iterator[Tape]:
    tape = current.tape = Tape()
    try:
        yield tape
    finally:
        current.tape = None


def allocated(tensor: Tensor) -> Tensor:
    if current.tape:
        current.tape.allocations.append(tensor)
    return tensor


def table(tensor: Tensor) -> Tensor:
    """Declare that this small tensor depends only on shapes."""
    if current.tape:
        current.tape.tables.append(tensor)
    return tensor


class Recording(NamedTuple):
    """Tensors are numbered: the arguments, then the tables, then the allocations."""

    tables: list[Tensor]
    allocators: list[Callable[[], Tensor]]
    launches: list[Any]  # their blanks are the tensors' addresses
    results: tuple[int | None, ...] | int  # allocations

    def run(self, addresses: list[int]) -> Any:
        fresh = [allocate() for allocate in self.allocators]
        addresses += map(Tensor.data_ptr, self.tables + fresh)
        for launch in self.launches:
            if not launch(addresses):
                return NotImplemented
        if isinstance(self.results, int):
            return fresh[self.results]
        return tuple([None if result is None else fresh[result] for result in self.results])


def _span(tensor: Tensor) -> range:
    start = private.storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + extent(tensor) * tensor.itemsize)


def overlap(tensors: Sequence[Tensor]) -> bool:
    """An address would not say which of them it belongs to."""
    spans = sorted(map(_span, tensors), key=lambda span: span.start)
    return any(later.start < earlier.stop for earlier, later in itertools.pairwise(spans))


def recording_of(tape: Tape, arguments: Sequence[Tensor], result: Any, allocator: Any) -> Recording | None:
    """None if the call used or returned a tensor that the tape does not know."""
    spans = [_span(tensor) for tensor in (*arguments, *tape.tables, *tape.allocations)]
    if not all(launch.open_addresses(spans) for launch in tape.launches):
        return None

    layouts, places = list(tape.allocations), []
    made = spans[len(spans) - len(layouts) :]
    for tensor in result if isinstance(result, tuple) else (result,):
        if tensor is not None and not (torch.is_tensor(tensor) and is_dense(tensor) and _span(tensor) in made):
            return None
        places.append(None if tensor is None else made.index(_span(tensor)))
        if tensor is not None:  # it may be another view of the allocation
            layouts[made.index(_span(tensor))] = tensor
    allocations = [allocator(tensor.shape, tensor.stride(), tensor.dtype) for tensor in layouts]
    return Recording(
        tape.tables, allocations, tape.launches, tuple(places) if isinstance(result, tuple) else places[0] or 0
    )

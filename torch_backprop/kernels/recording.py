"""Noting what a call of a kernel's Python code allocates and launches, so that later calls can skip that code.

Working out blocks, scratch space and arguments takes longer than a small convolution does, and depends only on shapes.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from torch_backprop.core.interrupts import with_attribute

F = TypeVar("F", bound=Callable[..., Any])

REPEATABLE: dict[Callable[..., Any], tuple[int, ...]] = {}


def repeatable(*writes: int) -> Callable[[F], F]:
    """Declare that this code looks at no tensor's values, and that only its kernels write to tensors.

    `writes` are the places of the arguments that they write to. A call is repeated only if every tensor that it
    launches a kernel on, or returns, is itself an argument, a `table` or an allocation of `memory`. With any other,
    such as a view or a contiguous copy, it runs in full each time.
    """

    def declare(function: F) -> F:
        REPEATABLE[function] = writes
        return function

    return declare


class Tape:
    """It keeps every tensor that it notes alive, so no two of them can be mistaken for each other."""

    def __init__(self) -> None:
        self.allocations: list[Tensor] = []
        self.tables: list[Tensor] = []
        self.launches: list[tuple[Any, dict[int, Tensor]]] = []  # each with its tensors, by their places in it
        self.declined = False

    def record(self, function: Callable[..., Any], *args: Any) -> Any:
        return with_attribute(current, "tape", self, function, *args)


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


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


def recording_of(tape: Tape, arguments: Sequence[Tensor], result: Any, allocator: Any) -> Recording | None:
    """None if the call used or returned a tensor that the tape does not know. The arguments are all different."""
    numbers = {id(tensor): number for number, tensor in enumerate((*arguments, *tape.tables, *tape.allocations))}
    made = {id(None): None} | {id(tensor): number for number, tensor in enumerate(tape.allocations)}
    results = result if isinstance(result, tuple) else (result,)
    used = [tensor for _, tensors in tape.launches for tensor in tensors.values()]
    if not (numbers.keys() >= set(map(id, used)) and made.keys() >= set(map(id, results))):
        return None
    for launch, tensors in tape.launches:
        launch.open_blanks({place: numbers[id(tensor)] for place, tensor in tensors.items()})
    places: Any = tuple(made[id(tensor)] for tensor in results)
    return Recording(
        tape.tables,
        [allocator(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tape.allocations],
        [launch for launch, _ in tape.launches],
        places if isinstance(result, tuple) else places[0],
    )

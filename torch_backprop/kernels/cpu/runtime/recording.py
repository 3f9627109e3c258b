"""Noting what a call of a kernel's Python code allocates and launches, so that later calls can skip that code.

Working out blocks, scratch space and arguments takes longer than a small convolution does, and depends only on shapes.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import Planner
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.failures import Unsuitable


def recorded(kernel: Callable[..., Any], writes: tuple[int, ...] = ()) -> Planner:
    """Declare that this code looks at no tensor's values, and that only its launches write to tensors.

    `writes` are the places of the arguments that they write to. A call is repeated only if every tensor that it
    launches on, or returns, is itself an argument, a `table` or an `allocation`. With any other, such as a view or a
    contiguous copy, it runs in full each time.
    """
    return Planner(lambda *_: Recorder(kernel, writes))


def table(tensor: Tensor) -> Tensor:
    """Declare that this small tensor depends only on shapes."""
    if state.tape:
        state.tape.tables.append(tensor)
    return tensor


class Tape:
    """It keeps every tensor that it notes alive, so no two of them can be mistaken for each other."""

    def __init__(self) -> None:
        self.allocations: list[Tensor] = []
        self.tables: list[Tensor] = []
        self.launches: list[tuple[Any, dict[int, Tensor]]] = []  # each with its tensors, by their places in it
        self.declined = False


class Recorder:
    """Runs the calls of one signature."""

    def __init__(self, kernel: Callable[..., Any], writes: tuple[int, ...]) -> None:
        self._kernel, self._writes, self._has_recorded = kernel, writes, False
        self._recording: Recording | None = None
        self._are_tensors: list[bool] = []

    def __call__(self, *args: Any) -> Any:
        for slot in self._writes:
            if args[slot] is not None:
                torch.autograd.graph.increment_version(args[slot])
        if self._recording is not None:
            return self._recording.run(compress(args, self._are_tensors))
        self._are_tensors = [isinstance(arg, Tensor) for arg in args]
        tensors = list(compress(args, self._are_tensors))
        if self._has_recorded:
            return self._kernel(*args)
        result = with_attribute(state, "tape", tape := Tape(), self._kernel, *args)
        if not tape.declined and len(set(map(id, tensors))) == len(tensors):  # else the next call may be different
            if result is NotImplemented:
                raise Unsuitable
            self._recording, self._has_recorded = recording_of(tape, tensors, result), True
        return result


class Recording(NamedTuple):
    """Its late words are the addresses of the arguments, then of the tables, then of the allocations."""

    tables: list[Tensor]
    allocators: list[Callable[[], Tensor]]
    launches: list[Any]
    results: Callable[[Sequence[Tensor | None]], Any]  # picks from the allocations, followed by None

    def run(self, arguments: Iterable[Tensor]) -> Any:
        tables, allocators, launches, results = self
        fresh = [*map(operator.call, allocators)]
        addresses = [*map(Tensor.data_ptr, (*arguments, *tables, *fresh))]
        for launch in launches:
            if not launch(addresses):
                return NotImplemented
        return results((*fresh, None))


def recording_of(tape: Tape, arguments: Sequence[Tensor], result: Any) -> Recording | None:
    """None if the call used or returned a tensor that the tape does not know. The arguments are all different."""
    numbers = {id(tensor): number for number, tensor in enumerate((*arguments, *tape.tables, *tape.allocations))}
    made = {id(None): -1} | {id(tensor): number for number, tensor in enumerate(tape.allocations)}
    used = [tensor for _, tensors in tape.launches for tensor in tensors.values()]
    if not (numbers.keys() >= set(map(id, used)) and made.keys() >= set(map(id, as_tuple(result)))):
        return None
    for launch, tensors in tape.launches:
        launch.bind_late({place: numbers[id(tensor)] for place, tensor in tensors.items()})
    places = [made[id(tensor)] for tensor in as_tuple(result)]
    is_one_in_a_tuple = isinstance(result, tuple) and len(places) == 1
    results = operator.itemgetter(
        slice(places[0], places[0] + 1 or None) if is_one_in_a_tuple else places[0], *places[1:]
    )
    allocators = [allocation.allocator(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tape.allocations]
    launches = [launch for launch, _ in tape.launches]
    return Recording(tape.tables, allocators, launches, results)

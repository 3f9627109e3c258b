"""Running a pointwise formula as a kernel. All that depends on shapes alone is worked out once, as a plan."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Positions, paths, pointwise
from torch_backprop.core.formulas import Reduction
from torch_backprop.core.layout import Layout, dense_layout
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import WITH_BFLOAT16, Planner, implements
from torch_backprop.kernels.broadcasting import Access, Operand, arrange, dense_like
from torch_backprop.kernels.cpu.pointwise import producers
from torch_backprop.kernels.cpu.pointwise.loops import (
    BITS,
    CONSTANT,
    FLOAT,
    INTEGER,
    MOVING,
    POSITIONS,
    Grid,
    Strided,
    loops,
)
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.encoding import Buffer, Number, float_word
from torch_backprop.kernels.cpu.runtime.launch import Kernel, Launch, parts_for
from torch_backprop.kernels.cpu.runtime.reduction import add_rows
from torch_backprop.kernels.cpu.runtime.simd import LANES
from torch_backprop.kernels.cpu.runtime.vectorize import Vectorized, vectorize
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers import arithmetic
from torch_backprop.memory import pool
from torch_backprop.memory.packing import Packed, padded_count

# What a plan depends on in each argument: (its kind, shape, strides, dtype).
Signature = tuple[str, Any, Any, Any]

_WORD_OF: dict[str, Callable[[Any], int]] = {
    MOVING: Tensor.data_ptr,
    BITS: lambda mask: mask.packed.data_ptr(),
    POSITIONS: lambda _: 0,
    FLOAT: float_word,
    INTEGER: int,
}


class Plan(NamedTuple):
    launch: Launch
    readers: tuple[Callable[[Any], int], ...]  # each gives an argument's late word
    copies: tuple[tuple[int, Layout], ...]  # (argument, the layout to copy it into)
    results: tuple[Callable[[], Tensor], ...]  # their allocators
    masks: tuple[int, ...]  # which results are bits
    layout: Layout
    dtype: torch.dtype  # of the first result
    adding: Launch | None  # adds up the threads' sums

    def __call__(self, target: Any, reduction: Reduction | None, *given: Any, out: Tensor | None = None) -> Any:
        if out is not None and not (self.layout.matches(out) and out.dtype is self.dtype):
            return NotImplemented
        if type(given[0]) is Tensor and given[0].nbytes >= pool.SMALLEST_BYTES:
            pool.reclaim(given[0])
        args = list(given)
        for slot, layout in self.copies:
            args[slot] = allocation.conforming(args[slot], layout)
        results: list[Any] = [*map(operator.call, self.results[out is not None :])]
        if out is not None:
            torch.autograd.graph.increment_version(out)
            results.insert(0, out)
        words = [*map(operator.call, self.readers, args), *map(Tensor.data_ptr, results)]
        if self.adding is None:
            self.launch(words)
        else:  # the first allocation holds every thread's sums
            self.launch(words[: len(args) + 1])
            self.adding(words[len(args) :])
            del results[0]
        for slot in self.masks:
            results[slot] = Packed(results[slot], 1, self.layout, torch.bool)
        return results[0] if len(results) == 1 else tuple(results)


@implements(pointwise, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10, overwrites=True, from_source=True)
@Planner
def plan(target: pointwise, reduction: Reduction | None, *args: Any) -> Plan:
    is_one_op = target is arithmetic.identity and args[0].numel() < 1 << 15  # as written it is a single sum
    signatures: Any = tuple(signature_of(arg, hashing=type(args[0]) is Positions) for arg in args)
    if None in signatures or (reduction and not reduction.dims) or (is_one_op and not paths.forced()):
        raise Unsuitable
    if signatures[0][3] not in WITH_BFLOAT16:
        raise Unsuitable
    source = vectorize(target.function)
    return plan_for(source, signatures, leading_layout(signatures), result_dtypes(source, signatures), reduction)


def plan_for(*description: Any) -> Plan:
    """Takes what `_plan` does."""
    if (found := _plan(*description, torch.get_num_threads(), paths.forced())) is None:
        raise Unsuitable
    return found


def signature_of(arg: Any, hashing: bool) -> Signature | None:
    """A number is a float, as it is beside a float tensor in PyTorch. Only a hash takes integers, of 32 bits."""
    if hashing and (type(arg) is int or (isinstance(arg, Tensor) and arg.dtype is torch.int64 and not arg.dim())):
        return INTEGER, (), (), None
    if type(arg) in (float, int, bool):
        return FLOAT, (), (), None
    if type(arg) is Packed:
        return BITS, *arg.order, arg.bits
    kind, tensor = (POSITIONS, arg.like) if type(arg) is Positions else (MOVING, arg)
    readable = isinstance(tensor, Tensor) and tensor.is_floating_point()
    return (kind, tensor.shape, tensor.stride(), tensor.dtype) if readable else None


def leading_layout(signatures: tuple[Signature, ...]) -> Layout:
    """A packed mask cannot be rearranged, and an expanded gradient has no order of its own."""
    shape = tuple(signatures[0][1])
    full = [each for each in signatures if each[0] not in (FLOAT, INTEGER) and tuple(each[1]) == shape]
    leader = min(full, key=lambda each: (each[0] != BITS, 0 in each[2]))
    return dense_layout(shape, leader[2])


@functools.lru_cache(maxsize=4096)
def result_dtypes(source: Vectorized, signatures: tuple[Signature, ...]) -> tuple[torch.dtype, ...]:
    """Which results are masks shows when the formula runs on one element."""

    def example(kind: str, _: Any, __: Any, dtype: Any) -> Any:
        if kind in (FLOAT, INTEGER):
            return 1.0 if kind == FLOAT else 1
        return torch.ones(1, dtype={BITS: torch.bool, POSITIONS: torch.int64}.get(kind, dtype), device="cpu")

    results = as_tuple(source.formula(*[example(*signature) for signature in signatures]))
    return tuple(torch.bool if result.dtype is torch.bool else signatures[0][3] for result in results)


@functools.cache
def _kernel(source: Vectorized, loop: str, kinds: str) -> Kernel:
    body, entry = loops(source.function, kinds)[loop], {"entry": producers.entry} if loop == "produce" else {}
    return Kernel(body, f"{source.name}.{loop}", f"{kinds} {source.identity}", **entry)  # type: ignore[arg-type]


class Walk(NamedTuple):
    """How the loops go through the operands and the result."""

    grid: Grid
    kinds: str
    operands: tuple[Any, ...]
    copies: tuple[tuple[int, Layout], ...]
    result: Access


def _bit_words(layout: Layout) -> Buffer:
    return Buffer(padded_count(layout.elements) // LANES, torch.int16)


def walk(signatures: Any, layout: Layout, result_layout: Layout) -> Walk | None:
    tensors = [Operand(tuple(each[1]), each[2]) for each in signatures if each[0] == MOVING]
    if any((Layout(*each[1:3]), each[3]) != (layout, 1) for each in signatures if each[0] == BITS):
        return None
    if (arrangement := arrange(layout, [*tensors, Operand(*result_layout)])) is None:
        return None
    others = {BITS: _bit_words(layout), POSITIONS: Number(int), FLOAT: Number(float), INTEGER: Number(int)}
    kinds, operands, copies, accesses = "", [], [], iter(arrangement.accesses)
    for slot, (kind, _, _, dtype) in enumerate(signatures):
        access = next(accesses) if kind == MOVING else None
        kinds += kind if access is None or access.moves else CONSTANT
        operands.append(others[kind] if access is None else Strided(Buffer(access.extent, dtype), *access[:2]))
        copies += [(slot, access.copy)] if access and access.copy else []
    return Walk(Grid(*arrangement.sizes), kinds, tuple(operands), tuple(copies), next(accesses))


def producer_for(source: Vectorized, signatures: Any, layout: Layout, dtype: torch.dtype) -> Callable[..., Tensor]:
    found, readers = walk(signatures, layout, layout), [_WORD_OF[each[0]] for each in signatures]
    assert found is not None
    launch = _kernel(source, "produce", found.kinds).prepare(1, found.grid, found.operands, Buffer(0, dtype))
    return lambda operands: launch.as_producer([*map(operator.call, readers, operands), 0])


@functools.lru_cache(maxsize=4096)
def _plan(
    source: Vectorized, signatures: Any, layout: Layout, dtypes: Any, reduction: Reduction | None, *split: Any
) -> Plan | None:
    """None if no kernel fits. Calls that differ only in their numbers share it. `split` is what `parts_for` reads."""
    result_layout, bit_words = layout, _bit_words(layout)
    if reduction is not None:
        shape = tuple(1 if dim in reduction.dims else size for dim, size in enumerate(layout.shape))
        result_layout = dense_like(layout, shape)
    if (found := walk(signatures, layout, result_layout)) is None:
        return None
    grid, kinds, operands, copies, target = found
    if torch.bool in dtypes and grid.inner % LANES and grid.inner < layout.elements:
        return None  # a row would start in the middle of a word of bits

    parts = parts_for(math.ceil(layout.elements / LANES), layout.elements, grain=1 << 15)
    results: list[tuple[Any, ...]]
    if reduction is None:
        loop, adding = "evaluate", None
        outs: Any = (tuple(bit_words if each is torch.bool else Buffer(layout.elements, each) for each in dtypes),)
        bits = (2 * bit_words.elements,), (1,), torch.uint8
        results = [bits if each is torch.bool else (*layout, each) for each in dtypes]
    else:
        (dims, keepdim, divisor), count, size = reduction, len(dtypes), result_layout.elements
        loop, row = "sum_columns" if target.moves else "sum_rows", math.ceil(count * size / LANES) * LANES
        outs = Buffer(row, torch.float64, per_thread=True), (0,) * count, size, target[:2]
        adding = add_rows.prepare(1, Buffer(parts * row, torch.float64), row, divisor, (Buffer(size),) * count)
        kept = [dim for dim in range(len(layout.shape)) if keepdim or dim not in dims]
        total = *(tuple(each[dim] for dim in kept) for each in result_layout), torch.float32
        results = [((parts * row,), (1,), torch.float64), *[total] * count]
    launch = _kernel(source, loop, kinds).prepare(parts, grid, operands, *outs)
    masks_at = tuple(slot for slot, each in enumerate(dtypes) if each is torch.bool)
    allocators = tuple(allocation.allocator(*result) for result in results)
    readers = tuple(_WORD_OF[each[0]] for each in signatures)
    return Plan(launch, readers, copies, allocators, masks_at, layout, dtypes[0], adding)

"""Running a pointwise formula as a kernel. All that depends on shapes alone is worked out once, as a plan."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import recycling
from torch_backprop.core.layout import Layout, dense_layout
from torch_backprop.core.packing import Packed, padded_count
from torch_backprop.core.paths import kernel_address
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import failures, memory
from torch_backprop.kernels.arrangement import Operand, arrange, dense_like
from torch_backprop.kernels.compiler import Vectorised
from torch_backprop.kernels.elementwise_loops import (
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
from torch_backprop.kernels.encoding import Buffer, Number, float_word
from torch_backprop.kernels.runtime import Kernel, Launch, parts_for
from torch_backprop.kernels.simd import LANES
from torch_backprop.kernels.totals import add_rows
from torch_backprop.kernels.written import Positions

_FLOATS = (torch.float32, torch.bfloat16)

# What a plan depends on in each argument: (its kind, shape, strides, dtype).
Signature = tuple[str, Any, Any, Any]
_FLOAT, _INTEGER = (FLOAT, (), (), None), (INTEGER, (), (), None)


class Plan(NamedTuple):
    source: Vectorised
    launch: Launch
    copies: tuple[tuple[int, Layout | None], ...]  # (argument, the layout to copy it into, or None to read its number)
    results: tuple[Callable[[], Tensor], ...]  # their allocators
    masks: tuple[int, ...]  # which results are bits
    layout: Layout
    dtype: torch.dtype  # of the first result
    adding: Launch | None  # adds up the threads' sums


def describe(args: tuple[Any, ...], signatures: list[Signature], words: list[int]) -> bool:
    """Append each argument's signature, and its address or value. False if no kernel can read one.

    A number is a float, as it is beside a float tensor in PyTorch. Only a hash of `Positions` takes integers, which
    wrap at 32 bits.
    """
    for arg in args:
        kind: Any = type(arg)
        if kind is float or kind is int or kind is bool:
            hashed = kind is int and type(args[0]) is Positions
            signatures.append(_INTEGER if hashed else _FLOAT)
            words.append(arg if hashed else float_word(arg))
        elif kind is Packed:
            signatures.append((BITS, arg.layout.shape, arg.layout.strides, arg.bits))
            words.append(arg.data.data_ptr())
        elif isinstance(tensor := arg.like if kind is Positions else arg, Tensor) and (at := kernel_address(tensor)):
            signatures.append((POSITIONS if kind is Positions else MOVING, tensor.shape, tensor.stride(), tensor.dtype))
            words.append(at)
        else:
            return False
    return True


def plan_for(formula: Callable[..., Any], signatures: list[Signature], reduction: Any, policy: str) -> Plan | None:
    key = formula, tuple(signatures), reduction, torch.get_num_threads(), policy
    plan = _plan_if_it_compiles(*key)
    if plan is None or plan.source.is_current():
        return plan
    _plan_if_it_compiles.cache_clear()
    _kernel.cache_clear()
    return _plan_if_it_compiles(*key)


def run(formula: Callable[..., Any], args: tuple[Any, ...], reduction: Any, out: Tensor | None, policy: str) -> Any:
    """The formula's results, or with a `reduction` of (dims, keepdim, divisor), their sums."""
    signatures: list[Signature] = []
    words: list[int] = []
    plan = plan_for(formula, signatures, reduction, policy) if describe(args, signatures, words) else None
    if plan is None or (out is not None and not (plan.layout.matches(out) and out.dtype is plan.dtype)):
        return NotImplemented

    if type(args[0]) is Tensor and args[0].nbytes >= recycling.SMALLEST_BYTES:
        recycling.reclaim(args[0])
    copies = []
    for slot, layout in plan.copies:
        if layout is not None:
            copies.append(memory.conforming(args[slot], layout))
        words[slot] = args[slot].item() if layout is None else kernel_address(copies[-1])
    results: list[Any] = [allocate() for allocate in plan.results[out is not None :]]
    if out is not None:
        torch.autograd.graph.increment_version(out)
        results.insert(0, out)
    words += map(Tensor.data_ptr, results)
    if plan.adding is None:
        plan.launch(words)
    else:  # the first allocation has room for every thread's sums
        plan.launch(words[: len(args) + 1])
        plan.adding(words[len(args) :])
        del results[0]
    for slot in plan.masks:
        results[slot] = Packed(results[slot], 1, plan.layout, torch.bool)
    return results[0] if len(results) == 1 else tuple(results)


def _leading_layout(signatures: tuple[Signature, ...]) -> Layout:
    """A packed mask cannot be rearranged, and an expanded gradient has no order of its own."""
    shape = tuple(signatures[0][1])
    full = [each for each in signatures if each[0] not in (FLOAT, INTEGER) and tuple(each[1]) == shape]
    leader = min(full, key=lambda each: (each[0] != BITS, 0 in each[2]))
    return dense_layout(shape, leader[2])


def _result_dtypes(formula: Callable[..., Any], signatures: tuple[Signature, ...]) -> tuple[torch.dtype, ...]:
    """Which results are masks shows when the formula runs on one element."""

    def example(kind: str, _: Any, __: Any, dtype: Any) -> Any:
        if kind in (FLOAT, INTEGER):
            return 1.0 if kind == FLOAT else 1
        return torch.ones(1, dtype={BITS: torch.bool, POSITIONS: torch.int64}.get(kind, dtype), device="cpu")

    results = as_tuple(formula(*[example(*signature) for signature in signatures]))
    return tuple(torch.bool if result.dtype is torch.bool else signatures[0][3] for result in results)


@functools.cache
def _kernel(formula: Callable[..., Any], loop: str, kinds: str) -> tuple[Vectorised, Kernel]:
    source = Vectorised(formula)
    return source, Kernel(
        loops(source.function, kinds)[loop], f"{formula.__name__}.{loop}", f"{kinds} {source.identity}"
    )


@functools.lru_cache(maxsize=4096)
def _plan_if_it_compiles(formula: Callable[..., Any], *key: Any) -> Plan | None:
    try:
        return _plan(formula, *key)
    except Exception as error:  # also where an edited formula uses something that has no meaning for vectors
        failures.report(error, formula.__name__)
        return None


def _plan(
    formula: Callable[..., Any],
    signatures: tuple[Signature, ...],
    reduction: Any,
    threads: int,
    policy: str,
) -> Plan | None:
    """None if no kernel fits. `threads` and `policy` decide how the work is split, so they belong in the key."""
    if signatures[0][3] not in _FLOATS:
        return None
    layout = result_layout = _leading_layout(signatures)
    hashing = signatures[0][0] == POSITIONS
    keys = [slot for slot, each in enumerate(signatures) if hashing and each[3] is torch.int64 and not each[1]]
    copies: list[Any] = [(slot, None) for slot in keys]
    signatures = tuple(_INTEGER if slot in keys else each for slot, each in enumerate(signatures))
    tensors = [each for each in signatures if each[0] == MOVING]
    masks = [each for each in signatures if each[0] == BITS]
    if any(each[3] not in _FLOATS for each in tensors) or any(
        (Layout(*each[1:3]), each[3]) != (layout, 1) for each in masks
    ):
        return None
    if reduction is not None:
        result_layout = dense_like(
            layout, tuple(1 if dim in reduction[0] else size for dim, size in enumerate(layout.shape))
        )
    arrangement = arrange(layout, [*(Operand(tuple(each[1]), each[2]) for each in tensors), Operand(*result_layout)])
    if arrangement is None:
        return None
    grid, dtypes = Grid(*arrangement.sizes), _result_dtypes(formula, signatures)
    if (masks or torch.bool in dtypes) and grid.inner % LANES and grid.inner < layout.elements:
        return None  # a row would start in the middle of a word of bits

    bit_words = Buffer(padded_count(layout.elements) // LANES, torch.int16)
    others = {BITS: bit_words, POSITIONS: Number(int), FLOAT: Number(float), INTEGER: Number(int)}
    kinds, operands, accesses = "", [], iter(arrangement.accesses)
    for slot, (kind, _, _, dtype) in enumerate(signatures):
        access = next(accesses) if kind == MOVING else None
        kinds += kind if access is None or access.moves else CONSTANT
        operands.append(others[kind] if access is None else Strided(Buffer(access.extent, dtype), *access[:2]))
        copies += [(slot, access.copy)] if access and access.copy else []

    parts, target = parts_for(math.ceil(layout.elements / LANES), layout.elements, grain=1 << 15), next(accesses)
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
    source, kernel = _kernel(formula, loop, kinds)
    launch = kernel.prepare(parts, grid, tuple(operands), *outs)
    masks_at = tuple(slot for slot, each in enumerate(dtypes) if each is torch.bool)
    allocators = tuple(memory.allocator(*result) for result in results)
    return Plan(source, launch, tuple(copies), allocators, masks_at, layout, dtypes[0], adding)

"""Running a pointwise formula as a kernel. All that depends on shapes alone is worked out once, as a plan."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba.core.errors import NumbaError
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import Layout, dense_layout
from torch_backprop.core.packing import Packed, padded_count
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import memory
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
from torch_backprop.kernels.formulas import Positions
from torch_backprop.kernels.runtime import Buffer, Kernel, Launch, Number, address, float_word, parts_for
from torch_backprop.kernels.simd import LANES

_FLOATS = (torch.float32, torch.bfloat16)

# What a plan depends on in each argument: (its kind, shape, strides, dtype).
Signature = tuple[str, Any, Any, Any]
_NUMBERS = {kind: (INTEGER if kind is not float else FLOAT, (), (), None) for kind in (bool, int, float)}


class Plan(NamedTuple):
    source: Vectorised
    launch: Launch
    copies: tuple[Layout | None, ...]  # for each argument
    layout: Layout  # of each result
    dtypes: tuple[torch.dtype, ...]
    parts: int


def run(formula: Callable[..., Any], args: tuple[Any, ...], dims: tuple[int, ...] | None, out: Tensor | None) -> Any:
    """The formula's results, or their sums over `dims`."""
    signatures: list[Signature] = []
    for arg in args:
        kind: Any = type(arg)
        if kind in _NUMBERS:
            signatures.append(_NUMBERS[kind])
        elif kind is Packed:
            signatures.append((BITS, arg.layout.shape, arg.layout.strides, arg.bits))
        elif isinstance(tensor := arg.like if kind is Positions else arg, Tensor) and paths.kernel_can_read(tensor):
            signatures.append((POSITIONS if kind is Positions else MOVING, tensor.shape, tensor.stride(), tensor.dtype))
        else:
            return NotImplemented
    key = formula, tuple(signatures), dims, torch.get_num_threads(), paths.forced()
    plan = _plan(*key)
    if plan is not None and not plan.source.is_current():
        _plan.cache_clear()
        _kernel.cache_clear()
        plan = _plan(*key)
    if plan is None or (out is not None and not (plan.layout.matches(out) and out.dtype is plan.dtypes[0])):
        return NotImplemented

    words, copies = [], []
    for arg, (kind, shape, _, dtype), layout in zip(args, signatures, plan.copies, strict=True):
        if kind == MOVING and not shape and dtype is torch.int64:
            words.append(arg.item())
        elif kind == MOVING:
            if layout is not None:
                copies.append(arg := memory.conforming(arg, layout))
            words.append(address(arg))
        elif kind != POSITIONS:
            words.append(address(arg.data) if kind == BITS else float_word(arg) if kind == FLOAT else arg)
    results = _evaluate(plan, words, out) if dims is None else _sum(plan, words)
    return results[0] if len(results) == 1 else tuple(results)


def _evaluate(plan: Plan, words: list[int], out: Tensor | None) -> list[Any]:
    results: list[Any] = []
    for dtype in plan.dtypes:
        if dtype is torch.bool:
            bits = memory.flat(padded_count(plan.layout.elements) // 8, torch.uint8)
            results.append(Packed(bits, 1, plan.layout, dtype))
            words.append(bits.data_ptr())
        else:
            results.append(memory.empty(plan.layout, dtype) if out is None or results else out)
            words.append(results[-1].data_ptr())
    if out is not None:
        torch.autograd.graph.increment_version(out)
    plan.launch(words)
    return results


def _sum(plan: Plan, words: list[int]) -> list[Tensor]:
    count, elements = len(plan.dtypes), plan.layout.elements
    totals = torch.zeros(count, plan.parts, elements, dtype=torch.float64, device="cpu")
    start = totals.data_ptr()
    plan.launch(words + [start + result * plan.parts * elements * 8 for result in range(count)])
    totals = (totals.sum(1) if plan.parts > 1 else totals).float()
    return [totals.as_strided(*plan.layout, result * elements) for result in range(count)]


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


_uncompilable: set[Callable[..., Any]] = set()


@functools.lru_cache(maxsize=4096)
def _plan(
    formula: Callable[..., Any],
    signatures: tuple[Signature, ...],
    dims: tuple[int, ...] | None,
    threads: int,
    forced: bool,
) -> Plan | None:
    """None if no kernel fits. `threads` and `forced` decide how the work is split, so they belong in the key."""
    if formula in _uncompilable or signatures[0][3] not in _FLOATS:
        return None
    layout = result_layout = _leading_layout(signatures)
    signatures = tuple(_NUMBERS[int] if each[3] is torch.int64 and not each[1] else each for each in signatures)
    tensors = [each for each in signatures if each[0] == MOVING]
    masks = [each for each in signatures if each[0] == BITS]
    if any(each[3] not in _FLOATS for each in tensors) or any(
        (Layout(*each[1:3]), each[3]) != (layout, 1) for each in masks
    ):
        return None
    if dims is not None:
        result_layout = dense_like(layout, tuple(1 if dim in dims else size for dim, size in enumerate(layout.shape)))
    arrangement = arrange(layout, [*(Operand(tuple(each[1]), each[2]) for each in tensors), Operand(*result_layout)])
    if arrangement is None:
        return None
    grid, dtypes = Grid(*arrangement.sizes), _result_dtypes(formula, signatures)
    if (masks or torch.bool in dtypes) and grid.inner % LANES and grid.inner < layout.elements:
        return None  # a row would start in the middle of a word of bits

    bit_words = Buffer(padded_count(layout.elements) // LANES, torch.int16)
    others = {BITS: bit_words, POSITIONS: 0, FLOAT: Number(float), INTEGER: Number(int)}
    kinds, operands, copies, accesses = "", [], [], iter(arrangement.accesses)
    for kind, _, _, dtype in signatures:
        access = next(accesses) if kind == MOVING else None
        kinds += kind if access is None or access.moves else CONSTANT
        operands.append(others[kind] if access is None else Strided(Buffer(access.extent, dtype), *access[:2]))
        copies.append(access and access.copy)

    parts, target = parts_for(math.ceil(layout.elements / LANES), layout.elements), next(accesses)
    if dims is None:
        loop = "evaluate"
        results: tuple[Any, ...] = (
            tuple(bit_words if each is torch.bool else Buffer(layout.elements, each) for each in dtypes),
        )
    else:
        loop = "sum_columns" if target.moves else "sum_rows"
        results = (Buffer(result_layout.elements, torch.float64, per_thread=True),) * len(dtypes), target[:2]
    try:
        source, kernel = _kernel(formula, loop, kinds)
        launch = kernel.prepare(parts, grid, tuple(operands), *results)
    except NumbaError as error:  # an edited formula may use something that has no meaning for vectors
        _uncompilable.add(formula)
        warnings.warn(f"{formula.__name__} runs as written, because it does not compile: {error}", stacklevel=2)
        return None
    return Plan(source, launch, tuple(copies), result_layout, dtypes, parts)

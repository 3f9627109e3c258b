"""Running pointwise formulas as one Triton kernel. All that depends on shapes alone is worked out once, as a plan."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Positions, pointwise
from torch_backprop.core.formulas import Reduction, as_written, leading_tensor
from torch_backprop.core.layout import Layout, extent, layout_like, ordered_layout
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import Planner, edits, implements
from torch_backprop.kernels.aten.fused.activations import summed
from torch_backprop.kernels.broadcasting import Operand, arrange
from torch_backprop.kernels.chains import Chain, Chainer, Step, chainers
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.kernels.triton import codegen, trials
from torch_backprop.kernels.triton.codegen import BITS, FLAT, FLOAT, INTEGER, POSITIONS, SINGLE, STRIDED
from torch_backprop.kernels.triton.launch import DTYPES, MOST, Kernel, blocks, conforming
from torch_backprop.layers import arithmetic
from torch_backprop.memory.packing import Packed, pack, padded_count, unpack


def operand_of(arg: Any, layout: Layout, device: torch.device, hashing: bool) -> tuple[str, Any]:
    """A number is a float, as it is beside a float tensor in PyTorch. Only a hash takes integers, of 32 bits."""
    if type(arg) in (float, int, bool):
        return (INTEGER if hashing and type(arg) is int else FLOAT), None
    if type(arg) is Packed and arg.bits == 1 and arg.order == layout and arg.packed.device == device:
        return BITS, None
    if type(arg) is Positions and layout.matches(arg.like):
        return POSITIONS, None
    if not (isinstance(arg, Tensor) and (arg.device == device or arg.is_meta)):
        raise Unsuitable
    if not (arg.dtype in DTYPES or arg.dtype is torch.bool or (hashing and arg.dtype is torch.int64)):
        raise Unsuitable
    if layout.matches(arg):
        return FLAT, arg.dtype
    is_single = extent(arg) == 1 and (
        arg.shape == layout.shape or (arg.dim() <= len(layout.shape) and arg.numel() == 1)
    )
    return (SINGLE if is_single else STRIDED), arg.dtype


class Plan(NamedTuple):
    chain: Chain
    layout: Layout
    device: torch.device
    copies: dict[int, Layout]  # the operands that must first be rearranged
    numbers: list[int]
    kernel: Kernel
    masks: tuple[bool, ...]  # which results are masks

    def __call__(self, operands: Sequence[Any], out: Tensor | None = None) -> list[Any]:
        layout, given = self.layout, list[Any]()
        for slot, ((kind, _), arg) in enumerate(zip(self.chain.operands, operands, strict=True)):
            if kind in (FLOAT, INTEGER):
                given.append(float(arg) if kind == FLOAT else codegen.signed(arg))
            elif kind != POSITIONS:
                given.append(
                    arg.packed if kind == BITS else conforming(arg, self.copies[slot]) if slot in self.copies else arg
                )
        masks, count, results = self.masks, self.numbers[0], list[Tensor]()
        for is_mask in masks:
            if is_mask:
                results.append(torch.empty(padded_count(count) // 8, dtype=torch.uint8, device=self.device))
            elif out is None or results:
                results.append(torch.empty_strided(*layout, dtype=self.chain.steps[-1].dtype, device=self.device))
            else:
                torch.autograd.graph.increment_version(out)
                results.append(out)
        self.kernel((blocks(count, codegen.BLOCK),), *results, *given, *self.numbers)
        return [
            Packed(each, 1, layout, torch.bool) if is_mask else each
            for each, is_mask in zip(results, masks, strict=True)
        ]


def _arranged(chain: Chain, layout: Layout, operands: Sequence[Any], device: torch.device) -> Plan:
    slots = [slot for slot, (kind, _) in enumerate(chain.operands) if kind == STRIDED]
    arrangement = arrange(layout, [Operand(tuple(operands[slot].shape), operands[slot].stride()) for slot in slots])
    if arrangement is None or max([layout.elements, *[each.extent for each in arrangement.accesses]]) > MOST:
        raise Unsuitable
    numbers, accesses = [layout.elements], arrangement.accesses
    if slots:
        numbers += [*codegen.divisor_words(arrangement.sizes[2]), *codegen.divisor_words(arrangement.sizes[1])]
        numbers += [int(step) for each in accesses for step in each[:3]]
    copies = {slot: each.copy for slot, each in zip(slots, accesses, strict=True) if each.copy}
    return Plan(chain, layout, device, copies, numbers, codegen.kernel_for(chain), codegen.result_masks(chain))


def _comparison(chain: Chain, given: Sequence[Any], like: Tensor) -> Iterator[tuple[Any, Any]]:
    """On a whole tile and a part of one, with the caller's numbers. Half of the values are probabilities."""
    layout = ordered_layout((3, 5, 71), range(3))

    def example(slot: int, kind: str, dtype: Any) -> Any:
        shape = {SINGLE: (), STRIDED: (5, 1) if slot % 2 else (3, 1, 71)}.get(kind, layout.shape)
        values = torch.rand(shape, device=like.device, dtype=torch.float32) * 0.9 + 0.05
        if kind in (FLOAT, INTEGER, POSITIONS) or dtype is torch.int64:
            return Positions(values.to(like.dtype)) if kind == POSITIONS else given[slot]
        if kind == BITS or dtype is torch.bool:
            return pack(values < 0.5) if kind == BITS else values < 0.5
        if kind == FLAT:
            values[..., :35] = 3 * torch.randn_like(values[..., :35])
        return values.to(dtype)

    operands = [example(slot, *each) for slot, each in enumerate(chain.operands)]
    got = _arranged(chain, layout, operands, like.device)(operands)
    values: list[Any] = [Positions(x.like.float()) if type(x) is Positions else unpack(x) for x in operands]
    want = []
    for step in chain.steps:
        args = [values[place] for place in step.arguments]
        args = [each.float().expand(layout.shape) if getattr(each, "dtype", None) in DTYPES else each for each in args]
        results = as_tuple(as_written(step.function, None, None, *args))
        want = [
            each.expand(layout.shape).to(each.dtype if each.dtype is torch.bool else step.dtype) for each in results
        ]
        values += want
    yield list(map(unpack, got)), want


def plan_for(chain: Chain, layout: Layout, operands: Sequence[Any], like: Tensor) -> Plan:
    found = _arranged(chain, layout, operands, like.device)
    trials.check(
        chain, like, functools.partial(trials.without_triton, lambda: list(_comparison(chain, operands, like)))
    )
    return found


def _leading_layout(args: Sequence[Any]) -> Layout:
    """A packed mask cannot be rearranged, and an expanded gradient has no order of its own."""
    first = leading_tensor(tuple(args))
    if masks := [arg.order for arg in args if type(arg) is Packed and arg.order.shape == first.shape]:
        return masks[0]
    full = [arg for arg in args if isinstance(arg, Tensor) and arg.shape == first.shape and 0 not in arg.stride()]
    return layout_like(full[0] if full and type(args[0]) is not Positions else first)


@implements(pointwise, device="cuda", dtypes=DTYPES, least=1 << 8, overwrites=True, from_source=True)
@Planner
def plan(target: pointwise, reduction: Reduction | None, *args: Any) -> Any:
    like, layout = leading_tensor(args), _leading_layout(args)
    if target in (arithmetic.identity, arithmetic.multiply_backward) or like.dtype not in DTYPES:  # those are one op
        raise Unsuitable
    operands = tuple(operand_of(arg, layout, like.device, type(args[0]) is Positions) for arg in args)
    dtype = like.dtype if reduction is None else torch.float32
    chain = Chain(operands, (Step(edits.reach(target), target.function, tuple(range(len(args))), dtype),))
    found = plan_for(chain, layout, args, like)

    def run(target: pointwise, reduction: Reduction | None, *args: Any, out: Tensor | None = None) -> Any:
        if out is not None and (found.masks[0] or not (layout.matches(out) and out.dtype is dtype)):
            return NotImplemented
        results = [summed(each, reduction) for each in found(args, out)]
        return results[0] if len(results) == 1 else tuple(results)

    if not any(type(arg) is Packed for arg in args):  # PyTorch's ops cannot read those
        trials.race(target, run, like, (target, reduction, *args))
    return run


def _replay(chain: Chain, layout: Layout, operands: list[Any], like: Tensor, result: int) -> Any:
    found = plan_for(chain, layout, operands, like)
    views = {slot: (operands[slot].shape, operands[slot].stride()) for slot in found.copies}

    def launch(operands: list[Any], out: Tensor | None) -> Tensor:
        for slot, view in views.items():
            operands[slot] = operands[slot].as_strided(*view)
        return found(operands, out)[result]

    return launch


chainers["cuda"] = Chainer(DTYPES, operand_of, codegen.result_masks, _replay)

"""Running a chain of pointwise kernels a block at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import Layout
from torch_backprop.core.recipes import Plan
from torch_backprop.kernels import elementwise, failures, memory, simd
from torch_backprop.kernels.chains import Step
from torch_backprop.kernels.elementwise_loops import MOVING
from torch_backprop.kernels.encoding import CALL_WORDS, Scratch
from torch_backprop.kernels.runtime import Kernel, ceil_div, parts_for, run_part, share
from torch_backprop.kernels.simd import LANES, Array

_BLOCK = 4096  # elements
_SLOT = 4 * _BLOCK + 5 * 64  # bytes for a block of one intermediate; the excess spreads them over the cache


def step_for(formula: Callable[..., Any], args: tuple[Any, ...], layout: Layout, dtype: torch.dtype) -> Step | None:
    signatures, words = [], []
    for arg in args:
        if type(arg) in (Step, Plan):
            signatures.append((MOVING, layout.shape, layout.strides, dtype))
            words.append(0)
        elif not elementwise.describe((arg,), signatures, words):
            return None
    plan = elementwise.plan_for(formula, signatures, None, paths.eager_policy())
    return None if plan is None or plan.copies or plan.layout != layout else Step(plan, args, words)


@Kernel
def _run(part: int, parts: int, table: Array, vectors: int, call: Array, slots: Array) -> bool:
    """For each kernel, `table` has its entry, its program, and the count of its blanks. Then each blank has two words.

    They are its value and 0, or for an intermediate, a place in `slots` and the bits that an element takes.
    """
    blocks = ceil_div(vectors, _BLOCK // LANES)
    for block in range(*share(blocks, part, parts)):
        first, at = share(vectors, block, blocks)[0] * LANES, 0
        while at < len(table):
            for blank in range(table[at + 2]):
                value, bits = table[at + 3 + 2 * blank], table[at + 4 + 2 * blank]
                call[CALL_WORDS + blank] = simd.address_of(slots, value) - first * bits // 8 if bits else value
            if not run_part(table[at], table[at + 1], call, block, blocks):
                return True
            at += 3 + 2 * table[at + 2]
    return False


def _in_order(step: Step, found: dict[int, Step]) -> dict[int, Step]:
    for arg in step.args:
        if type(arg) is Step and id(arg) not in found:
            _in_order(arg, found)
    found[id(step)] = step
    return found


def run(last: Step, layout: Layout, dtype: torch.dtype) -> Tensor:
    steps, bits = list(_in_order(last, {}).values()), 8 * dtype.itemsize
    plans = {id(arg): arg for step in steps for arg in step.args if type(arg) is Plan}
    inputs = {key: plan.run() for key, plan in plans.items()}
    spare = (inputs[key] for key, plan in plans.items() if plan.is_whole_temporary())
    y = last.plan.results[0]() if 0 in last.plan.masks else next(spare, None)
    y = memory.empty(layout, dtype) if y is None else y
    output, last_reader = y.data_ptr(), {id(arg): step for step in steps for arg in step.args}

    table: list[int] = []
    slots: dict[int, int] = {}
    free = list(range(len(steps), 0, -1))  # slot 0 takes the results that nothing reads
    for step in steps:
        blanks = [(word, 0) for word in step.words]
        for place, arg in enumerate(step.args):
            if type(arg) in (Step, Plan):
                blanks[place] = (slots[id(arg)] * _SLOT, bits) if type(arg) is Step else (inputs[id(arg)].data_ptr(), 0)
        free += {slots[id(arg)] for arg in step.args if type(arg) is Step and last_reader[id(arg)] is step}
        slots[id(step)] = free.pop()
        blanks.append((output, 0) if step is last else (slots[id(step)] * _SLOT, bits))
        blanks += [(0, 1 if result in step.plan.masks else bits) for result in range(1, len(step.plan.results))]
        table += *step.plan.launch.addresses(), len(blanks), *[word for blank in blanks for word in blank]

    vectors = math.ceil(layout.elements / LANES)
    scratch = Scratch(CALL_WORDS + len(table), torch.int64), Scratch((len(steps) + 1) * _SLOT, torch.uint8)
    try:
        finished = _run(parts_for(vectors, layout.elements), torch.tensor(table, device="cpu"), vectors, *scratch)
    except Exception as error:
        failures.report(error, "replay")
        return NotImplemented
    return y if finished else NotImplemented

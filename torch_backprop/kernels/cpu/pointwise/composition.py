"""A chain of pointwise formulas as one formula, so that it takes one pass over memory. It gives the same bits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Positions
from torch_backprop.core.formulas import as_written
from torch_backprop.core.layout import Layout
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import WITH_BFLOAT16, chains, failures
from torch_backprop.kernels.chains import Chain, Step
from torch_backprop.kernels.cpu.pointwise.loops import BITS, MOVING, POSITIONS
from torch_backprop.kernels.cpu.pointwise.plan import (
    Plan,
    Signature,
    plan_for,
    producer_for,
    result_dtypes,
    signature_of,
    walk,
)
from torch_backprop.kernels.cpu.runtime import allocation, simd
from torch_backprop.kernels.cpu.runtime.vectorize import Vectorized, vectorize
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.memory.packing import unpack

_ROUNDING = {torch.float32: "simd.as_float32", torch.bfloat16: "simd.as_bfloat16", torch.bool: ""}


def _result_kind(dtype: torch.dtype) -> Signature:
    return BITS if dtype is torch.bool else MOVING, (), (), dtype


def _kind_of(arg: Any, layout: Layout, device: torch.device, hashing: bool) -> Signature:
    if isinstance(arg, Tensor) and arg.is_meta:
        return _result_kind(arg.dtype)
    signature = signature_of(arg, hashing)
    if signature is None or signature[3] not in (None, *WITH_BFLOAT16):
        raise Unsuitable
    if type(arg) is Positions and not layout.matches(arg.like):
        raise Unsuitable
    return signature


def _masks(chain: Chain) -> tuple[bool, ...]:
    return tuple([each is torch.bool for each in result_dtypes(vectorize(chain.steps[0].function), chain.operands)])


@functools.cache
def _composed(count: int, steps: tuple[Step, ...], results: tuple[Any, ...], wanted: int) -> Vectorized:
    """Of `count` operands. `results` has each step's dtypes."""
    name, names = "+".join([step.function.__name__ for step in steps]), [f"x{at}" for at in range(count)]
    lines, namespace = [f"def chain({', '.join(names)}):"], dict[str, Any](__name__=__name__, simd=simd)
    for number, (step, dtypes) in enumerate(zip(steps, results, strict=True)):
        namespace[f"step{number}"], made = step.function, [f"x{len(names) + at}" for at in range(len(dtypes))]
        lines.append(f"{', '.join(made)} = step{number}({', '.join(names[at] for at in step.arguments)})")
        lines += [f"{each} = {_ROUNDING[dtype]}({each})" for each, dtype in zip(made, dtypes, strict=True)]
        names += made
    exec("\n    ".join([*lines, f"return {made[wanted]}"]), namespace)
    return Vectorized(namespace["chain"], name)


class Expression:
    """A chain on operands of known shapes. Its value is result number `wanted` of the last step."""

    def __init__(self, chain: Chain, layout: Layout, dtype: torch.dtype, wanted: int, is_chain: bool = True) -> None:
        self.chain, self.layout, self.dtype, self.is_chain = chain, layout, dtype, is_chain
        kinds, self.dtypes = list(chain.operands), list[tuple[torch.dtype, ...]]()
        for step in chain.steps:
            self.dtypes.append(result_dtypes(vectorize(step.function), tuple([kinds[at] for at in step.arguments])))
            kinds += map(_result_kind, self.dtypes[-1])
        self.results, self.place = len(kinds) - len(chain.operands), len(kinds) - len(self.dtypes[-1]) + wanted
        if is_chain:  # the result is rounded as it is stored, and not before it is summed
            unrounded = tuple([each if each is torch.bool else torch.float32 for each in self.dtypes[-1]])
            self.source = _composed(len(chain.operands), chain.steps, (*self.dtypes[:-1], unrounded), wanted)
        else:
            self.source = vectorize(chain.steps[0].function)
        if (found := walk(chain.operands, layout, layout)) is None or found.copies:
            raise Unsuitable

    def __call__(self, operands: list[Any], out: Tensor | None) -> Tensor:
        return self._as_written(operands) if self._plan is None else self._plan(None, None, *operands, out=out)

    @functools.cached_property
    def _plan(self) -> Plan | None:
        try:
            return plan_for(self.source, self.chain.operands, self.layout, (self.dtype,), None)
        except Exception as error:
            failures.report(error, self.source.name)
            return None

    def _as_written(self, operands: list[Any]) -> Tensor:
        values, result = list[Any](), allocation.allocator(*self.layout, self.dtype)()
        for (kind, shape, strides, _), operand in zip(self.chain.operands, operands, strict=True):
            view = operand.as_strided(shape, strides) if kind == MOVING else unpack(operand)
            values.append(Positions(result) if kind == POSITIONS else view)
        for step in self.chain.steps:
            values += as_tuple(as_written(step.function, None, None, *[values[at] for at in step.arguments]))
        return result.copy_(values[self.place])

    @functools.cached_property
    def producer(self) -> Callable[[list[Any]], Tensor]:
        """Given the operands, what another kernel takes as its `producer`."""
        return producer_for(self.source, self.chain.operands, self.layout, self.dtype)


def _plan(chain: Chain, layout: Layout, operands: list[Any], like: Tensor, wanted: int) -> Expression:
    return Expression(chain, layout, like.dtype, wanted)


CHAINER = chains.chainers["cpu"] = chains.Chainer(WITH_BFLOAT16, _kind_of, _masks, _plan, patience=1)

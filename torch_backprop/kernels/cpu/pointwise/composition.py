"""A chain of pointwise formulas as one formula, so that a replay is one pass over memory. It gives the same bits."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Positions
from torch_backprop.core.layout import Layout
from torch_backprop.kernels import WITH_BFLOAT16, chains
from torch_backprop.kernels.chains import Chain, Step
from torch_backprop.kernels.cpu.pointwise.loops import BITS, MOVING
from torch_backprop.kernels.cpu.pointwise.plan import Signature, plan_for, result_dtypes, signature_of
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.vectorize import Vectorized, vectorize
from torch_backprop.kernels.failures import Unsuitable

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


def _plan(chain: Chain, layout: Layout, operands: list[Any], like: Tensor, wanted: int) -> Any:
    kinds, results = list(chain.operands), []
    for step in chain.steps:
        results.append(result_dtypes(vectorize(step.function), tuple([kinds[at] for at in step.arguments])))
        kinds += map(_result_kind, results[-1])
    source = _composed(len(operands), chain.steps, tuple(results), wanted)
    if (found := plan_for(source, chain.operands, layout, (like.dtype,), None)).copies:
        raise Unsuitable
    return lambda operands, out: found(None, None, *operands, out=out)


CHAINER = chains.chainers["cpu"] = chains.Chainer(WITH_BFLOAT16, _kind_of, _masks, _plan, patience=1)

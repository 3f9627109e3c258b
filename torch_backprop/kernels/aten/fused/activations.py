"""Activations, softmax, and the pointwise formulas that are a single op."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, apply, destination, differentiating, pointwise
from torch_backprop.core.formulas import Reduction
from torch_backprop.core.private import aten
from torch_backprop.core.variants import HALF
from torch_backprop.kernels import ACCELERATOR, implements
from torch_backprop.kernels.stand_ins import named_after, stands_in
from torch_backprop.layers import arithmetic
from torch_backprop.layers.activations import elu, gated, hard, relu, sigmoid, softmax


def _as_one_op(target: pointwise, name: str, arrange: Callable[..., Any] = lambda *args: args, **options: Any) -> None:
    """`arrange` turns the formula's arguments into the op's."""

    @implements(target, device=ACCELERATOR, overwrites=True)
    def run(_: pointwise, reduction: Reduction | None, *args: Any, out: Tensor | None = None) -> Tensor:
        if reduction or not all(type(arg) is float or getattr(arg, "dtype", None) is args[0].dtype for arg in args):
            return NotImplemented
        return aten(name)(*arrange(*args), **options, **({} if out is None else {"out": out}))


for _family, _names in ((gated, "silu gelu mish"), (hard, "hardswish"), (sigmoid, "sigmoid tanh"), (elu, "softplus")):
    for _name in _names.split():
        _as_one_op(getattr(_family, _name), _name)
        _as_one_op(getattr(_family, f"{_name}_backward"), f"{_name}_backward")
_as_one_op(gated.gelu_tanh, "gelu", approximate="tanh")
_as_one_op(gated.gelu_tanh_backward, "gelu_backward", approximate="tanh")
_as_one_op(elu.elu, "elu", lambda x, alpha, rate, scale: (x, alpha, scale, rate))
_as_one_op(elu.elu_backward, "elu_backward", lambda dy, x, alpha, rate, scale: (dy, alpha, scale, rate, False, x))


def summed(x: Tensor, reduction: Reduction | None) -> Tensor:
    """The sum widens as it reads, so half precision needs no copy."""
    if reduction is None:
        return x
    wide = torch.float32 if x.dtype in HALF else x.dtype
    total = x.sum(reduction.dims, keepdim=reduction.keepdim, dtype=wide) if reduction.dims else x.to(wide)
    return total if reduction.divisor == 1 else total / reduction.divisor


@implements(arithmetic.identity, device=ACCELERATOR)
def total(_: pointwise, reduction: Reduction | None, x: Tensor) -> Tensor:
    return summed(x, reduction)


@implements(arithmetic.multiply_backward, device=ACCELERATOR)
def multiply_backward(_: pointwise, reduction: Reduction | None, dy: Tensor, other: Any) -> Tensor:
    return summed((dy * other).to(dy.dtype), reduction)


def _along_a_dim(name: str) -> None:
    implements(getattr(softmax, name), device=ACCELERATOR)(getattr(torch, name))

    @implements(getattr(softmax, f"{name}_backward"), device=ACCELERATOR)
    def backward(dy: Tensor, y: Tensor, dim: int) -> Tensor:
        return aten(f"_{name}_backward_data")(dy, y, dim, y.dtype) if dy.dtype is y.dtype else NotImplemented


_along_a_dim("softmax")
_along_a_dim("log_softmax")


def _saving_as_stock(op: type[Function], name: str, backward: Callable[..., Tensor], keeps_output: bool) -> Any:
    """For an op whose mask would take several launches to pack. What PyTorch saves is usually replayed."""

    @named_after(op)
    class Fused(Function):
        replayable = True
        overwrites = saves_output = keeps_output

        @staticmethod
        def forward(ctx: Context, x: Tensor, *options: float) -> Tensor:
            y = aten(f"{name}_" if destination(ctx) is x else name)(x, *options)
            ctx.save_for_backward(y if keeps_output else x)
            ctx.options = options
            return y

        @staticmethod
        def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
            return backward(dy, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options)

    return Fused


def _hardsigmoid_backward(dy: Tensor, x: Tensor) -> Tensor:
    if differentiating():  # PyTorch's op has no derivative
        return hard.hardsigmoid_backward(dy, hard.hardsigmoid(x.detach())[1])
    return aten("hardsigmoid_backward")(dy, x)


_ReLU = _saving_as_stock(relu.ReLUFunction, "relu", lambda dy, y: aten("threshold_backward")(dy, y, 0), True)
_Hardtanh = _saving_as_stock(hard.HardtanhFunction, "hardtanh", aten("hardtanh_backward"), False)
_Hardsigmoid = _saving_as_stock(hard.HardsigmoidFunction, "hardsigmoid", _hardsigmoid_backward, False)
_LeakyReLU, _LeakyReLUInPlace = (
    _saving_as_stock(
        relu.LeakyReLUFunction, "leaky_relu", functools.partial(aten("leaky_relu_backward"), self_is_result=flag), flag
    )
    for flag in (False, True)
)


def _apply(stand_in: type[Function], own: Any, *args: Any, inplace: bool = False) -> Tensor:
    return apply(stand_in, *args, inplace=inplace)


stands_in(relu.ReLUFunction)(functools.partial(_apply, _ReLU))
stands_in(hard.HardtanhFunction)(functools.partial(_apply, _Hardtanh))
stands_in(hard.HardsigmoidFunction)(functools.partial(_apply, _Hardsigmoid))


@stands_in(relu.LeakyReLUFunction)
def leaky_relu(own: Any, x: Tensor, slope: float, inplace: bool = False) -> Tensor:
    """The output shows which side x was on, unless the slope is negative."""
    return apply(_LeakyReLUInPlace if inplace and slope >= 0 else _LeakyReLU, x, slope, inplace=inplace)

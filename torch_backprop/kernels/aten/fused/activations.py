"""Activations, softmax, and the pointwise formulas that are a single op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, apply, destination, differentiating, pointwise
from torch_backprop.core.formulas import Reduction
from torch_backprop.core.private import aten
from torch_backprop.core.variants import HALF
from torch_backprop.kernels import ACCELERATOR, implements
from torch_backprop.kernels.aten.fused.graphs import UNFUSED_COST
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


def _from_the_output(op: type[Function], name: str, backward: Callable[..., Tensor], suits: Any = None) -> None:
    """Packing a mask would take several launches. The output says as much, and the next layer usually saves it too."""

    @named_after(op)
    class FromOutput(Function):
        replayable = overwrites = saves_output = True
        replay_cost = UNFUSED_COST

        @staticmethod
        def forward(ctx: Context, x: Tensor, *options: float) -> Tensor:
            y = aten(f"{name}_" if destination(ctx) is x else name)(x, *options)
            ctx.save_for_backward(y)
            ctx.options = options
            return y

        @staticmethod
        def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
            return backward(dy, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options)

    @stands_in(op)
    def run(own: Any, x: Tensor, *options: float, inplace: bool = False) -> Tensor:
        return (
            apply(FromOutput, x, *options, inplace=inplace) if suits is None or suits(x, *options) else NotImplemented
        )


_from_the_output(relu.ReLUFunction, "relu", lambda dy, y: aten("threshold_backward")(dy, y, 0))
_from_the_output(
    hard.HardtanhFunction,
    "hardtanh",
    aten("hardtanh_backward"),
    lambda x, *bounds: all(
        bound.is_integer() and abs(bound) <= 256
        for bound in bounds  # every dtype holds these exactly
    ),
)
_from_the_output(
    relu.LeakyReLUFunction,
    "leaky_relu",
    lambda dy, y, slope: aten("leaky_relu_backward")(dy, y, slope, True),
    lambda x, slope: slope >= 0,
)


@named_after(hard.HardsigmoidFunction)
class Hardsigmoid(Function):
    """Saves x. The output rounds to 0 or 1 before x gets to the kink."""

    replayable, replay_cost = True, UNFUSED_COST

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return aten("hardsigmoid")(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if differentiating():
            return hard.hardsigmoid_backward(dy, hard.hardsigmoid(x.detach())[1])
        return aten("hardsigmoid_backward")(dy, x)


@stands_in(hard.HardsigmoidFunction)
def hardsigmoid(own: Any, x: Tensor, inplace: bool = False) -> Tensor:
    return apply(Hardsigmoid, x, inplace=inplace)

"""One adapter that gives every op `torch.func` and forward-mode differentiation.

Ops do not define `setup_context` and `jvp` themselves: the first slows every call, and torch.compile does not trace a
Function that has the second.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import private
from torch_backprop.core.function import Context, Function, run_forward
from torch_backprop.core.variants import as_tuple


class _Call:
    """An op with its other arguments filled in, so that the transforms see tensors only."""

    def __init__(self, op: type[Function], args: Sequence[Any]) -> None:
        self.op = op
        self.slots = [slot for slot, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.args = [None if isinstance(arg, Tensor) else arg for arg in args]

    def forward(self, tensors: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Any, Context]:
        args, needs = list(self.args), [False] * len(self.args)
        for slot, tensor, need in zip(self.slots, tensors, needed, strict=True):
            args[slot], needs[slot] = tensor, need
        return run_forward(self.op.forward, args, tuple(needs))

    def backward(self, ctx: Context, dy: Sequence[Tensor]) -> list[Tensor | None]:
        gradients = as_tuple(self.op.backward(ctx, *dy))
        return [gradients[slot] if ctx.needs_input_grad[slot] else None for slot in self.slots]


class Transformable(torch.autograd.Function):
    """Saves the inputs and reruns `forward` for each derivative, so that saved intermediates have history."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> Any:
        return call.forward(tensors, [False] * len(tensors))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor | None) -> tuple[Tensor | None, ...]:
        y, inner = ctx.call.forward(ctx.saved_tensors, ctx.needs_input_grad[1:])
        dy = tuple(
            torch.zeros_like(each) if given is None else given for each, given in zip(as_tuple(y), dy, strict=True)
        )
        return None, *ctx.call.backward(inner, dy)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        moving = [tangent is not None and tangent.is_floating_point() for tangent in tangents]
        y, inner = ctx.call.forward(ctx.saved_tensors, moving)

        # Backward is linear in dy, and its transpose is the forward derivative.
        def pairing(dy: Any) -> Tensor:
            pairs = zip(ctx.call.backward(inner, as_tuple(dy)), tangents, strict=True)
            return sum(
                ((grad * tangent).sum() for grad, tangent in pairs if grad is not None), 0 * as_tuple(dy)[0].sum()
            )

        return torch.func.grad(pairing)(private.map_tensors(torch.zeros_like, y))


def transformed(op: type[Function], args: Sequence[Any]) -> Any:
    if private.forward_mode_depth() > 1:
        # PyTorch runs a Function's jvp with forward mode off, so the outer derivative would silently be zero.
        raise NotImplementedError(
            f"{op.__name__} cannot be differentiated in forward mode twice. "
            "Use jacfwd(jacrev(f)) or torch.func.hessian(f) in place of jacfwd(jacfwd(f))."
        )
    return Transformable.apply(_Call(op, args), *(arg for arg in args if isinstance(arg, Tensor)))

"""Rules that change the gradient as it enters or leaves a module of any kind."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, apply, private
from torch_backprop.rules.base import Layer, Rule


class Detour(Function):
    """y = x, and dx = change(dy). A copy, because a view could not be edited in place."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.change(dy), None


def with_gradient(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same tensors, in any nesting, with `change` applied to their gradients."""
    made: dict[int, Tensor] = {}  # self-attention gets one tensor three times

    def detour(x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled() and id(x) not in made:
            made[id(x)] = apply(Detour, x, change)
        return made.get(id(x), x)

    return private.map_tensors(detour, values)


class GradientReversal(Rule):
    """The module learns as usual, and sends back -strength times its input's gradient (Ganin and Lempitsky, 2015)."""

    needs_where = True

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = strength

    def around(self, layer: Layer, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_gradient((args, kwargs), lambda dx: -self.strength * dx)
        return forward(*args, **kwargs)


class ClipGradient(Rule):
    """Limits the gradient that reaches each layer's output, by its norm over the batch or element by element."""

    def __init__(self, max_norm: float | None = None, max_value: float | None = None) -> None:
        limits = [each for each in (max_norm, max_value) if each is not None]
        if len(limits) != 1 or not limits[0] > 0:
            raise ValueError("give either a positive max_norm or a positive max_value")
        self.max_norm, self.max_value = max_norm, max_value

    def around(self, layer: Layer, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return with_gradient(forward(*args, **kwargs), self._clipped)

    def _clipped(self, dy: Tensor) -> Tensor:
        if self.max_value is not None:
            return dy.clamp(-self.max_value, self.max_value)
        norm = torch.linalg.vector_norm(dy, dtype=torch.promote_types(dy.dtype, torch.float32))
        return dy * (self.max_norm / norm).clamp(max=1)

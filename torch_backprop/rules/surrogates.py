"""Other slopes for an activation, where its own is 0 or does not exist."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_backprop.rules.base import Call, Rule
from torch_backprop.rules.families import ELEMENTWISE, STEPS, Kinds


class StraightThrough(Rule):
    """dx = dy, as if the layer were the identity. With a `limit`, only where |x| <= limit."""

    layers = ELEMENTWISE

    def __init__(self, limit: float | None = None) -> None:
        if limit is not None and not limit > 0:
            raise ValueError(f"limit must be positive, not {limit}")
        self.limit, self.keeps_inputs = limit, limit is not None

    def default_layers(self) -> Kinds:
        return STEPS

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        return dy if self.limit is None else torch.where(call.x.abs() <= self.limit, dy, 0.0)


def sigmoid_slope(x: Tensor) -> Tensor:
    return 4 * x.sigmoid() * (-x).sigmoid()


def fast_sigmoid_slope(x: Tensor) -> Tensor:
    return (1 + x.abs()) ** -2


def arctan_slope(x: Tensor) -> Tensor:
    return 1 / (1 + x * x)


def triangle_slope(x: Tensor) -> Tensor:
    return (1 - x.abs()).clamp(min=0)


SLOPES = {
    "sigmoid": sigmoid_slope,
    "fast-sigmoid": fast_sigmoid_slope,
    "arctan": arctan_slope,
    "triangle": triangle_slope,
}


class Surrogate(Rule):
    """dx = dy slope(sharpness x). `slope` is a function, or one of `SLOPES`, which are all 1 at x = 0."""

    layers = ELEMENTWISE

    def __init__(self, slope: str | Callable[[Tensor], Tensor] = "sigmoid", sharpness: float = 1.0) -> None:
        if isinstance(slope, str) and slope not in SLOPES:
            raise ValueError(f"slope must be a function or one of {', '.join(SLOPES)}, not {slope!r}")
        self.slope, self.sharpness = SLOPES[slope] if isinstance(slope, str) else slope, sharpness

    def default_layers(self) -> Kinds:
        return STEPS

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        return dy * self.slope(self.sharpness * call.x)


class Subgradient(Rule):
    """ReLU's slope at exactly 0, where any value from 0 to 1 is right. PyTorch takes 0, and many lectures 1."""

    layers = (nn.ReLU,)

    def __init__(self, at_zero: float = 1.0) -> None:
        if not 0 <= at_zero <= 1:
            raise ValueError(f"a subgradient of ReLU lies from 0 to 1, and {at_zero} does not")
        self.at_zero = at_zero

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        return torch.where(call.x == 0, self.at_zero * dy, call.input_gradient(dy))

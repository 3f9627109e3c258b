"""Activations that flatten part of the line: its ends (the hard activations) or its middle (the shrinks)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, destination, private, save_packed, saved_packed, twin
from torch_backprop.kernels import pointwise
from torch_backprop.layers.rectifiers import blocked

PASSES_AT_A_FLOOR = private.clamp_passes_at_its_bound()


def at_least(x: Tensor, floor: float) -> Tensor:
    return torch.where(x < floor, floor, x)


def is_past(x: Tensor, floor: float) -> Tensor:
    """Where the gradient of max(x, floor) passes. At the kink itself, either choice is a subgradient."""
    return (x > floor) | ((x == floor) & PASSES_AT_A_FLOOR)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return torch.where(x < low, low, torch.where(x > high, high, x))


@pointwise
def clipped(x: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return clamp(x, low, high), ~((x > low) & (x < high))


class HardtanhFunction(Function):
    """y = x clamped to [low, high]. The gradient passes strictly between them. Saves one bit an element."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, low: float, high: float) -> Tensor:
        y, mask = clipped(x, low, high, out=destination(ctx))
        save_packed(ctx, mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return blocked(dy, saved_packed(ctx)), None, None


@twin(F.hardtanh)
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if not min_val <= max_val:
        return NotImplemented
    return apply(HardtanhFunction, input, float(min_val), float(max_val), inplace=inplace)


class Hardtanh(nn.Hardtanh):
    def forward(self, input: Tensor) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


@twin(F.relu6)
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(HardtanhFunction, input, 0.0, 6.0, inplace=inplace)


class ReLU6(nn.ReLU6):
    def forward(self, input: Tensor) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


@pointwise
def ramp(x: Tensor) -> tuple[Tensor, Tensor]:
    return clamp(x + 3, 0.0, 6.0) / 6, (x > -3) & (x < 3)


@pointwise
def ramp_backward(dy: Tensor, rising: Tensor) -> Tensor:
    return torch.where(rising, dy / 6, 0.0)


class HardsigmoidFunction(Function):
    """y rises in a straight line from 0 at x = -3 to 1 at x = 3, with slope 1/6. Saves one bit an element."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y, mask = ramp(x, out=destination(ctx))
        save_packed(ctx, mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return ramp_backward(dy, saved_packed(ctx))


@twin(F.hardsigmoid)
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(HardsigmoidFunction, input, inplace=inplace)


class Hardsigmoid(nn.Hardsigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return hardsigmoid(input, self.inplace)


@pointwise
def times_ramp(x: Tensor) -> Tensor:
    return x * clamp(x + 3, 0.0, 6.0) / 6


@pointwise
def times_ramp_backward(dy: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= -3, 0.0, torch.where(x < 3, dy * (x / 3 + 0.5), dy))


class HardswishFunction(Function):
    """y = x hardsigmoid(x). dy/dx is 0 up to x = -3, then x / 3 + 1/2, and 1 from x = 3. Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return times_ramp(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return times_ramp_backward(dy, x)


@twin(F.hardswish)
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(HardswishFunction, input, inplace=inplace)


class Hardswish(nn.Hardswish):
    def forward(self, input: Tensor) -> Tensor:
        return hardswish(input, self.inplace)


@pointwise
def shrunk(x: Tensor, radius: float, pull: float) -> tuple[Tensor, Tensor]:
    moved = torch.where(x > 0, x - pull, x + pull)
    return torch.where(torch.abs(x) <= radius, 0.0, moved), ~(torch.abs(x) > radius)


class ShrinkFunction(Function):
    """y = 0 within `radius` of 0, where the gradient stops. Beyond, it is x moved `pull` closer to 0, with slope 1.

    Hardshrink has no pull, and Softshrink pulls by the radius. Saves one bit an element.
    """

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, radius: float, pull: float) -> Tensor:
        y, mask = shrunk(x, radius, pull, out=destination(ctx))
        save_packed(ctx, mask)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return blocked(dy, saved_packed(ctx)), None, None


@twin(F.hardshrink)
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return apply(ShrinkFunction, input, float(lambd), 0.0)


class Hardshrink(nn.Hardshrink):
    def forward(self, input: Tensor) -> Tensor:
        return hardshrink(input, self.lambd)


@twin(F.softshrink)
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if not 0 <= lambd <= torch.finfo(input.dtype).max:
        return NotImplemented
    return apply(ShrinkFunction, input, float(lambd), float(lambd))


class Softshrink(nn.Softshrink):
    def forward(self, input: Tensor) -> Tensor:
        return softshrink(input, self.lambd)


@pointwise
def minus_tanh(x: Tensor) -> Tensor:
    return x - torch.tanh(x)


@pointwise
def minus_tanh_backward(dy: Tensor, x: Tensor) -> Tensor:
    return dy * torch.tanh(x) * torch.tanh(x)


class TanhshrinkFunction(Function):
    """y = x - tanh(x), and dy/dx = tanh(x)^2. Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return minus_tanh(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return minus_tanh_backward(dy, x)


@twin(F.tanhshrink)
def tanhshrink(input: Tensor) -> Tensor:
    return apply(TanhshrinkFunction, input)


class Tanhshrink(nn.Tanhshrink):
    def forward(self, input: Tensor) -> Tensor:
        return tanhshrink(input)

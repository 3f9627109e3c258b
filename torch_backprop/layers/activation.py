"""Activations that act on each element alone. Their Jacobian is diagonal, so dx = dy f'(x)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, destination, save_packed, saved_packed, twin
from torch_backprop.kernels import pointwise, predicate


@predicate
def is_off(x: Tensor) -> Tensor:
    return x <= 0


@pointwise
def rectified(x: Tensor) -> Tensor:
    return torch.where(x <= 0, 0.0, x)


@pointwise
def blocked(dy: Tensor, off: Tensor) -> Tensor:
    return torch.where(off, 0.0, dy)  # selects, because 0 * inf would be NaN


class ReLUFunction(Function):
    """y = max(x, 0). The gradient passes where x > 0 or x is NaN, and stops elsewhere. Saves one bit an element."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        if ctx.needs_input_grad[0]:
            save_packed(ctx, is_off(x))
        return rectified(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        return blocked(dy, saved_packed(ctx))


@twin(F.relu)
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(ReLUFunction, input, inplace=inplace)


class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


@pointwise
def logistic(x: Tensor) -> Tensor:
    return 1 / (1 + torch.exp(-x))


@pointwise
def logistic_backward(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y) * y


class SigmoidFunction(Function):
    """y = 1 / (1 + exp(-x)), and dy/dx = y (1 - y). Saves y."""

    replayable = overwrites = needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y = logistic(x, out=destination(ctx))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return logistic_backward(dy, y)


@twin(F.sigmoid)
def sigmoid(input: Tensor) -> Tensor:
    return apply(SigmoidFunction, input)


class Sigmoid(nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


@pointwise
def tanh_backward(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y * y)


class TanhFunction(Function):
    """y = tanh(x), and dy/dx = 1 - y^2. Saves y."""

    replayable = overwrites = needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y = torch.tanh(x, out=destination(ctx))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return tanh_backward(dy, y)


@twin(F.tanh)
def tanh(input: Tensor) -> Tensor:
    return apply(TanhFunction, input)


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return tanh(input)


@pointwise
def softened(x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, x, torch.log1p(torch.exp(beta * x)) / beta)


@pointwise
def softened_backward(dy: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, dy, dy * torch.sigmoid(beta * x))


class SoftplusFunction(Function):
    """y = log(1 + exp(beta x)) / beta, or x itself past the threshold. dy/dx = sigmoid(beta x). Saves x."""

    replayable = needs_float32 = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, beta: float, threshold: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.beta, ctx.threshold = beta, threshold
        return softened(x, beta, threshold)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return softened_backward(dy, x, ctx.beta, ctx.threshold), None, None


@twin(F.softplus, Autocast.FLOAT32_OFF_CPU)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return apply(SoftplusFunction, input, float(beta), float(threshold))


class Softplus(nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta, self.threshold)

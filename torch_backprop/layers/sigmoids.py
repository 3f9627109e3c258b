"""S-shaped activations. Each acts on one element alone, so its Jacobian is diagonal and dx = dy f'(x)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, destination, twin
from torch_backprop.kernels import pointwise


@pointwise
def logistic(x: Tensor) -> Tensor:
    return 1 / (1 + torch.exp(-x))


@pointwise
def logistic_backward(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y) * y


class SigmoidFunction(Function):
    """y = 1 / (1 + exp(-x)), and dy/dx = y (1 - y). Saves y."""

    replayable = True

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
def hyperbolic(x: Tensor) -> Tensor:
    return torch.tanh(x)


@pointwise
def hyperbolic_backward(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y * y)


class TanhFunction(Function):
    """y = tanh(x), and dy/dx = 1 - y^2. Saves y."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y = hyperbolic(x, out=destination(ctx))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return hyperbolic_backward(dy, y)


@twin(F.tanh)
def tanh(input: Tensor) -> Tensor:
    return apply(TanhFunction, input)


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return tanh(input)


@pointwise
def soft_sign(x: Tensor) -> Tensor:
    return x / (1 + torch.abs(x))


@pointwise
def soft_sign_backward(dy: Tensor, x: Tensor) -> Tensor:
    return dy / (1 + torch.abs(x)) / (1 + torch.abs(x))


class SoftsignFunction(Function):
    """y = x / (1 + |x|), and dy/dx = 1 / (1 + |x|)^2. Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return soft_sign(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return soft_sign_backward(dy, x)


@twin(F.softsign)
def softsign(input: Tensor) -> Tensor:
    return apply(SoftsignFunction, input)


class Softsign(nn.Softsign):
    def forward(self, input: Tensor) -> Tensor:
        return softsign(input)


@pointwise
def log_logistic(x: Tensor) -> Tensor:
    """exp is kept below 1."""
    return torch.where(x < 0, x, 0.0) - torch.log1p(torch.exp(torch.where(x < 0, x, -x)))


@pointwise
def log_logistic_backward(dy: Tensor, x: Tensor) -> Tensor:
    return dy * torch.sigmoid(-x)


class LogSigmoidFunction(Function):
    """y = log(sigmoid(x)), and dy/dx = sigmoid(-x). Saves x."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return log_logistic(x, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return log_logistic_backward(dy, x)


@twin(F.logsigmoid)
def logsigmoid(input: Tensor) -> Tensor:
    return apply(LogSigmoidFunction, input.contiguous() if input.is_cpu else input)  # PyTorch's strides


class LogSigmoid(nn.LogSigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return logsigmoid(input)

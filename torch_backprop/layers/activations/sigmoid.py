"""S-shaped activations. Each acts on one element alone, so its Jacobian is diagonal and dx = dy f'(x)."""

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, pointwise


@pointwise
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + torch.exp(-x))


@pointwise
def sigmoid_backward(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y) * y


class SigmoidFunction(Function):
    """y = 1 / (1 + exp(-x)), and dy/dx = y (1 - y). Saves y."""

    family = "sigmoid"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y = sigmoid(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return sigmoid_backward(dy, y)


@pointwise
def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


@pointwise
def tanh_backward(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y * y)


class TanhFunction(Function):
    """y = tanh(x), and dy/dx = 1 - y^2. Saves y."""

    family = "tanh"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y = tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return tanh_backward(dy, y)


@pointwise
def softsign(x: Tensor) -> Tensor:
    return x / (1 + torch.abs(x))


@pointwise
def softsign_backward(dy: Tensor, x: Tensor) -> Tensor:
    return dy / (1 + torch.abs(x)) / (1 + torch.abs(x))


class SoftsignFunction(Function):
    """y = x / (1 + |x|), and dy/dx = 1 / (1 + |x|)^2. Saves x."""

    family = "softsign"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return softsign(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return softsign_backward(dy, x)


@pointwise
def log_sigmoid(x: Tensor) -> Tensor:
    """exp is kept below 1."""
    return torch.where(x < 0, x, 0.0) - torch.log1p(torch.exp(torch.where(x < 0, x, -x)))


@pointwise
def log_sigmoid_backward(dy: Tensor, x: Tensor) -> Tensor:
    return dy * torch.sigmoid(-x)


class LogSigmoidFunction(Function):
    """y = log(sigmoid(x)), and dy/dx = sigmoid(-x). Saves x."""

    family = "logsigmoid"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return log_sigmoid(x)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return log_sigmoid_backward(dy, x)

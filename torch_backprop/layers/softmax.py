"""Activations that normalise along one dimension, so that every output depends on every input there."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, twin, widen
from torch_backprop.kernels import accelerated
from torch_backprop.layers.arguments import is_dim


def shifted(x: Tensor, dim: int) -> Tensor:
    """The shift cancels in softmax, and keeps exp finite."""
    return widen(x) - x.detach().amax(dim, keepdim=True)


@accelerated
def probabilities(x: Tensor, dim: int) -> Tensor:
    e = shifted(x, dim).exp()
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)


@accelerated
def softmax_backward(dy: Tensor, y: Tensor, dim: int) -> Tensor:
    return y * (dy - (widen(dy) * y).sum(dim, keepdim=True))


class SoftmaxFunction(Function):
    """y = exp(x) / sum(exp(x)) along `dim`.

    dy_i/dx_j = y_i (delta_ij - y_j), so dx = y (dy - sum(dy y)): multiplying by that Jacobian never needs it built.
    Saves y.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, dim: int) -> Tensor:
        y = probabilities(x.contiguous(), dim)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return softmax_backward(dy, y, ctx.dim), None


@accelerated
def log_probabilities(x: Tensor, dim: int) -> Tensor:
    low = shifted(x, dim)
    return (low - low.exp().sum(dim, keepdim=True).log()).to(x.dtype)


@accelerated
def log_softmax_backward(dy: Tensor, y: Tensor, dim: int) -> Tensor:
    return dy - widen(y).exp() * widen(dy).sum(dim, keepdim=True)


class LogSoftmaxFunction(Function):
    """y = x - log(sum(exp(x))) along `dim`. dy_i/dx_j = delta_ij - exp(y_j), so dx = dy - exp(y) sum(dy). Saves y."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, dim: int) -> Tensor:
        y = log_probabilities(x.contiguous(), dim)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return log_softmax_backward(dy, y, ctx.dim), None


def _along_dim(op: type[Function], stock: Callable[..., Tensor], negated: bool = False) -> Callable[..., Tensor]:
    def functional(
        input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
    ) -> Tensor:
        if dim is None:
            message = f"Implicit dimension choice for {stock.__name__} has been deprecated. Pass dim=X."
            warnings.warn(message, stacklevel=_stacklevel)
            dim = 0 if input.dim() in (0, 1, 3) else 1
        if not is_dim(dim, input) or not (dtype is None or dtype.is_floating_point):
            return NotImplemented
        x = -input if negated else input
        return apply(op, x if dtype is None else x.to(dtype), dim % max(input.dim(), 1))

    return twin(stock, Autocast.FLOAT32_OFF_CPU)(functional)


softmax, log_softmax = _along_dim(SoftmaxFunction, F.softmax), _along_dim(LogSoftmaxFunction, F.log_softmax)
softmin = _along_dim(SoftmaxFunction, F.softmin, negated=True)


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, _stacklevel=6)


class LogSoftmax(nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, _stacklevel=6)


class Softmin(nn.Softmin):
    def forward(self, input: Tensor) -> Tensor:
        return softmin(input, self.dim, _stacklevel=6)

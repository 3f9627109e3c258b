"""Activations that normalise along one dimension, so that every output depends on every input there."""

from torch import Tensor

from torch_backprop.core import Context, Function, formula, widen


def minus_max(x: Tensor, dim: int) -> Tensor:
    """The shift cancels in softmax, and keeps exp finite."""
    return widen(x) - x.detach().amax(dim, keepdim=True)


@formula
def softmax(x: Tensor, dim: int) -> Tensor:
    e = minus_max(x, dim).exp()
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)


@formula
def softmax_backward(dy: Tensor, y: Tensor, dim: int) -> Tensor:
    return y * (dy - (widen(dy) * y).sum(dim, keepdim=True))


class SoftmaxFunction(Function):
    """y = exp(x) / sum(exp(x)) along `dim`.

    dy_i/dx_j = y_i (delta_ij - y_j), so dx = y (dy - sum(dy y)): multiplying by that Jacobian never needs it built.
    Saves y.
    """

    family = "softmax"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, dim: int) -> Tensor:
        y = softmax(x.contiguous(), dim)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return softmax_backward(dy, y, ctx.dim), None


@formula
def log_softmax(x: Tensor, dim: int) -> Tensor:
    low = minus_max(x, dim)
    return (low - low.exp().sum(dim, keepdim=True).log()).to(x.dtype)


@formula
def log_softmax_backward(dy: Tensor, y: Tensor, dim: int) -> Tensor:
    return dy - widen(y).exp() * widen(dy).sum(dim, keepdim=True)


class LogSoftmaxFunction(Function):
    """y = x - log(sum(exp(x))) along `dim`. dy_i/dx_j = delta_ij - exp(y_j), so dx = dy - exp(y) sum(dy). Saves y."""

    family = "logsoftmax"
    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, dim: int) -> Tensor:
        y = log_softmax(x.contiguous(), dim)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return log_softmax_backward(dy, y, ctx.dim), None

"""Attention and recurrent layers: FlashAttention, cuDNN, or whatever else PyTorch picks, in the user's precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_backprop.core import private
from torch_backprop.core.function import Kept
from torch_backprop.core.twins import autocasting
from torch_backprop.kernels.aten.fused.graphs import Call, through_graph
from torch_backprop.kernels.stand_ins import stands_in
from torch_backprop.layers.attention import AttentionFunction, Options
from torch_backprop.layers.recurrent import cells
from torch_backprop.layers.recurrent.stack import RecurrentFunction, Stack, States, Weights
from torch_backprop.layers.recurrent.through_time import Direction

_CELLS = cells.LSTMCell, cells.GRUCell, cells.TanhCell, cells.ReLUCell


@stands_in(AttentionFunction, reaches=(Options,))
def attention(own: Callable[..., Any], q: Tensor, k: Any, v: Any, mask: Any, **options: Any) -> Tensor:
    if not (isinstance(k, Tensor) and isinstance(v, Tensor) and (mask is None or isinstance(mask, Tensor))):
        return NotImplemented
    p, ways = options["dropout_p"], AttentionFunction.kept_by_stock
    kept = (
        ways(q, k, v, mask, None, None, Options((), 1.0, dropout=p)) if ways and min(k.dim(), v.dim(), q.dim()) else ()
    )
    stock = functools.partial(F.scaled_dot_product_attention, **options)
    call = Call(stock, None if p else functools.partial(own, **options), kept=tuple(map(_lazily, kept)))
    return through_graph(AttentionFunction, call, q, k, v, mask)


def _lazily(kept: Kept) -> Kept:
    """PyTorch's op has made its own copy, so ours would serve only a second derivative."""
    return Kept.LARGE_COPY if kept is Kept.COPY else kept


def dropout_of(args: tuple[Any, ...]) -> float:
    """Given the arguments after the input of a function such as `torch.lstm`. A cell has none."""
    if len(args) != 8:
        return 0.0
    layers, p, training = args[3:6] if isinstance(args[2], bool) else args[4:7]
    return p if training and layers > 1 else 0.0


@stands_in(RecurrentFunction, reaches=(Stack, States, Weights, Direction, *_CELLS))
def recurrent(own: Callable[..., Any], x: Tensor, stock: Callable[..., Any], *args: Any) -> Any:
    """Autocast is still on. PyTorch casts all of cuDNN's weights at once, into the one buffer that it wants."""
    tensors, template = private.tensor_leaves(args), private.map_tensors(lambda _: ..., args)
    for_inference = len(args) == 8 and x.is_cuda and not args[5 if isinstance(args[2], bool) else 6]

    def filled(function: Callable[..., Any], *before: Any) -> Callable[..., Any]:
        def call(x: Tensor, *tensors: Tensor) -> Any:
            rest = iter(tensors)
            return function(x, *before, *private.map_tensors(lambda _: next(rest), template, type(...)))

        return call

    if for_inference and torch.is_grad_enabled() and any(each.requires_grad for each in (x, *tensors)):
        return NotImplemented  # cuDNN has no backward pass in eval mode, and our formula has
    is_plain = not (dropout_of(args) or autocasting(x))
    call = Call(filled(stock), filled(own, stock) if is_plain else None, kept=(Kept.VIEW,))
    return through_graph(RecurrentFunction, call, x, *tensors)

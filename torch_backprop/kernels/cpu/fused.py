"""PyTorch's fused attention and recurrent layers, on processors where their library outruns our product kernel.

Dropout stays ours, so that a seed draws the same masks on every processor.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.twins import autocasting
from torch_backprop.kernels import WITH_BFLOAT16, calibration
from torch_backprop.kernels.aten.fused import sequences
from torch_backprop.kernels.cpu import attention, recurrent
from torch_backprop.kernels.cpu.runtime import choosing
from torch_backprop.kernels.stand_ins import stands_in
from torch_backprop.layers.attention import AttentionFunction
from torch_backprop.layers.recurrent.stack import RecurrentFunction


def _ours_wins(name: str, own: Any, fused: Any, example: Callable[[], tuple[Any, ...]], **options: Any) -> bool:
    def prepare() -> Any:
        args = example()
        return [calibration.both_passes(each, args, options) for each in (own, functools.partial(fused, own))]

    return choosing.ours_wins(name, choosing.EVEN, prepare)


@stands_in(AttentionFunction, "cpu")
def fused_attention(own: Any, q: Tensor, k: Any, v: Any, mask: Any, **options: Any) -> Tensor:
    """Only for the calls that PyTorch has a fused kernel for. For the others it holds all the weights."""
    alike = all(type(x) is Tensor and x.dim() == 4 and x.stride(3) == 1 and x.numel() for x in (q, k, v))
    if not (alike and k.shape == v.shape and len(q) == len(k) and q.dtype in WITH_BFLOAT16) or options["dropout_p"]:
        return NotImplemented
    if mask is not None and not (type(mask) is Tensor and mask.dim() in (2, 4) and not mask.requires_grad):
        return NotImplemented
    causal = bool(options["is_causal"] or (mask is not None and mask.shape[-2] > 1))  # as such masks mostly are
    make, plain = attention.typical(k), options | {"is_causal": causal, "scale": None, "enable_gqa": False}

    def example() -> tuple[Any, ...]:
        return *[make().requires_grad_() for _ in range(3)], None

    if _ours_wins(f"attention {make.args} {q.dtype} {causal=}", own, sequences.attention, example, **plain):
        return NotImplemented
    return sequences.attention(own, q, k, v, mask, **options)


@stands_in(RecurrentFunction, "cpu")
def fused_recurrent(own: Any, x: Tensor, stock: Any, *args: Any) -> Any:
    is_padded = len(args) == 8 and isinstance(args[2], bool) and x.dim() == 3
    if not is_padded or x.dtype is not torch.float32 or autocasting(x) or sequences.dropout_of(args):
        return NotImplemented
    (rows, hidden), is_lstm = args[1][1].shape, stock is torch.lstm
    if is_lstm and rows != 4 * hidden:  # a projection
        return NotImplemented
    gates, (steps, batch, hidden) = rows // hidden, recurrent.typical(x.shape[0 if args[-1] else 1], hidden)

    def example() -> tuple[Any, ...]:
        state, shapes = choosing.noise(1, batch, hidden), [(gates * hidden, hidden)] * 2 + [(gates * hidden,)] * 2
        weights = [(choosing.noise(*shape) / hidden).requires_grad_() for shape in shapes]
        options = True, 1, 0.0, True, False, False  # biases, layers, dropout, train, bidirectional, batch_first
        return choosing.noise(steps, batch, hidden), stock, (state, state) if is_lstm else state, weights, *options

    if _ours_wins(f"{stock.__name__} {batch} {hidden}", own, sequences.recurrent, example):
        return NotImplemented
    return sequences.recurrent(own, x, stock, *args)

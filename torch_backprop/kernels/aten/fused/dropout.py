"""Dropout from the device's own generator. Our hash would be a dozen launches on 64-bit integers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, apply, pointwise
from torch_backprop.core.private import aten
from torch_backprop.kernels import ACCELERATOR, implements
from torch_backprop.kernels.stand_ins import named_after, stands_in
from torch_backprop.layers.dropout import DropoutFunction, apply_mask, survivor_scale


@dataclass
class Draw:
    """The first run leaves its mask here, for a replay."""

    kept: Tensor | None = None


@named_after(DropoutFunction)
class Dropout(Function):
    replayable = overwrites = repeats_its_noise = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, p: float, draw: Draw) -> Tensor:
        ctx.scale = survivor_scale(p)
        if draw.kept is not None:
            return aten("native_dropout_backward")(x, draw.kept, ctx.scale)
        y, draw.kept = torch.native_dropout(x, p, True)
        ctx.save_for_backward(draw.kept)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return aten("native_dropout_backward")(dy, *ctx.saved_tensors, ctx.scale), None, None


@stands_in(DropoutFunction)
def dropout(own: Any, x: Tensor, p: float, inplace: bool = False) -> Tensor:
    return apply(Dropout, x, p, Draw(), inplace=inplace) if p < 1 else NotImplemented


@implements(apply_mask, device=ACCELERATOR)
def masked(_: pointwise, reduction: Any, x: Tensor, kept: Any, scale: float) -> Tensor:
    if reduction or not isinstance(kept, Tensor):
        return NotImplemented
    return aten("native_dropout_backward")(x, kept, scale) if kept.dtype is torch.bool else x * (kept * scale)

"""Dropout, of single elements or of whole channels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, destination, save_packed, saved_packed, twin
from torch_backprop.kernels import Positions, pointwise
from torch_backprop.layers.noise import LOW_32_BITS, new_key, scrambled


@pointwise
def is_kept(position: Tensor, key1: Tensor, key2: Tensor, threshold: int) -> Tensor:
    return scrambled(position, key1, key2) >= threshold


def drop_threshold(p: float) -> int:
    return min(round(p * (1 << 32)), LOW_32_BITS)


def keep_mask(x: Tensor, key1: Tensor, key2: Tensor, p: float) -> Any:
    return is_kept(Positions(x), key1, key2, drop_threshold(p))


def survivor_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@pointwise
def masked(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    return x * kept * scale


class DropoutFunction(Function):
    """y = x / (1 - p) with probability 1 - p, and 0 otherwise, so that y is x on average.

    Given the mask this is linear and diagonal, so dy goes through the same mask. Saves one bit an element.
    """

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, key1: Tensor, key2: Tensor, p: float) -> Tensor:
        kept = keep_mask(x, key1, key2, p)
        save_packed(ctx, kept)
        ctx.scale = survivor_scale(p)
        return masked(x, kept, ctx.scale, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return masked(dy, saved_packed(ctx), ctx.scale), None, None, None


@twin(F.dropout)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not 0 <= p <= 1:
        return NotImplemented
    if not training or p == 0:
        return input
    return apply(DropoutFunction, input, *new_key(input.device), float(p), inplace=inplace)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


@pointwise
def kept_as_number(position: Tensor, key1: Tensor, key2: Tensor, threshold: int) -> Tensor:
    return torch.where(scrambled(position, key1, key2) >= threshold, 1.0, 0.0)


class ChannelDropoutFunction(Function):
    """Dropout with one draw for each channel, which the last `pixel_dims` dimensions share. Saves that small mask."""

    replayable = overwrites = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, key1: Tensor, key2: Tensor, p: float, pixel_dims: int) -> Tensor:
        channels = x.new_empty((*x.shape[: x.dim() - pixel_dims], *[1] * pixel_dims))
        kept = kept_as_number(Positions(channels), key1, key2, drop_threshold(p))
        ctx.save_for_backward(kept)
        ctx.scale = survivor_scale(p)
        return masked(x, kept, ctx.scale, out=destination(ctx))

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (kept,) = ctx.saved_tensors
        return masked(dy, kept, ctx.scale), None, None, None, None


def _channel_dropout(dims: int, stock: Any) -> Any:
    def functional(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        unbatched = input.dim() == dims + 1 and dims != 2  # PyTorch reads that one as a batch of lines, and warns
        if not (0 <= p <= 1 and (input.dim() == dims + 2 or unbatched)):
            return NotImplemented
        if not training or p == 0:
            return input
        return apply(ChannelDropoutFunction, input, *new_key(input.device), float(p), dims, inplace=inplace)

    return twin(stock)(functional)


dropout1d = _channel_dropout(1, F.dropout1d)
dropout2d = _channel_dropout(2, F.dropout2d)
dropout3d = _channel_dropout(3, F.dropout3d)


class Dropout1d(nn.Dropout1d):
    def forward(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(nn.Dropout2d):
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(nn.Dropout3d):
    def forward(self, input: Tensor) -> Tensor:
        return dropout3d(input, self.p, self.training, self.inplace)

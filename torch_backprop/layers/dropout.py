"""Dropout. The mask is a hash of a key and each element's position, so the same key always gives the same mask."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Context, Function, apply, destination, save_packed, saved_packed, twin
from torch_backprop.kernels import Positions, pointwise, predicate

LOW_32_BITS = 0xFFFFFFFF


def new_key(device: torch.device) -> tuple[Tensor, ...]:
    """Drawn from PyTorch's generator, so masks follow `torch.manual_seed` and survive checkpointing."""
    return torch.randint(1 << 32, (2,), device=device).unbind()


@predicate
def is_kept(position: Tensor, key1: Tensor, key2: Tensor, threshold: int) -> Tensor:
    """Shifts, multiplications and the keys scramble the position into a uniform 32-bit number."""
    noise = (position * 0x61C88647 + key1) & LOW_32_BITS
    noise = ((noise ^ (noise >> 16)) * 0x21F0AAAD + key2) & LOW_32_BITS
    noise = ((noise ^ (noise >> 15)) * 0x735A2D97) & LOW_32_BITS
    return noise >= threshold


def keep_mask(x: Tensor, key1: Tensor, key2: Tensor, p: float) -> Tensor:
    return is_kept(Positions(x), key1, key2, min(round(p * (1 << 32)), LOW_32_BITS))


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

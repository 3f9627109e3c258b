"""Padding. `amounts` runs from the last dimension backwards, as (before, after) pairs, and a negative amount crops."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_backprop.core import Context, Function, apply, memory_format, twin
from torch_backprop.layers.arguments import is_integer


def padded_dims(amounts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return ((-1 - pair, amounts[2 * pair], amounts[2 * pair + 1]) for pair in range(len(amounts) // 2))


def sources(size: int, before: int, after: int, mode: str, device: torch.device) -> Tensor:
    """Which cell of the input each cell of the output copies."""
    cells, last = torch.arange(-before, size + after, device=device), size - 1
    if mode == "reflect":
        return last - (last - cells.abs()).abs()
    return cells.clamp(0, last) if mode == "replicate" else cells % size


class ConstantPadFunction(Function):
    """y is x with a border of `value`. The border depends on nothing, so dx is dy without it. Saves nothing."""

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, amounts: tuple[int, ...], value: float) -> Tensor:
        ctx.amounts = amounts
        return torch.constant_pad_nd(x, amounts, value)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        return torch.constant_pad_nd(dy, [-amount for amount in ctx.amounts]), None, None


class CopyPadFunction(Function):
    """y is x with a border copied from x, by reflection, replication or wrapping round.

    The adjoint of a copy is a sum: each cell of dx adds up dy over all the copies of that cell. Saves only the shape.
    """

    replayable = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, amounts: tuple[int, ...], mode: str) -> Tensor:
        ctx.shape, ctx.amounts, ctx.mode = x.shape, amounts, mode
        form = memory_format(x) if x.is_cpu and mode != "circular" and len(amounts) == 2 * x.dim() - 4 else None
        for dim, before, after in padded_dims(amounts):
            x = x.index_select(dim, sources(x.shape[dim], before, after, mode, x.device))
        return x if form in (None, torch.contiguous_format) else x.clone(memory_format=form)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        for dim, before, after in padded_dims(ctx.amounts):
            shape = list(dy.shape)
            shape[dim] = ctx.shape[dim]
            dy = dy.new_zeros(shape).index_add(dim, sources(shape[dim], before, after, ctx.mode, dy.device), dy)
        return dy, None, None


@twin(F.pad)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if not (isinstance(pad, (tuple, list)) and all(is_integer(amount) for amount in pad)):
        return NotImplemented
    if len(pad) % 2 or not 0 < len(pad) <= 2 * input.dim():
        return NotImplemented
    if mode == "constant":
        fill = 0 if value is None else value
        return apply(ConstantPadFunction, input, tuple(pad), fill) if isinstance(fill, (int, float)) else NotImplemented
    if mode not in ("reflect", "replicate", "circular") or value or len(pad) > 6 or min(pad) < 0:
        return NotImplemented
    if input.dim() - len(pad) // 2 not in (1, 2):
        return NotImplemented
    room = {"reflect": -1, "circular": 0}.get(mode)
    if room is not None and any(max(sides) > input.shape[dim] + room for dim, *sides in padded_dims(pad)):
        return NotImplemented
    return apply(CopyPadFunction, input, tuple(pad), mode)

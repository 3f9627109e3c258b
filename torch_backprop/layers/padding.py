"""Padding. `amounts` runs from the last dimension backwards, as (before, after) pairs, and a negative amount crops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import Autocast, Context, Function, apply, memory_format, private, twin, with_autocast
from torch_backprop.layers.arguments import is_integer
from torch_backprop.layers.resampling import ResampleFunction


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


class Border(NamedTuple):
    """Which cell of the input each cell of the output copies, along one dimension."""

    size: int
    before: int
    after: int
    mode: str
    taps: int = 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.before + self.size + self.after

    def kept(self) -> int:
        return min(self.before, 0) + self.size + min(self.after, 0)

    def fits(self) -> bool:
        widest = max(self.before, self.after)
        return (
            self.kept() > 0
            and {"reflect": widest < self.size, "replicate": True, "circular": widest <= self.kept()}[self.mode]
        )

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        cells, last = outputs[:, None] - self.before, self.size - 1
        if self.mode == "reflect":
            cells = last - (last - cells.abs()).abs()
        elif self.mode == "replicate":
            cells = cells.clamp(0, last)
        else:  # what is left after cropping wraps round
            first = max(-self.before, 0)
            cells = first + (cells - first) % self.kept()
        return cells, torch.ones_like(cells, dtype=dtype)


class CopyPadFunction(ResampleFunction):
    """y is x with a border copied from x, by reflection, replication or wrapping round.

    The adjoint of a copy is a sum: each cell of dx adds up dy over all the copies of that cell. Saves only shapes.
    """

    replayable = True


def _copy_pad(x: Tensor, borders: tuple[Border, ...]) -> Tensor:
    if x.dim() == len(borders) + 1:
        y = _copy_pad(x.contiguous().unsqueeze(0), borders).squeeze(0)
        keeps_format = x.is_cpu and borders[0].mode != "circular"  # PyTorch takes a lone volume for a batch of images
        return y.contiguous(memory_format=memory_format(x)) if keeps_format and x.dim() == 4 else y
    form = memory_format(x) if x.is_cpu and borders[0].mode != "circular" else torch.contiguous_format
    return apply(CopyPadFunction, x, borders, form)


@twin(F.pad, autocast=None)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if not (isinstance(pad, (tuple, list)) and all(is_integer(amount) for amount in pad)):
        return NotImplemented
    dims = len(pad) // 2
    if len(pad) % 2 or not 0 < dims <= input.dim():
        return NotImplemented
    if mode == "constant":
        fill = 0 if value is None else value
        return with_autocast(Autocast.KEEP, apply, input, ConstantPadFunction, input, tuple(pad), fill)
    if mode not in ("reflect", "replicate", "circular") or value or dims > 3 or input.dim() - dims not in (1, 2):
        return NotImplemented
    borders = tuple(
        [Border(input.shape[-1 - dim], pad[2 * dim], pad[2 * dim + 1], mode) for dim in reversed(range(dims))]
    )
    if not all(border.fits() for border in borders):
        return NotImplemented
    return with_autocast(
        Autocast.KEEP if mode == "circular" or (mode, dims) == ("reflect", 3) else Autocast.FLOAT32_ON_CPU,
        _copy_pad,
        input,
        input,
        borders,
    )


class ConstantPad1d(nn.ConstantPad1d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class ConstantPad2d(nn.ConstantPad2d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class ConstantPad3d(nn.ConstantPad3d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class ZeroPad1d(nn.ZeroPad1d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class ZeroPad2d(nn.ZeroPad2d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class ZeroPad3d(nn.ZeroPad3d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class ReflectionPad1d(nn.ReflectionPad1d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "reflect")


class ReflectionPad2d(nn.ReflectionPad2d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "reflect")


class ReflectionPad3d(nn.ReflectionPad3d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "reflect")


class ReplicationPad1d(nn.ReplicationPad1d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "replicate")


class ReplicationPad2d(nn.ReplicationPad2d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "replicate")


class ReplicationPad3d(nn.ReplicationPad3d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "replicate")


class CircularPad1d(nn.CircularPad1d):
    def forward(self, input: Tensor) -> Tensor:
        private.check_input_dim(self, input)
        return pad(input, self.padding, "circular")


class CircularPad2d(nn.CircularPad2d):
    def forward(self, input: Tensor) -> Tensor:
        private.check_input_dim(self, input)
        return pad(input, self.padding, "circular")


class CircularPad3d(nn.CircularPad3d):
    def forward(self, input: Tensor) -> Tensor:
        private.check_input_dim(self, input)
        return pad(input, self.padding, "circular")

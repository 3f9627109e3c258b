"""Copying a tensor into another order of its dimensions, where the innermost are too short for PyTorch's copy."""

import math

import torch
from torch import Tensor

from torch_backprop.core.layout import ordered_layout
from torch_backprop.kernels import WITH_BFLOAT16, implements
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.launch import Kernel, parts_for, share
from torch_backprop.kernels.cpu.runtime.recording import recorded, table
from torch_backprop.kernels.cpu.runtime.simd import Array
from torch_backprop.layers.resampling import pixel_shuffle as formulas

_RUN = 256  # the fewest elements in a run, so that its table of starts stays small


@Kernel
def _gather(part: int, parts: int, x: Array, starts: Array, places: Array, y: Array) -> None:
    for run in range(*share(len(starts), part, parts)):
        source, target = x[starts[run] :], y[run * len(places) :]
        for at in range(len(places)):
            target[at] = source[places[at] & 0x7FFFFFFF]  # a sign would cost a test for each element


def _offsets(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for dim in dims:
        offsets = offsets[..., None] + torch.arange(x.shape[dim], device="cpu") * x.stride(dim)
    return offsets.flatten()


@implements(formulas.permuted_copy, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 15)
@recorded
def permuted_copy(x: Tensor, order: tuple[int, ...]) -> Tensor:
    inner = (place for place in reversed(range(x.dim())) if math.prod(x.shape[dim] for dim in order[place:]) >= _RUN)
    cut = next(inner, 0)
    places, y = _offsets(x, order[cut:]), allocation.empty(ordered_layout(x.shape, order), x.dtype)
    if places.max() >= 1 << 31:
        return NotImplemented
    starts = table(_offsets(x, order[:cut]))
    _gather(parts_for(len(starts), x.numel()), x, starts, table(places.int()), y)
    return y

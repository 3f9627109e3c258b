"""bfloat16 products in float32, a block at a time, on processors where the library only emulates that type."""

import functools

import torch
from torch import Tensor

from torch_backprop.core import widen
from torch_backprop.kernels import calibration, implements
from torch_backprop.kernels.cpu.matmul import zero_rows  # noqa: F401 (its kernel is tried before these)
from torch_backprop.kernels.cpu.runtime import allocation, choosing
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers.linear import product, stacked_product

BFLOAT16 = (torch.bfloat16,)
ELEMENTS = 1 << 21  # in a block's largest copy


def _in_blocks(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Along the longest side."""
    sizes = *a.shape, b.shape[1]
    _, middle, longest = sorted(sizes)
    side, step = sizes.index(longest), max(ELEMENTS // middle, 256)
    blocks = [slice(start, start + step) for start in range(0, longest, step)]
    c = allocation.dense(sizes[0], sizes[2], dtype=a.dtype)
    if side == 1:
        shares = (product(a[:, at].float(), b[at].float(), None if at.start else widen(bias)) for at in blocks)
        return c.copy_(functools.reduce(Tensor.add_, shares))
    whole = (a if side else b).float()
    for at in blocks:
        if side:
            c[:, at] = product(whole, b[:, at].float(), None if bias is None else bias[at].float())
        else:
            c[at] = product(a[at].float(), whole, widen(bias))
    return c


def _decline_unless_faster() -> None:
    def prepare() -> calibration.Contenders:
        a, b = (choosing.noise(rows, 256, dtype=torch.bfloat16) for rows in (choosing.scaled(256), 256))
        return lambda: _in_blocks(a, b.T), lambda: a @ b.T

    if not choosing.ours_wins("bfloat16 product in float32", choosing.CLEARLY, prepare):
        raise Unsuitable


@implements(product, device="cpu", dtypes=BFLOAT16, least=1 << 10)
def widened_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    _decline_unless_faster()
    return _in_blocks(a, b, bias)


@implements(stacked_product, device="cpu", dtypes=BFLOAT16, least=1 << 10)
def widened_stack(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[:-2] != b.shape[:-2] or a.dim() < 3:
        raise Unsuitable
    _decline_unless_faster()
    c = allocation.dense(*a.shape[:-1], b.shape[-1], dtype=a.dtype)
    step = max(ELEMENTS * len(c) // max(a.numel(), b.numel(), c.numel()), 1)
    for left, right, out in zip(a.split(step), b.split(step), c.split(step), strict=True):
        out.copy_(left.float() @ right.float())
    return c

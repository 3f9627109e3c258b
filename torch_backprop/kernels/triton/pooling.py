"""Max pooling of images, which saves a byte for each window where PyTorch keeps its input and a 64-bit index.

In either layout the elements are numbered as (outer, row, column, inner), where `inner` is the channel if that is last.
"""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from torch_backprop.core.layout import layout_in, memory_format
from torch_backprop.kernels import implements
from torch_backprop.kernels.triton import trials
from torch_backprop.kernels.triton.launch import DTYPES, MOST, blocks, conforming, kernel
from torch_backprop.layers.pooling import maximum as formulas
from torch_backprop.layers.pooling.windows import Windows, sliding, windows_of

_BLOCK = 512


@kernel("")
def max_pool_forward(
    x: tl.tensor,
    y: tl.tensor,
    offsets: tl.tensor,
    count: int,
    inner: int,
    height: int,
    rows: int,
    tall: int,
    down: int,
    above: int,
    width: int,
    columns: int,
    wide: int,
    across: int,
    before: int,
    BLOCK: tl.constexpr,
) -> None:
    """For each axis: its size, the number of windows, their taps, their stride, and the padding."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    window = at // inner
    top = window // columns % rows * down - above
    left = window % columns * across - before
    bottom = tl.minimum(top + tall, height)
    right = tl.minimum(left + wide, width)
    top = tl.maximum(top, 0)
    left = tl.maximum(left, 0)
    x += ((window // (columns * rows) * height + top) * width + left) * inner + at % inner
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    winner = tl.zeros((BLOCK,), tl.int32)
    reach = tl.minimum(wide, width)
    for i in range(tall):
        for j in range(reach):
            real = (at < count) & (top + i < bottom) & (left + j < right)
            value = tl.load(x + (i * width + j) * inner, real, 0).to(tl.float32)
            wins = real & ((value > best) | (value != value))
            best = tl.where(wins, value, best)
            winner = tl.where(wins, i * reach + j, winner)
    tl.store(y + at, best, at < count)
    tl.store(offsets + at, winner, at < count)


@kernel("")
def max_pool_backward(
    dy: tl.tensor,
    offsets: tl.tensor,
    dx: tl.tensor,
    count: int,
    inner: int,
    height: int,
    rows: int,
    tall: int,
    down: int,
    above: int,
    width: int,
    columns: int,
    wide: int,
    across: int,
    before: int,
    BLOCK: tl.constexpr,
) -> None:
    """Each cell collects from the windows that cover it, so no two programs add to one place."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cell = at // inner
    i = cell // width % height
    j = cell % width
    last_row = (i + above) // down
    last_column = (j + before) // across
    image = cell // (width * height) * rows
    total = tl.zeros((BLOCK,), tl.float32)
    for up in range(tl.cdiv(tall, down)):
        for back in range(tl.cdiv(wide, across)):
            row = last_row - up
            column = last_column - back
            top = row * down - above
            left = column * across - before
            real = (at < count) & (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
            real = real & (i < top + tall) & (j < left + wide)
            window = ((image + row) * columns + column) * inner + at % inner
            mine = (i - tl.maximum(top, 0)) * tl.minimum(wide, width) + j - tl.maximum(left, 0)
            won = real & (tl.load(offsets + window, real, 0).to(tl.int32) == mine)
            total += tl.load(dy + window, won, 0).to(tl.float32)
    tl.store(dx + at, total, at < count)


def _suits(x: Tensor, windows: Windows) -> Any:
    axes, largest = windows.axes, x.shape[0] * x.shape[1] * max(math.prod(windows.sizes), math.prod(windows.counts))
    fits = len(axes) == 2 and windows.offset_dtype is torch.uint8 and largest <= MOST
    return fits and all(axis.stride and axis.dilation == 1 for axis in axes) and tuple([axis[2:4] for axis in axes])


def _launch(run: Any, tensors: tuple[Tensor, ...], windows: Windows, form: torch.memory_format) -> None:
    count, inner = tensors[2].numel(), 1 if form == torch.contiguous_format else tensors[0].shape[1]
    numbers = [number for axis in windows.axes for number in axis[:5]]
    run((blocks(count, _BLOCK),), *tensors, count, inner, *numbers, BLOCK=_BLOCK)


def _forward(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    layout = layout_in(form := memory_format(x), (*x.shape[:2], *windows.counts))
    y, offsets = x.new_empty_strided(*layout), x.new_empty_strided(*layout, dtype=torch.uint8)
    _launch(max_pool_forward, (conforming(x, layout_in(form, x.shape)), y, offsets), windows, form)
    return y, offsets


def _backward(dy: Tensor, offsets: Tensor, windows: Windows, form: torch.memory_format) -> Tensor:
    dx, layout = dy.new_empty_strided(*layout_in(form, (*dy.shape[:2], *windows.sizes))), layout_in(form, dy.shape)
    _launch(max_pool_backward, (conforming(dy, layout), conforming(offsets, layout), dx), windows, form)
    return dx


def _compare(like: Tensor) -> trials.Pairs:
    windows = windows_of([sliding(9, 3, 2, 1, 1, False), sliding(8, 2, 3, 0, 1, True)])
    x = trials.noise(like, 2, 5, 9, 8).contiguous(memory_format=torch.channels_last)
    y, offsets = _forward(x, windows)
    yield (y, offsets), formulas.max_pool.function(x, windows)
    given = offsets, windows, torch.contiguous_format
    yield _backward(y, *given), formulas.max_pool_backward.function(y.float(), *given)


def _checked(run: Any) -> Any:
    def checked(x: Tensor, *args: Any) -> Any:
        if not _suits(x, next(arg for arg in args if type(arg) is Windows)):
            return NotImplemented
        trials.check(_compare, x, lambda: _compare(x))
        return run(x, *args)

    return checked


implements(formulas.max_pool, device="cuda", dtypes=DTYPES, least=1 << 8)(_checked(_forward))
implements(formulas.max_pool_backward, device="cuda", dtypes=DTYPES, least=1 << 8)(_checked(_backward))
trials.challenges(formulas.MaxPoolFunction, _suits)(lambda own, x, windows: own(x, windows))

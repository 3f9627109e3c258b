"""Cross-entropy with one label for each row. Neither pass stores the probabilities, or a float32 copy of the logits."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from torch_backprop.core import Context, apply, differentiating, paths
from torch_backprop.core.function import run_forward
from torch_backprop.kernels.aten.fused.cross_entropy import SavesLogits, formula_gradient
from torch_backprop.kernels.stand_ins import named_after
from torch_backprop.kernels.triton import trials
from torch_backprop.kernels.triton.launch import MOST, kernel
from torch_backprop.kernels.triton.softmax import TRIAL_WIDTHS, peak_and_total, tiling
from torch_backprop.losses.classification import CrossEntropyFunction, Options, label_cross_entropy


@kernel("x", warps=8)
def cross_entropy_forward(
    x: tl.tensor,
    labels: tl.tensor,
    figures: tl.tensor,
    rows: int,
    width: int,
    ignore_index: int,
    smoothing: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """For each row, `figures` gets its loss, whether it counts, its peak, and the sum of exp(x - peak)."""
    width = width // VECTOR * VECTOR
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < rows
    x += row.to(tl.int64) * width
    peak, total = peak_and_total(x, real, width, ROWS, COLUMNS)
    label = tl.load(labels + row, real, 0)
    valid = real & (label >= 0) & (label < width)
    loss = tl.where(valid, peak - tl.load(x + label, valid, 0).to(tl.float32) + tl.log(total), float("nan"))
    if smoothing > 0:
        gaps = tl.zeros((ROWS, COLUMNS), tl.float32)
        for left in range(0, width, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            inside = real & (column < width)
            gaps += tl.where(inside, peak - tl.load(x + column, inside, 0).to(tl.float32), 0.0)
        loss = (1 - smoothing) * loss + smoothing * (tl.sum(gaps, 1)[:, None] / width + tl.log(total))
    counted = label != ignore_index
    tl.store(figures + row, tl.where(counted, loss, 0.0), real)
    tl.store(figures + rows + row, counted.to(tl.float32), real)
    tl.store(figures + 2 * rows + row, peak, real)
    tl.store(figures + 3 * rows + row, tl.where(valid | (label == ignore_index), total, float("nan")), real)


@kernel("x dx", warps=8)
def cross_entropy_backward(
    x: tl.tensor,
    labels: tl.tensor,
    figures: tl.tensor,
    dloss: tl.tensor,
    count: tl.tensor,
    dx: tl.tensor,
    rows: int,
    width: int,
    dloss_step: int,
    averaged: int,
    smoothing: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width = width // VECTOR * VECTOR
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < rows
    start = row.to(tl.int64) * width
    label = tl.load(labels + row, real, 0)
    peak = tl.load(figures + 2 * rows + row, real, 0)
    share = 1 / tl.load(figures + 3 * rows + row, real, 1)
    factor = tl.load(dloss + row * dloss_step, real, 0).to(tl.float32) / tl.where(averaged != 0, tl.load(count), 1.0)
    factor = tl.where(tl.load(figures + rows + row, real, 0) != 0, factor, 0.0)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = real & (column < width)
        p = tl.exp(tl.load(x + start + column, inside, 0).to(tl.float32) - peak) * share
        q = tl.where(column == label, 1 - smoothing, 0.0) + smoothing / width
        tl.store(dx + start + column, (p - q) * factor, inside)


@named_after(CrossEntropyFunction)
class CrossEntropy(SavesLogits):
    """A label out of range gives NaN. PyTorch's kernel stops the whole process."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, labels: Tensor, options: Options) -> Tensor:
        (rows, width), figures = x.shape, x.new_empty(4, len(x), dtype=torch.float32)
        grid, constants = tiling(rows, width)
        numbers = rows, width, options.ignore_index, float(options.smoothing)
        cross_entropy_forward(grid, x, labels.contiguous(), figures, *numbers, **constants)
        loss, count = figures[:2] if options.reduction == "none" else figures[:2].sum(1)
        ctx.save_for_backward(x, labels, figures, count)
        ctx.options = options
        return (loss / count).to(x.dtype) if options.reduction == "mean" else loss.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        (x, labels, figures, count), options = ctx.saved_tensors, ctx.options
        if differentiating() or not (paths.eager() and paths.plain(dloss)):
            return formula_gradient(dloss, x, labels, None, options), None, None
        (grid, constants), dx = tiling(*x.shape), x.new_empty(x.shape)
        tensors = x.contiguous(), labels.contiguous(), figures.contiguous(), dloss, count, dx
        numbers = *x.shape, dloss.stride(0) if dloss.dim() else 0, int(options.reduction == "mean")
        cross_entropy_backward(grid, *tensors, *numbers, float(options.smoothing), **constants)
        return dx, None, None


def _suits(x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Any:
    fits = x.dim() == 2 and x.is_contiguous() and max(4 * len(x), x.shape[1], abs(options.ignore_index)) <= MOST
    return fits and weight is None and paths.plain(labels) and ("smoothed" if options.smoothing else "plain")


def _compare(like: Tensor) -> trials.Pairs:
    for width, reduction in zip(TRIAL_WIDTHS, ("mean", "none", "sum", "mean"), strict=True):
        x, labels = trials.noise(like, 3, width), torch.tensor([width - 1, 2, 0], device=like.device)
        options = Options(2, 0.1 * (width % 2), reduction)
        loss, ctx = run_forward(CrossEntropy.forward, (x, labels, options))
        dloss = trials.noise(like, *loss.shape)
        want = label_cross_entropy.function(x.float(), labels, None, options)
        yield (loss, CrossEntropy.backward(ctx, dloss)[0]), (want, formula_gradient(dloss, x, labels, None, options))


@trials.challenges(CrossEntropyFunction, _suits)
def cross_entropy(own: Any, x: Tensor, labels: Tensor, weight: None, options: Options) -> Tensor:
    trials.check(CrossEntropy, x, lambda: trials.without_triton(list, _compare(x)))
    return apply(CrossEntropy, x, labels, options)

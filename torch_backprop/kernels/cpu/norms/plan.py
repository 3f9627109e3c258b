"""The statistics and the backward pass of the mean-and-variance norms.

Every norm sees x as (samples, rows, channels, length), and takes a statistic over the rows, the length, and `pooled`
neighbouring channels. With a length above 1 a thread takes whole statistics, which stay in its cache. Otherwise vectors
run along the channels, and threads share the rows.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.layout import layout_like
from torch_backprop.kernels import FLOAT32, WITH_BFLOAT16, Planner, implements
from torch_backprop.kernels.cpu.norms import loops
from torch_backprop.kernels.cpu.norms import statistics as statistics_loops
from torch_backprop.kernels.cpu.norms.loops import Rows, Shape
from torch_backprop.kernels.cpu.norms.statistics import Moving
from torch_backprop.kernels.cpu.pointwise import producers
from torch_backprop.kernels.cpu.pointwise.fusion import patiently
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.images import images
from torch_backprop.kernels.cpu.runtime.launch import parts_for
from torch_backprop.kernels.cpu.runtime.recording import Recorder, recorded
from torch_backprop.kernels.cpu.runtime.reduction import add_rows
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers import normalization as formulas
from torch_backprop.layers.normalization import Scheme
from torch_backprop.memory.deferred import Deferred


class _View(NamedTuple):
    shape: Shape
    x: Rows
    by_position: bool  # the weight varies along the length


def _view(x: Tensor, scheme: Scheme) -> _View | None:
    size = math.prod(x.shape[dim] for dim in scheme.dims)
    if not set(scheme.dims) <= set(scheme.shared):
        shape = Shape(x.numel() // size, 1, 1, size, 1, scheme.centred)
        return _View(shape, Rows(x, size), True) if x.is_contiguous() else None
    batch, samples = images(x), 1 if 0 in scheme.dims else len(x)
    if batch.pixel_step == 1 and batch.pixels > 1:
        shape = Shape(samples, len(x) // samples, batch.channels, batch.pixels, scheme.channels, True)
        return _View(shape, Rows(batch.data, batch.image_step), False)
    if size == 1 or not (batch.pixels == 1 or batch.image_step == batch.pixels * batch.pixel_step):
        return None
    rows = Rows(batch.data, batch.image_step // batch.pixels)
    return _View(Shape(samples, size, batch.channels, 1, scheme.channels, True), rows, False)


def _all_float32(*tensors: Tensor | None) -> bool:
    return all(each is None or (each.dtype is torch.float32 and each.is_contiguous()) for each in tensors)


def _or_empty(tensor: Tensor | None) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu") if tensor is None else tensor


def _threads(x: Tensor, items: int) -> int:
    return parts_for(items, x.numel(), grain=1 << 14)


def _column_totals(shape: Shape, threads: int) -> tuple[int, Tensor]:
    """Into how many pieces to cut a sample's rows, and space for two sums of each piece."""
    pieces = threads // math.gcd(threads, shape.samples)
    return pieces, allocation.dense(shape.samples * pieces, 2 * shape.channels, dtype=torch.float64)


@implements(formulas.statistics, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 7)
@functools.partial(recorded, writes=(2, 3))
def statistics(x: Tensor, scheme: Scheme, running_mean: Any, running_variance: Any, momentum: float) -> Any:
    view = _view(x, scheme)
    if view is None or not _all_float32(running_mean, running_variance):
        return NotImplemented
    shape, moving = view.shape, Moving(_or_empty(running_mean), _or_empty(running_variance), float(momentum))
    if running_mean is not None and shape.samples > 1:
        return NotImplemented
    mean, rstd = (
        allocation.dense(*[1 if dim in scheme.dims else n for dim, n in enumerate(x.shape)]) for _ in range(2)
    )
    results = mean, rstd, float(scheme.eps), moving
    if shape.length > 1 or view.by_position:
        statistics_loops.measure_runs(_threads(x, mean.numel() // shape.pooled), view.x, shape, *results)
    else:
        threads = _threads(x, shape.samples * shape.rows)
        pieces, totals = _column_totals(shape, threads)
        guesses = allocation.dense(len(totals), shape.channels)
        statistics_loops.sum_deviations(threads, view.x, shape, pieces, guesses, totals)
        statistics_loops.measure_columns(1, totals, pieces, guesses, shape, *results)
    return mean if scheme.centred else None, rstd


@implements(formulas.running_statistics, device="cpu", dtypes=FLOAT32, least=16)
@recorded
def running_statistics(mean: Tensor, variance: Tensor, shape: tuple[int, ...], eps: float) -> Any:
    if not _all_float32(mean, variance):
        return NotImplemented
    results = allocation.dense(*shape), allocation.dense(*shape)
    statistics_loops.recall(1, mean, variance, float(eps), *results)
    return results


def _backward(dy: Tensor, x: Any, weight: Any, mean: Any, rstd: Tensor, scheme: Scheme, needs: Any, *fused: Any) -> Any:
    """`fused` is dx, which is then not returned, and dy's producer or None."""
    if x is None or not needs[0] or dy.dtype is not x.dtype or not _all_float32(weight, mean, rstd):
        return NotImplemented
    view, other = _view(x, scheme), _view(dy, scheme)
    if view is not None and (other is None or other.shape != view.shape):
        other = _view(allocation.conforming(dy, layout_like(x)), scheme)
    if view is None or other is None or other.shape != view.shape:
        return NotImplemented
    if fused and (view.x.data is not x or (fused[1] is not None and other.x.data is not dy)):
        return NotImplemented
    dx, producer = fused or (allocation.empty(layout_like(view.x.data), x.dtype), None)
    shape, own, producer = view.shape, scheme.own_statistics, producers.or_none(producer)
    if not own and shape.samples > 1:  # the samples share their statistics
        return NotImplemented
    width = shape.length if view.by_position else shape.channels
    if view.by_position and 16 * width * _threads(x, shape.samples) > max(4 * x.nbytes, 1 << 20):
        return NotImplemented  # with so few rows, the threads' float64 sums would be most of the peak
    arguments = other.x, view.x, _or_empty(weight), _or_empty(mean), rstd, dx, shape

    if view.by_position:
        threads = _threads(x, shape.samples)
        totals = allocation.dense(threads, 2 * width + 8, dtype=torch.float64)  # threads share no cache line
        loops.differentiate_rows(threads, *arguments, totals, Scratch(2 * width), producer)
    elif shape.length > 1:
        totals = allocation.dense(shape.samples, 2 * width, dtype=torch.float64)
        loops.differentiate_runs(_threads(x, rstd.numel() // shape.pooled), *arguments, own, totals, producer)
    else:
        threads = _threads(x, shape.samples * shape.rows)
        (pieces, totals), means = _column_totals(shape, threads), allocation.dense(shape.samples, 2, width)
        loops.sum_gradients(threads, other.x, producer, view.x, mean, shape, pieces, totals)
        loops.average_columns(1, totals, pieces, arguments[2], rstd, shape, means)
        loops.differentiate_columns(threads, *arguments, own, means)

    sizes = [size for dim, size in enumerate(x.shape) if dim not in scheme.shared]
    gradients = allocation.dense(*sizes), allocation.dense(*sizes)
    if any(needs[1:]):
        add_rows(1, totals, totals.shape[1], 1, gradients)
    dweight, dbias = (each if wanted else None for each, wanted in zip(gradients, needs[1:], strict=True))
    return None if fused else dx, dweight, dbias


implements(formulas.normalize_backward, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 7)(recorded(_backward))


@implements(formulas.normalize_backward, device="cpu", dtypes=WITH_BFLOAT16, fuses=True)
@Planner
def fused_backward(dy: Deferred, x: Any, *_: Any) -> Any:
    """It computes dy as it goes, and writes dx over what dy is made from."""
    expression, recorder = dy.expression, Recorder(_backward, ())
    if not isinstance(x, Tensor):
        raise Unsuitable
    layout, dtype = layout_like(x), x.dtype
    if expression is not None and (expression.layout, expression.dtype) != (layout, dtype):
        raise Unsuitable
    allocate = allocation.allocator(*layout, dtype)

    def run(dy: Deferred, *others: Any) -> Any:
        dx = allocate() if (spare := dy.spare(layout, dtype)) is None else spare
        given, producer = (dy.operands[0], None) if expression is None else (dx, expression.producer(dy.operands))
        results = recorder(given.detach() if given is dx else given, *others, dx, producer)
        return results if results is NotImplemented else (dx, *results[1:])

    return patiently([dy], lambda: run)

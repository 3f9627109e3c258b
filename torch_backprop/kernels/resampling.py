"""Average pooling, interpolation and padding: weighted sums along one axis after another, 16 channels at a time."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.kernels import simd
from torch_backprop.kernels.images import (
    Images,
    clear,
    fresh,
    images,
    launch_on_panels,
    locate,
    my_panels,
    read_run,
    suits_panels,
    write_run,
)
from torch_backprop.kernels.recording import repeatable, table
from torch_backprop.kernels.runtime import Kernel, Scratch
from torch_backprop.kernels.simd import LANES, Array, device_function, load, store


class Pass(NamedTuple):
    """Maps a panel of (outer, size, inner) vectors to (outer, count, inner). A cell equal to `size` is padding."""

    outer: int
    size: int
    count: int  # type: ignore[assignment]
    inner: int
    taps: int
    start: int  # in the tables


@device_function
def _gather(step: Pass, cells: Array, weights: Array, source: Array, target: Array) -> None:
    for outer in range(step.outer):
        for line in range(step.count):
            first = step.start + line * step.taps
            for inner in range(step.inner):
                total = simd.splat(0.0)
                for entry in range(first, first + step.taps):
                    if cells[entry] < step.size:
                        at = (outer * step.size + cells[entry]) * step.inner + inner
                        total += weights[entry] * load(source, at * LANES, LANES)
                store(target, ((outer * step.count + line) * step.inner + inner) * LANES, LANES, total)


@device_function
def _scatter(step: Pass, cells: Array, weights: Array, source: Array, target: Array) -> None:
    clear(target, step.outer * step.size * step.inner)
    for outer in range(step.outer):
        for line in range(step.count):
            first = step.start + line * step.taps
            for inner in range(step.inner):
                value = load(source, ((outer * step.count + line) * step.inner + inner) * LANES, LANES)
                for entry in range(first, first + step.taps):
                    if cells[entry] < step.size:
                        at = ((outer * step.size + cells[entry]) * step.inner + inner) * LANES
                        store(target, at, LANES, load(target, at, LANES) + weights[entry] * value)


@Kernel
def _resample(
    part: int,
    parts: int,
    x: Images,
    y: Images,
    adjoint: int,
    passes: Array,
    cells: Array,
    weights: Array,
    one: Array,
    other: Array,
) -> None:
    for panel in range(*my_panels(x, part, parts)):
        image, channel = locate(x, panel)
        read_run(x, image, channel, 0, x.pixels, one, 0)
        for at in range(0, len(passes), 6):
            step = Pass(passes[at], passes[at + 1], passes[at + 2], passes[at + 3], passes[at + 4], passes[at + 5])
            if adjoint:
                _scatter(step, cells, weights, one, other)
            else:
                _gather(step, cells, weights, one, other)
            one, other = other, one
        write_run(y, image, channel, 0, y.pixels, one, 0)


@functools.lru_cache(maxsize=64)
def _tables(axes: tuple[Any, ...], adjoint: bool) -> tuple[int, Tensor, Tensor, Tensor]:
    """The largest panel, the passes and their tables: a few entries for each row or column of an image."""
    sizes, passes, start = [axis.size for axis in axes], [], 0
    tables = [axis.table(torch.device("cpu"), torch.float32) for axis in axes]
    largest = math.prod(sizes)
    for dim, (axis, (cells, _)) in enumerate(zip(axes, tables, strict=True)):
        passes.append(
            Pass(math.prod(sizes[:dim]), axis.size, axis.count, math.prod(sizes[dim + 1 :]), cells.shape[1], start)
        )
        sizes[dim], start = axis.count, start + cells.numel()
        largest = max(largest, math.prod(sizes))
    cells, weights = (torch.cat([each.flatten() for each in column]) for column in zip(*tables, strict=True))
    return largest, torch.tensor(passes[::-1] if adjoint else passes, device="cpu"), cells.int(), weights


def _run(x: Tensor, axes: tuple[Any, ...], form: torch.memory_format, adjoint: bool) -> Tensor:
    if not suits_panels(x):
        return NotImplemented
    y = fresh((*x.shape[:2], *(axis.size if adjoint else axis.count for axis in axes)), form)
    largest, *tables = _tables(axes, adjoint)
    launch_on_panels(
        _resample, images(x), y, adjoint, *map(table, tables), Scratch(largest * LANES), Scratch(largest * LANES)
    )
    return y.data


@repeatable()
def resample(x: Tensor, axes: tuple[Any, ...], form: torch.memory_format) -> Tensor:
    return _run(x, axes, form, adjoint=False)


@repeatable()
def resample_adjoint(dy: Tensor, axes: tuple[Any, ...], form: torch.memory_format) -> Tensor:
    return _run(dy, axes, form, adjoint=True)

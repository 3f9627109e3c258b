"""Attention and its backward pass, a head to a thread, with a few queries' weights at a time in the cache.

Keys that the mask hides from all those queries are left out, and so are queries whose dy is zero, unless a value is so
large that they would give NaN. Padding makes heads unequal, so threads take them in turn.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.layout import extent, layout_like, ordered_layout
from torch_backprop.kernels import FLOAT32, calibration, implements
from torch_backprop.kernels.aten.attention import forward_in_blocks
from torch_backprop.kernels.cpu.matmul.microkernel import (
    Matrix,
    copy_rows,
    multiply,
    pack,
    packed_size,
    scratch_matrix,
    transposed,
)
from torch_backprop.kernels.cpu.runtime import allocation, choosing, simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.launch import Kernel, parts_for
from torch_backprop.kernels.cpu.runtime.scanning import is_between, is_zero
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, device_function, fill, inlined, load, store, where
from torch_backprop.kernels.cpu.runtime.vector_math import exp
from torch_backprop.kernels.cpu.runtime.vectorize import Vectorized, vectorize
from torch_backprop.layers import attention as formulas
from torch_backprop.layers import dropout as dropout_formulas
from torch_backprop.layers.attention import Options

_QUERIES = 48
_NO_MASK, _ADDED, _BOOLEAN = range(3)
_MODERATE = 1e6  # sums of products of such values stay finite, and far under the spacing of floats at `_HIDDEN`
_HIDDEN = -1e30  # beside any larger entry of a mask, this one or a smaller gives a weight of exactly zero


class Heads(NamedTuple):
    """A matrix for each head, with contiguous rows. The heads are counted along three dimensions."""

    data: Any
    steps: tuple[int, ...]
    row_step: int


class Shape(NamedTuple):
    batch: tuple[int, ...]
    queries: int
    keys: int
    key_width: int
    value_width: int
    scale: float
    causal: int
    mask_kind: int


class Dropout(NamedTuple):
    key1: int
    key2: int
    threshold: int
    scale: float


@inlined
def _matrix(heads: Heads, shape: Shape, head: int, row: int) -> Matrix:
    _, middle, inner = shape.batch
    places = head // (middle * inner), head // inner % middle, head % inner
    start = places[0] * heads.steps[0] + places[1] * heads.steps[1] + places[2] * heads.steps[2]
    return Matrix(heads.data, start + row * heads.row_step, heads.row_step, 1)


@device_function
def _is_moderate(matrix: Matrix, rows: int, columns: int) -> bool:
    moderate = True
    for row in range(rows):
        moderate &= is_between(matrix.data, matrix.start + row * matrix.row_step, columns, -_MODERATE, _MODERATE)
    return moderate


@inlined
def _may_skip(q: Heads, k: Heads, v: Heads, shape: Shape, head: int) -> bool:
    return (
        abs(shape.scale) < _MODERATE
        and _is_moderate(_matrix(q, shape, head, 0), shape.queries, shape.key_width)
        and _is_moderate(_matrix(k, shape, head, 0), shape.keys, shape.key_width)
        and _is_moderate(_matrix(v, shape, head, 0), shape.keys, shape.value_width)
    )


@device_function
def _keys_seen(mask: Matrix, shape: Shape, top: int, rows: int, may_skip: bool) -> int:
    """How many of the first keys these queries need."""
    if shape.mask_kind == _NO_MASK or not may_skip:
        return min(shape.keys, top + rows) if shape.causal else shape.keys
    seen, hidden = 0, 0.0 if shape.mask_kind == _BOOLEAN else _HIDDEN
    for row in range(rows if mask.row_step else 1):
        key = (shape.keys - 1) // LANES * LANES
        while key >= 0:
            entries = load(mask.data, mask.start + row * mask.row_step + key, shape.keys - key)
            if simd.mask_bits(~(entries <= hidden) & simd.first_lanes(shape.keys - key)):
                break
            key -= LANES
        seen = max(seen, key + LANES if key >= 0 or shape.mask_kind == _BOOLEAN else shape.keys)
    return min(max(seen, 1), shape.keys)


@device_function
def _is_idle(dy: Heads, mask: Heads, shape: Shape, head: int, query: int) -> bool:
    """Does this query add nothing to any gradient?"""
    if not is_zero(dy.data, _matrix(dy, shape, head, query).start, shape.value_width):
        return False
    unusual, start = 0, _matrix(mask, shape, head, query).start
    for key in range(0, shape.keys if shape.mask_kind == _ADDED else 0, LANES):
        unusual |= simd.mask_bits(~(load(mask.data, start + key, shape.keys - key) < _MODERATE))
    return not unusual


@inlined
def _clear(matrix: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            store(matrix.data, matrix.start + row * matrix.row_step + column, columns - column, 0.0)


@device_function
def _exponentials(scores: Array, at: int, keys: int, query: int, mask: Matrix, shape: Shape) -> float:
    """Turn one query's scores into exp(score - peak), and return the factor that makes those add up to 1."""
    peaks, seen = simd.splat(-math.inf), min(keys, query + 1) if shape.causal else keys
    for key in range(0, keys, LANES):
        score = load(scores, at + key, LANES) * shape.scale
        if shape.mask_kind != _NO_MASK:
            entry = load(mask.data, mask.start + key, keys - key)
            score = score + entry if shape.mask_kind == _ADDED else where(entry != 0.0, score, -math.inf)
        score = where(simd.first_lanes(seen - key), score, -math.inf)
        store(scores, at + key, LANES, score)
        peaks = where(score > peaks, score, peaks)
    peak, totals = simd.lane_max(peaks), simd.splat(0.0)
    for key in range(0, keys, LANES):
        weight = exp(load(scores, at + key, LANES) - (0.0 if peak == -math.inf else peak))
        store(scores, at + key, LANES, weight)
        totals += weight
    total = simd.lane_sum(totals)
    return 1 / total if total != 0 else 0.0


class Work(NamedTuple):
    """A thread's scratch space. The forward pass needs only the first four."""

    keys: Any  # packed for products, as the next is
    values: Any
    weights: Matrix
    out: Matrix
    dscores: Matrix = scratch_matrix(0, 0)
    dk: Matrix = scratch_matrix(0, 0)
    dv: Matrix = scratch_matrix(0, 0)
    keys_down: Any = Scratch(0)
    spare: Any = Scratch(0)


@functools.cache
def _kernels(source: Vectorized) -> tuple[Kernel, Kernel]:
    random_bits = source.function

    @inlined
    def kept(position: int, dropout: Dropout) -> Any:
        if dropout.threshold == 0:
            return simd.splat(1.0)
        noise = random_bits(simd.count_from(position), dropout.key1, dropout.key2)
        return where(noise >= dropout.threshold, dropout.scale, 0.0)

    def forward(part: int, parts: int, inputs: Any, y: Heads, shape: Shape, dropout: Dropout, work: Work) -> None:
        (q, k, v, mask), weights = inputs, work.weights
        for head in range(part, shape.batch[0] * shape.batch[1] * shape.batch[2], parts):
            k_t = pack(transposed(_matrix(k, shape, head, 0)), shape.key_width, shape.keys, work.keys)
            values = pack(_matrix(v, shape, head, 0), shape.keys, shape.value_width, work.values)
            may_skip = shape.mask_kind != _NO_MASK and _may_skip(q, k, v, shape, head)
            for top in range(0, shape.queries, _QUERIES):
                rows = min(_QUERIES, shape.queries - top)
                keys = _keys_seen(_matrix(mask, shape, head, top), shape, top, rows, may_skip)
                multiply(_matrix(q, shape, head, top), k_t, weights, rows, shape.key_width, keys, False)
                for row in range(rows):
                    at, position = row * weights.row_step, (head * shape.queries + top + row) * shape.keys
                    mask_row = _matrix(mask, shape, head, top + row)
                    factor = _exponentials(weights.data, at, keys, top + row, mask_row, shape)
                    for key in range(0, keys, LANES):
                        weight = load(weights.data, at + key, LANES) * factor
                        store(weights.data, at + key, LANES, weight * kept(position + key, dropout))
                multiply(weights, values, work.out, rows, keys, shape.value_width, False)
                copy_rows(work.out, _matrix(y, shape, head, top), rows, shape.value_width, 1.0)

    def backward(part: int, parts: int, inputs: Any, results: Any, shape: Shape, dropout: Dropout, work: Work) -> None:
        (dy, q, k, v, mask), (dq, dk, dv, dmask, apart), weights, dscores = inputs, results, work.weights, work.dscores
        for head in range(part, shape.batch[0] * shape.batch[1] * shape.batch[2], parts):
            k_t = pack(transposed(_matrix(k, shape, head, 0)), shape.key_width, shape.keys, work.keys)
            v_t = pack(transposed(_matrix(v, shape, head, 0)), shape.value_width, shape.keys, work.values)
            keys_down = pack(_matrix(k, shape, head, 0), shape.keys, shape.key_width, work.keys_down)
            fill(work.dk.data, 0.0)
            fill(work.dv.data, 0.0)
            may_skip = _may_skip(q, k, v, shape, head)
            may_skip = may_skip and _is_moderate(_matrix(dy, shape, head, 0), shape.queries, shape.value_width)
            first, last = 0, shape.queries
            while may_skip and last > first and _is_idle(dy, mask, shape, head, last - 1):
                last -= 1
            while may_skip and first < last and _is_idle(dy, mask, shape, head, first):
                first += 1
            _clear(_matrix(dq, shape, head, 0), first, shape.key_width)
            _clear(_matrix(dq, shape, head, last), shape.queries - last, shape.key_width)
            for top in range(first, last, _QUERIES):
                rows = min(_QUERIES, last - top)
                keys = _keys_seen(_matrix(mask, shape, head, top), shape, top, rows, may_skip)
                q_rows, dy_rows = _matrix(q, shape, head, top), _matrix(dy, shape, head, top)
                multiply(q_rows, k_t, weights, rows, shape.key_width, keys, False)
                multiply(dy_rows, v_t, dscores, rows, shape.value_width, keys, False)
                for row in range(rows):
                    at, position = row * weights.row_step, (head * shape.queries + top + row) * shape.keys
                    mask_row = _matrix(mask, shape, head, top + row)
                    factor = _exponentials(weights.data, at, keys, top + row, mask_row, shape)
                    products = simd.splat(0.0)
                    for key in range(0, keys, LANES):
                        weight = load(weights.data, at + key, LANES) * factor
                        dropped = weight * kept(position + key, dropout)
                        product = where(
                            simd.first_lanes(keys - key), dropped * load(dscores.data, at + key, LANES), 0.0
                        )
                        store(work.spare, key, LANES, weight)
                        store(weights.data, at + key, LANES, dropped)
                        store(dscores.data, at + key, LANES, product)
                        products += product
                    expected = simd.lane_sum(products)
                    for key in range(0, keys, LANES):
                        dscore = load(dscores.data, at + key, LANES) - load(work.spare, key, LANES) * expected
                        store(dscores.data, at + key, LANES, dscore)
                    to = part * apart + _matrix(dmask, shape, head, top + row).start
                    for key in range(0, keys if len(dmask.data) else 0, LANES):
                        total = load(dmask.data, to + key, keys - key) + load(dscores.data, at + key, LANES)
                        store(dmask.data, to + key, keys - key, total)
                multiply(dscores, keys_down, work.out, rows, keys, shape.key_width, False)
                copy_rows(work.out, _matrix(dq, shape, head, top), rows, shape.key_width, shape.scale)
                packed = pack(q_rows, rows, shape.key_width, work.spare)
                multiply(transposed(dscores), packed, work.dk, keys, rows, shape.key_width, True)
                packed = pack(dy_rows, rows, shape.value_width, work.spare)
                multiply(transposed(weights), packed, work.dv, keys, rows, shape.value_width, True)
            copy_rows(work.dk, _matrix(dk, shape, head, 0), shape.keys, shape.key_width, shape.scale)
            copy_rows(work.dv, _matrix(dv, shape, head, 0), shape.keys, shape.value_width, 1.0)

    return Kernel(forward, identity=source.identity), Kernel(backward, identity=source.identity)


def _heads(x: Tensor, batch: tuple[int, ...]) -> Heads:
    x = x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()
    x = x.expand(*batch, *x.shape[-2:])
    steps, row_step = (0, 0, 0, *x.stride()[:-2])[-3:], x.stride(-2) if x.shape[-2] > 1 else 0
    return Heads(x.as_strided((extent(x),), (1,)), steps, row_step)


def _fresh_like(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    layout, shape = layout_like(x), (*batch, *x.shape[-2:])
    return allocation.empty(layout) if layout.shape == shape and layout.strides[-1] == 1 else allocation.dense(*shape)


def _work(shape: Shape, backward: bool) -> Work:
    keys, key_width, value_width = shape.keys, shape.key_width, shape.value_width
    packed_keys, weights = Scratch(packed_size(key_width, keys)), scratch_matrix(_QUERIES, keys)
    if not backward:
        values, out = Scratch(packed_size(keys, value_width)), scratch_matrix(_QUERIES, value_width)
        return Work(packed_keys, values, weights, out)
    values, out = Scratch(packed_size(value_width, keys)), scratch_matrix(_QUERIES, key_width)
    sums = scratch_matrix(keys, key_width), scratch_matrix(keys, value_width)
    spare = Scratch(max(packed_size(_QUERIES, max(key_width, value_width)), keys + LANES))
    return Work(packed_keys, values, weights, out, weights, *sums, Scratch(packed_size(keys, key_width)), spare)


def _parts(q: Tensor, k: Tensor, options: Options) -> int:
    return parts_for(heads := math.prod(options.batch), heads * q.shape[-2] * k.shape[-2])


def _launch(backward: bool, inputs: Sequence[Tensor], results: Any, mask: Any, key: Any, options: Options) -> None:
    q, k, v = inputs[-3:]
    kind = _NO_MASK if mask is None else _BOOLEAN if mask.dtype is torch.bool else _ADDED
    sizes = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    shape = Shape((1, 1, 1, *options.batch)[-3:], *sizes, float(options.scale), int(options.causal), kind)
    p, thinning = options.dropout, Dropout(0, 0, 0, 1.0)
    if p:
        thinning = Dropout(
            int(key[0]), int(key[1]), dropout_formulas.drop_threshold(p), dropout_formulas.survivor_scale(p)
        )
    operands = tuple(_heads(each, options.batch) for each in (*inputs, q.new_zeros(1, 1) if mask is None else mask))
    kernel = _kernels(vectorize(dropout_formulas.random_bits))[backward]
    kernel(_parts(q, k, options), operands, results, shape, thinning, _work(shape, backward))


def typical(k: Tensor) -> functools.partial[Tensor]:
    """What makes queries, keys and values of this kind, for a trial."""
    keys = choosing.nearest(k.shape[-2], 96, 384)
    return functools.partial(choosing.noise, choosing.scaled(1), 8 if keys < 384 else 2, keys, 64, dtype=k.dtype)


def _suits(k: Tensor, mask: Tensor | None, options: Options) -> bool:
    """A mask with one entry for all the keys would have to be written out in full."""

    def prepare() -> calibration.Contenders:
        x = example()
        given = x, x, x, None, None, None, Options(tuple(x.shape[:2]), 0.125)
        return lambda: _forward(*given), lambda: forward_in_blocks(*given)

    example, fits = typical(k), len(options.batch) <= 3 and (mask is None or mask.shape[-1] == k.shape[-2])
    return fits and choosing.ours_wins(f"attention kernel {example.args}", choosing.FAVOURED, prepare)


@implements(formulas.attention, device="cpu", dtypes=FLOAT32, least=1 << 13)
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options) -> Tensor:
    return _forward(q, k, v, mask, key1, key2, options) if _suits(k, mask, options) else NotImplemented


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options) -> Tensor:
    shape = (*options.batch, q.shape[-2], v.shape[-1])
    y = allocation.empty(ordered_layout(shape, options.order or range(len(shape))))
    _launch(False, (q, k, v), _heads(y, options.batch), mask, (key1, key2), options)
    return y


@implements(formulas.attention_backward, device="cpu", dtypes=FLOAT32, least=1 << 13)
def attention_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Options, needs: Any
) -> Any:
    if not _suits(k, mask, options):
        return NotImplemented
    gradients = [_fresh_like(each, options.batch) for each in (q, k, v)]
    sums, dmask, apart = None, Heads(q.new_empty(0), (0, 0, 0), 0), 0
    if needs[3]:  # where heads share a mask, each thread adds to a gradient of its own
        apart = mask.numel() if math.prod(mask.shape[:-2]) < math.prod(options.batch) else 0
        sums = q.new_zeros(_parts(q, k, options) if apart else 1, *mask.shape)
        dmask = _heads(sums[0], options.batch)._replace(data=sums)
    results = *[_heads(each, options.batch) for each in gradients], dmask, apart
    _launch(True, (dy, q, k, v), results, mask, (key1, key2), options)
    dq, dk, dv = (each if wanted else None for each, wanted in zip(gradients, needs, strict=False))
    return dq, dk, dv, None if sums is None else sums.sum(0) if apart else sums[0]

"""Attention and its backward pass, a head to a thread, with a few queries' weights at a time in the cache."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.layout import layout_like, ordered_layout
from torch_backprop.kernels import memory, simd
from torch_backprop.kernels.compiler import Vectorised
from torch_backprop.kernels.encoding import Scratch
from torch_backprop.kernels.microkernel import (
    Matrix,
    copy_rows,
    multiply,
    pack,
    packed_size,
    scratch_matrix,
    transposed,
)
from torch_backprop.kernels.runtime import Kernel, parts_for, share
from torch_backprop.kernels.simd import LANES, Array, device_function, inlined, load, store, where
from torch_backprop.kernels.vector_math import exp

_QUERIES = 48
_NO_MASK, _ADDED, _BOOLEAN = range(3)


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
    start = (
        head // (middle * inner) * heads.steps[0]
        + head // inner % middle * heads.steps[1]
        + head % inner * heads.steps[2]
    )
    return Matrix(heads.data, start + row * heads.row_step, heads.row_step, 1)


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


@functools.cache
def _kernels(noise: Any) -> tuple[Kernel, Kernel]:
    source = Vectorised(noise)
    scrambled = source.function

    @inlined
    def kept(position: int, dropout: Dropout) -> Any:
        if dropout.threshold == 0:
            return simd.splat(1.0)
        return where(
            scrambled(simd.count_from(position), dropout.key1, dropout.key2) >= dropout.threshold, dropout.scale, 0.0
        )

    def forward(
        part: int,
        parts: int,
        q: Heads,
        k: Heads,
        v: Heads,
        mask: Heads,
        y: Heads,
        shape: Shape,
        dropout: Dropout,
        keys_across: Array,
        values_down: Array,
        weights: Matrix,
        out: Matrix,
    ) -> None:
        for head in range(*share(shape.batch[0] * shape.batch[1] * shape.batch[2], part, parts)):
            k_t = pack(transposed(_matrix(k, shape, head, 0)), shape.key_width, shape.keys, keys_across)
            values = pack(_matrix(v, shape, head, 0), shape.keys, shape.value_width, values_down)
            for top in range(0, shape.queries, _QUERIES):
                rows = min(_QUERIES, shape.queries - top)
                keys = min(shape.keys, top + rows) if shape.causal else shape.keys
                multiply(_matrix(q, shape, head, top), k_t, weights, rows, shape.key_width, keys, False)
                for row in range(rows):
                    at, position = row * weights.row_step, (head * shape.queries + top + row) * shape.keys
                    factor = _exponentials(
                        weights.data, at, keys, top + row, _matrix(mask, shape, head, top + row), shape
                    )
                    for key in range(0, keys, LANES):
                        store(
                            weights.data,
                            at + key,
                            LANES,
                            load(weights.data, at + key, LANES) * factor * kept(position + key, dropout),
                        )
                multiply(weights, values, out, rows, keys, shape.value_width, False)
                copy_rows(out, _matrix(y, shape, head, top), rows, shape.value_width, 1.0)

    def backward(
        part: int,
        parts: int,
        inputs: Any,
        mask: Heads,
        gradients: Any,
        shape: Shape,
        dropout: Dropout,
        rooms: Any,
        weights: Matrix,
        dscores: Matrix,
        out: Matrix,
        dk_sum: Matrix,
        dv_sum: Matrix,
    ) -> None:
        (dy, q, k, v), (dq, dk, dv) = inputs, gradients
        for head in range(*share(shape.batch[0] * shape.batch[1] * shape.batch[2], part, parts)):
            k_t = pack(transposed(_matrix(k, shape, head, 0)), shape.key_width, shape.keys, rooms[0])
            v_t = pack(transposed(_matrix(v, shape, head, 0)), shape.value_width, shape.keys, rooms[1])
            keys_down = pack(_matrix(k, shape, head, 0), shape.keys, shape.key_width, rooms[2])
            for at in range(0, len(dk_sum.data), LANES):
                store(dk_sum.data, at, LANES, 0.0)
                store(dv_sum.data, at, LANES, 0.0)
            for top in range(0, shape.queries, _QUERIES):
                rows, queries, dy_rows = (
                    min(_QUERIES, shape.queries - top),
                    _matrix(q, shape, head, top),
                    _matrix(dy, shape, head, top),
                )
                keys = min(shape.keys, top + rows) if shape.causal else shape.keys
                multiply(queries, k_t, weights, rows, shape.key_width, keys, False)
                multiply(dy_rows, v_t, dscores, rows, shape.value_width, keys, False)
                for row in range(rows):
                    at, position = row * weights.row_step, (head * shape.queries + top + row) * shape.keys
                    factor = _exponentials(
                        weights.data, at, keys, top + row, _matrix(mask, shape, head, top + row), shape
                    )
                    products = simd.splat(0.0)
                    for key in range(0, keys, LANES):
                        weight = load(weights.data, at + key, LANES) * factor
                        dropped = weight * kept(position + key, dropout)
                        product = where(
                            simd.first_lanes(keys - key), dropped * load(dscores.data, at + key, LANES), 0.0
                        )
                        store(rooms[3], key, LANES, weight)
                        store(weights.data, at + key, LANES, dropped)
                        store(dscores.data, at + key, LANES, product)
                        products += product
                    expected = simd.lane_sum(products)
                    for key in range(0, keys, LANES):
                        store(
                            dscores.data,
                            at + key,
                            LANES,
                            load(dscores.data, at + key, LANES) - load(rooms[3], key, LANES) * expected,
                        )
                multiply(dscores, keys_down, out, rows, keys, shape.key_width, False)
                copy_rows(out, _matrix(dq, shape, head, top), rows, shape.key_width, shape.scale)
                multiply(
                    transposed(dscores),
                    pack(queries, rows, shape.key_width, rooms[3]),
                    dk_sum,
                    keys,
                    rows,
                    shape.key_width,
                    True,
                )
                multiply(
                    transposed(weights),
                    pack(dy_rows, rows, shape.value_width, rooms[3]),
                    dv_sum,
                    keys,
                    rows,
                    shape.value_width,
                    True,
                )
            copy_rows(dk_sum, _matrix(dk, shape, head, 0), shape.keys, shape.key_width, shape.scale)
            copy_rows(dv_sum, _matrix(dv, shape, head, 0), shape.keys, shape.value_width, 1.0)

    return Kernel(forward, identity=source.identity), Kernel(backward, identity=source.identity)


def _heads(x: Tensor, batch: tuple[int, ...]) -> Heads:
    x = x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()
    x = x.expand(*batch, *x.shape[-2:])
    extent = 1 + sum(stride * (size - 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    return Heads(
        x.as_strided((extent,), (1,)), (0, 0, 0, *x.stride()[:-2])[-3:], x.stride(-2) if x.shape[-2] > 1 else 0
    )


def _fresh_like(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    layout, shape = layout_like(x), (*batch, *x.shape[-2:])
    return memory.empty(
        layout if layout.shape == shape and layout.strides[-1] == 1 else ordered_layout(shape, range(len(shape)))
    )


def _setup(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key1: Any, key2: Any, options: Any
) -> tuple[int, Heads, Shape, Dropout]:
    kind = _NO_MASK if mask is None else _BOOLEAN if mask.dtype is torch.bool else _ADDED
    sizes = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    shape = Shape((1, 1, 1, *options.batch)[-3:], *sizes, float(options.scale), int(options.causal), kind)
    mask = q.new_zeros(1, 1) if mask is None else mask.expand(*mask.shape[:-1], shape.keys)
    dropout = Dropout(int(key1), int(key2), *options.thinning()) if options.dropout else Dropout(0, 0, 0, 1.0)
    heads = math.prod(options.batch)
    return parts_for(heads, heads * shape.queries * shape.keys), _heads(mask, options.batch), shape, dropout


def _suits(k: Tensor, mask: Tensor | None, options: Any) -> bool:
    """A mask with one entry for all the keys would have to be written out in full."""
    return len(options.batch) <= 3 and (mask is None or mask.shape[-1] == k.shape[-2])


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key1: Any, key2: Any, options: Any) -> Tensor:
    if not _suits(k, mask, options):
        return NotImplemented
    parts, mask_heads, shape, dropout = _setup(q, k, v, mask, key1, key2, options)
    y_shape = (*options.batch, shape.queries, shape.value_width)
    y = memory.empty(ordered_layout(y_shape, options.order or range(len(y_shape))))
    q_heads, k_heads, v_heads, y_heads = (_heads(each, options.batch) for each in (q, k, v, y))
    rooms = Scratch(packed_size(shape.key_width, shape.keys)), Scratch(packed_size(shape.keys, shape.value_width))
    scratch = *rooms, scratch_matrix(_QUERIES, shape.keys), scratch_matrix(_QUERIES, shape.value_width)
    _kernels(options.noise())[0](parts, q_heads, k_heads, v_heads, mask_heads, y_heads, shape, dropout, *scratch)
    return y


def attend_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, key1: Any, key2: Any, options: Any, needs: Any
) -> Any:
    if needs[3] or not _suits(k, mask, options):
        return NotImplemented
    parts, mask_heads, shape, dropout = _setup(q, k, v, mask, key1, key2, options)
    gradients, widest = (
        [_fresh_like(each, options.batch) for each in (q, k, v)],
        max(shape.key_width, shape.value_width),
    )
    inputs, outputs = (tuple(_heads(each, options.batch) for each in group) for group in ((dy, q, k, v), gradients))
    sizes = (
        *(packed_size(width, shape.keys) for width in (shape.key_width, shape.value_width)),
        packed_size(shape.keys, shape.key_width),
        max(packed_size(_QUERIES, widest), shape.keys + LANES),
    )
    scratch = (
        [scratch_matrix(_QUERIES, shape.keys)] * 2
        + [scratch_matrix(_QUERIES, shape.key_width)]
        + [scratch_matrix(shape.keys, widest)] * 2
    )
    _kernels(options.noise())[1](
        parts, inputs, mask_heads, outputs, shape, dropout, tuple(map(Scratch, sizes)), *scratch
    )
    return [*(each if wanted else None for each, wanted in zip(gradients, needs, strict=False)), None]

"""Picking a norm's kernel, and launching it. The forward kernels take the statistics and normalise in one call."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import Context, Function, apply, paths
from torch_backprop.core.layout import is_channels_last, layout_like
from torch_backprop.kernels import implements
from torch_backprop.kernels.aten.fused.norms import OPS
from torch_backprop.kernels.stand_ins import named_after
from torch_backprop.kernels.triton import trials
from torch_backprop.kernels.triton.launch import DTYPES, MOST, blocks, conforming, processors, vector_for
from torch_backprop.kernels.triton.norms.columns import columns_backward, columns_forward
from torch_backprop.kernels.triton.norms.moments import BOTH, SUMMING, WRITING
from torch_backprop.kernels.triton.norms.planes import MOST_SHARES, planes_backward, planes_forward
from torch_backprop.kernels.triton.norms.rows import rows_backward, rows_forward
from torch_backprop.layers import normalization as formulas
from torch_backprop.layers.arithmetic import all_but_channels
from torch_backprop.layers.normalization import NormFunction, Scheme
from torch_backprop.memory.snapshots import constant

ROWS, COLUMNS, BATCH_PLANES, GROUP_PLANES = "rows", "columns", "batch planes", "group planes"

_SMALL_PLANE = 512


def _walk(x: Tensor, scheme: Scheme) -> str | None:
    if not scheme.own_statistics or x.numel() > MOST // 2 or x.dim() < 2:
        return None
    if scheme.dims == scheme.shared == all_but_channels(x):
        is_last = is_channels_last(x) or (x.is_contiguous() and math.prod(x.shape[2:]) == 1)
        return COLUMNS if is_last else BATCH_PLANES if x.is_contiguous() else None
    if not x.is_contiguous():
        return None
    if scheme.shared == all_but_channels(x) and scheme.dims == scheme.shared[1:]:
        return GROUP_PLANES
    return ROWS if scheme.shared + scheme.dims == tuple(range(x.dim())) else None


class Tiling(NamedTuple):
    grid: tuple[int, int]  # (sets of statistics, or blocks of them; shares of each)
    numbers: tuple[int, ...]
    constants: dict[str, int]

    def launch(self, kernel: Any, *args: Any) -> None:
        for phase in (BOTH,) if self.grid[1] == 1 else (SUMMING, WRITING):
            kernel(self.grid, *args, phase.value, **self.constants)


@functools.lru_cache(maxsize=1024)
def _tiling(walk: str, shape: tuple[int, ...], group: int, processors: int) -> Tiling:
    """A set is shared out only where the sets are too few to fill the GPU, since that takes two launches."""
    count, channels, pixels = shape[0], shape[1], math.prod(shape[2:])
    if walk == COLUMNS:
        sets, lines, tile, width, most = blocks(channels, 64), count * pixels, (32, 64), channels, 256
        numbers: tuple[int, ...] = lines, channels
    else:
        sets, lines = (channels, count) if walk == BATCH_PLANES else (count * channels // group, group)
        tile, width, most = (32, 64) if pixels <= _SMALL_PLANE else (2, 1024), pixels, MOST_SHARES.value
        numbers = lines, pixels, channels, *((1, channels, 0) if walk == BATCH_PLANES else (group, 1, 1))
    tiles = blocks(lines, tile[0]) * (1 if walk == COLUMNS else blocks(pixels, tile[1]))
    wanted = 1 if sets >= processors or tiles <= 16 else blocks(4 * processors, sets)
    constants = {"ROWS": tile[0], "COLUMNS": tile[1], "VECTOR": vector_for(width)}
    return Tiling((sets, min(wanted, most, blocks(lines, tile[0]))), numbers, constants)


def _rows(x: Tensor, scheme: Scheme, height: int, columns: int) -> tuple[tuple[int], int, int, dict[str, int]]:
    width = math.prod(x.shape[scheme.dims[0] :])
    rows = x.numel() // width
    return (blocks(rows, height),), rows, width, {"ROWS": height, "COLUMNS": columns, "VECTOR": vector_for(width)}


def _floats(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def _forward(x: Tensor, weight: Any, bias: Any, scheme: Scheme, running: Any, momentum: float) -> tuple[Any, ...]:
    """y, the mean and rstd."""
    shape, walk = [1 if dim in scheme.dims else size for dim, size in enumerate(x.shape)], _walk(x, scheme)
    y, mean, rstd = (
        x.new_empty_strided(*layout_like(x)),
        _floats(x, *shape) if scheme.centred else None,
        _floats(x, *shape),
    )
    if walk == ROWS:
        grid, rows, width, constants = _rows(x, scheme, 4, 256)
        rows_forward(grid, x, y, weight, bias, mean, rstd, rows, width, float(scheme.eps), **constants)
        return y, mean, rstd
    tiling = _tiling(walk, x.shape, scheme.channels, processors(x.device))
    partial = _floats(x, 3 * tiling.grid[1] * (x.shape[1] if walk == COLUMNS else tiling.grid[0]))
    tensors, kernel = (
        (x, y, weight, bias, mean, rstd, *running, partial),
        columns_forward if walk == COLUMNS else planes_forward,
    )
    tiling.launch(kernel, *tensors, *tiling.numbers, float(scheme.eps), float(momentum))
    return y, mean, rstd


def _backward(dy: Tensor, x: Tensor, weight: Any, mean: Any, rstd: Tensor, scheme: Scheme, needs: Any) -> Any:
    walk, dx = _walk(x, scheme), x.new_empty_strided(*(layout := layout_like(x)))
    small = [None if each is None else each.contiguous() for each in (weight, mean, rstd)]
    tensors, has_weights = (conforming(dy, layout), x, dx, *small), needs[1] or needs[2]
    totals: Any = None, None
    if walk == ROWS:
        grid, rows, width, constants = _rows(x, scheme, 16, 128)
        sums = _floats(x, *grid, 2, *x.shape[scheme.dims[0] :]) if has_weights else None
        rows_backward(grid, *tensors, sums, rows, width, **constants)
        totals = totals if sums is None else sums.sum(0)
    else:
        tiling, (count, channels) = _tiling(walk, x.shape, scheme.channels, processors(x.device)), x.shape[:2]
        totals = [_floats(x, tiling.grid[0] if walk == GROUP_PLANES else channels) for _ in range(2)]
        sums = _floats(x, tiling.grid[1] if walk == COLUMNS else count, channels, 2)
        tiling.launch(
            columns_backward if walk == COLUMNS else planes_backward, *tensors, *totals, sums, *tiling.numbers
        )
        totals = sums.permute(2, 0, 1).sum(1).contiguous() if walk == GROUP_PLANES and has_weights else totals
    return tuple([each if wanted else None for each, wanted in zip((dx, *totals), needs, strict=True)])


def _examples(walk: str, like: Tensor, centred: bool) -> list[tuple[Tensor, Scheme]]:
    """Between them, these select every variant of the kernels, and both ways to launch them."""
    if walk == ROWS:
        return [(trials.noise(like, 18, width) + 1, Scheme((1,), (0,), 1e-5, centred=centred)) for width in (37, 264)]
    if walk == COLUMNS:
        return [(trials.noise(like, *shape) + 1, Scheme((0,), (0,), 1e-5)) for shape in ((40, 72), (520, 3))]
    scheme = Scheme((0, 2), (0, 2), 1e-5) if walk == BATCH_PLANES else Scheme((2,), (0, 2), 1e-5, channels=2)
    shapes = (3, 2, 37), (2, 2, 72), (2, 2, _SMALL_PLANE + 8), (3 if walk == BATCH_PLANES else 1, 2, 8195)
    return [(trials.noise(like, *shape) + 1, scheme) for shape in shapes]


def _like(parameter: Tensor | None, x: Tensor) -> Any:
    return None if parameter is None else trials.noise(parameter, x.shape[1])


def _dtypes(*tensors: Any) -> tuple[Any, ...]:
    return tuple([None if each is None else each.dtype for each in tensors])


def _compare_forward(walk: str, like: Tensor, centred: bool, *parameters: Any) -> trials.Pairs:
    for x, scheme in _examples(walk, like, centred):
        weight, bias, *running = [_like(each, x) for each in parameters]
        theirs = [None if each is None else each.clone() for each in running]
        mean, rstd = formulas.statistics(x, scheme, theirs[0], theirs[1], 0.1)
        y = NormFunction.forward(Context((False,) * 6), x, weight, bias, mean, rstd, scheme)
        yield (_forward(x, weight, bias, scheme, running, 0.1), running), (y, mean, rstd, theirs)


def _compare_backward(walk: str, like: Tensor, weight: Any, centred: bool, needs: Any) -> trials.Pairs:
    for x, scheme in _examples(walk, like, centred):
        statistics = formulas.statistics(x, scheme, None, None, 0.0)
        args: Any = trials.noise(x, *x.shape), x, _like(weight, x), *statistics, scheme, needs
        yield _backward(*args), formulas.normalize_backward.function(*args)


@implements(formulas.normalize_backward, device="cuda", dtypes=DTYPES, least=1 << 8)
def normalize_backward(dy: Tensor, x: Any, weight: Any, mean: Any, rstd: Tensor, scheme: Scheme, needs: Any) -> Any:
    if x is None or x.dtype is not dy.dtype or not (walk := _walk(x, scheme)):
        return NotImplemented
    given = walk, x, weight, scheme.centred, needs
    key = _backward, walk, scheme.centred, needs, _dtypes(weight)
    trials.check(key, x, lambda: trials.without_triton(list, _compare_backward(*given)))
    return _backward(dy, x, weight, mean, rstd, scheme, needs)


@functools.cache
def _already_run(op: type[NormFunction]) -> type[Function]:
    @named_after(op)
    class AlreadyRun(Function):
        """Its last argument holds the result, until the first run takes that. A replay applies the formula."""

        replayable = True
        kept_by_stock = op.kept_by_stock

        @staticmethod
        def forward(
            ctx: Context, x: Tensor, weight: Any, bias: Any, mean: Any, rstd: Any, scheme: Any, y: Any
        ) -> Tensor:
            if not y:
                return op.forward(ctx, x, weight, bias, mean, rstd, scheme)
            ctx.save_for_backward(x, weight, mean, rstd)
            ctx.scheme = scheme
            return y.pop()

        @staticmethod
        def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
            return *op.backward(ctx, dy), None

    return AlreadyRun


def _suits(x: Tensor, weight: Any, bias: Any, op: Any, scheme: Scheme, running: Any, momentum: float) -> Any:
    parameters, walk = (weight, bias, *running), _walk(x, scheme)
    if not all(each is None or (each.is_contiguous() and paths.plain(each)) for each in parameters):
        return None
    return walk and not (walk == GROUP_PLANES and running[0] is not None) and (walk, _dtypes(*parameters))


def normalize(
    own: Any, x: Tensor, weight: Any, bias: Any, op: Any, scheme: Scheme, running: Any, momentum: float
) -> Any:
    given: Any = _walk(x, scheme), x, scheme.centred, weight, bias, *running
    key = _forward, given[0], scheme.centred, _dtypes(weight, bias, *running)
    trials.check(key, x, lambda: trials.without_triton(list, _compare_forward(*given)))
    y, mean, rstd = _forward(x, weight, bias, scheme, running, momentum)
    statistics = [None if each is None else constant(each) for each in (mean, rstd)]
    return apply(_already_run(op), x, weight, bias, *statistics, scheme, [y])


for _op in OPS:
    trials.challenges(_op, _suits)(normalize)

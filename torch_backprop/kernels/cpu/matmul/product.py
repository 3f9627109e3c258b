"""Matrix products, where ours or oneDNN's outrun the BLAS behind `torch.mm`, as they do MKL's on AMD processors."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torch_backprop.core import paths, private
from torch_backprop.kernels import FLOAT32, calibration, implements
from torch_backprop.kernels.cpu.matmul import gemm, zero_rows  # noqa: F401 (its kernel is tried before these)
from torch_backprop.kernels.cpu.matmul.microkernel import Matrix
from torch_backprop.kernels.cpu.runtime import allocation, choosing
from torch_backprop.kernels.cpu.runtime.recording import Recorder, recorded
from torch_backprop.layers import linear as formulas

_WORTHWHILE_MULTIPLICATIONS = 1 << 22
_LARGE = 1024  # with every side this long, oneDNN's copies no longer show


def _either_way_round(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_contiguous() or matrix.T.is_contiguous() else matrix.contiguous()


def _matrix(tensor: Tensor) -> Matrix:
    rows, columns = tensor.shape
    return Matrix(tensor, 0, columns, 1) if tensor.is_contiguous() else Matrix(tensor, 0, 1, rows)


def _packed(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    c, sizes = allocation.dense(len(a), b.shape[1]), (len(a), len(b), b.shape[1])
    return gemm.multiply_into(c, _matrix(_either_way_round(a)), _matrix(_either_way_round(b)), bias, sizes)


def _onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return private.onednn_linear(a, _either_way_round(b).T, None if bias is None else bias.contiguous())


def _outruns(ours: Callable[..., Tensor], other: Callable[..., Tensor], sizes: tuple[int, ...], slack: float) -> bool:
    def prepare() -> calibration.Contenders:
        rows, depth, columns = sizes
        a, b = choosing.noise(choosing.scaled(rows), depth), choosing.noise(columns, depth).T
        return functools.partial(Recorder(ours, ()), a, b), functools.partial(other, a, b)

    return choosing.ours_wins(f"product {sizes}: {ours.__name__} over {other.__name__}", slack, prepare)


@implements(formulas.product, device="cpu", dtypes=FLOAT32, least=1 << 15)
@recorded
def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    shortest = min(*a.shape, *b.shape)
    if not (paths.forced() or (a.numel() * b.shape[1] >= _WORTHWHILE_MULTIPLICATIONS and shortest > 1)):
        return NotImplemented
    best = _packed if _outruns(_packed, torch.mm, (512, 512, 512), choosing.HANDICAPPED) else None
    if shortest >= _LARGE and a.is_contiguous() and private.has_onednn_linear():
        slack = 1.0 if best else choosing.HANDICAPPED
        best = _onednn if _outruns(_onednn, best or torch.mm, (_LARGE,) * 3, slack) else best
    return NotImplemented if best is None else best(a, b, bias)

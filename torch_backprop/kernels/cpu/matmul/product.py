"""Matrix products, for processors on which the MKL behind `torch.mm` runs at half speed."""

import functools
import platform
from pathlib import Path

import torch
from torch import Tensor

from torch_backprop.core import paths, private
from torch_backprop.kernels import FLOAT32, implements
from torch_backprop.kernels.cpu.matmul import gemm
from torch_backprop.kernels.cpu.matmul.microkernel import Matrix
from torch_backprop.kernels.cpu.runtime import allocation
from torch_backprop.kernels.cpu.runtime.recording import recorded
from torch_backprop.layers import linear as formulas

_WORTHWHILE_MULTIPLICATIONS = 1 << 22
_LARGE = 1024  # with every side this long, oneDNN's copies no longer show


@functools.cache
def outruns_mkl() -> bool:
    """MKL runs its widest code on Intel processors only."""
    cpuinfo = Path("/proc/cpuinfo")
    description = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return "AuthenticAMD" in description and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _either_way_round(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_contiguous() or matrix.T.is_contiguous() else matrix.contiguous()


def _matrix(tensor: Tensor) -> Matrix:
    rows, columns = tensor.shape
    return Matrix(tensor, 0, columns, 1) if tensor.is_contiguous() else Matrix(tensor, 0, 1, rows)


@implements(formulas.product, device="cpu", dtypes=FLOAT32, least=1 << 15)
@recorded
def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    worthwhile = outruns_mkl() and a.numel() * b.shape[1] >= _WORTHWHILE_MULTIPLICATIONS and min(*a.shape, *b.shape) > 1
    if not (worthwhile or paths.forced()):
        return NotImplemented
    b = _either_way_round(b)
    if min(*a.shape, *b.shape) >= _LARGE and a.is_contiguous() and private.has_onednn_linear():
        return private.onednn_linear(a, b.T, None if bias is None else bias.contiguous())
    c, sizes = allocation.dense(len(a), b.shape[1]), (len(a), len(b), b.shape[1])
    return gemm.multiply_into(c, _matrix(_either_way_round(a)), _matrix(b), bias, sizes)

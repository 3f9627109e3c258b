"""Matrix products on oneDNN, for processors where it beats the MKL that `torch.mm` uses."""

import functools
import platform
from pathlib import Path

import torch
from torch import Tensor

from torch_backprop.core import paths, private

_WORTHWHILE_MULTIPLICATIONS = 1 << 22


@functools.cache
def outruns_mkl() -> bool:
    """MKL runs its widest code on Intel processors only, and oneDNN does so on AMD's too."""
    cpuinfo = Path("/proc/cpuinfo")
    description = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return "AuthenticAMD" in description and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return NotImplemented
    worthwhile = outruns_mkl() and a.numel() * b.shape[1] >= _WORTHWHILE_MULTIPLICATIONS and min(*a.shape, *b.shape) > 1
    if not (worthwhile or paths.forced()):
        return NotImplemented
    # For any other strides oneDNN drops to a reference loop that is a thousand times slower.
    weight = b.T if b.is_contiguous() or b.T.is_contiguous() else b.contiguous().T
    return private.onednn_linear(a, weight, None if bias is None else bias.contiguous())

"""Asking whether our kernel or the library is faster on this processor, for a kind of call."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.kernels import calibration
from torch_backprop.kernels.cpu.runtime.simd import TARGET

# How much slower ours may be. A trial's tensors are warm, which flatters a library that copies its operands.
FAVOURED, EVEN, HANDICAPPED, CLEARLY = 1.4, 1.05, 0.87, 0.6

_CPU = torch.device("cpu")


def ours_wins(name: str, slack: float, prepare: Callable[[], calibration.Contenders]) -> bool:
    """`prepare` makes a typical call of this kind, so that the answer does not depend on which call came first."""
    if paths.forced():
        return True
    name = f"{name}, {torch.get_num_threads()} threads{'' if torch.backends.mkldnn.enabled else ', without oneDNN'}"
    return calibration.ours_wins(str(TARGET), name, _CPU, slack, prepare)


def noise(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=_CPU)


def scaled(count: int) -> int:
    """A batch that gives each thread as much work as `count` gives each of two, within reason."""
    return count * min(max(torch.get_num_threads() // 2, 1), 8)


def nearest(value: float, *typical: int) -> int:
    """By ratio."""
    return min(typical, key=lambda each: max(each / value, value / each))

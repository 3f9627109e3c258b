"""Fast paths. Each stands in for one formula in `layers/` or `losses/`, and knows nothing of autograd.

This module holds only the decorators that formulas wear, and bit packing. Numba is imported when a kernel first runs.
"""

from torch_backprop.kernels.bits import pack, unpack
from torch_backprop.kernels.formulas import pointwise
from torch_backprop.kernels.fusion import fusible
from torch_backprop.kernels.registry import accelerated
from torch_backprop.kernels.written import Positions

__all__ = ["Positions", "accelerated", "fusible", "pack", "pointwise", "unpack"]

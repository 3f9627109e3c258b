"""The CPU back end: Numba kernels on explicit vectors. Importing it declares them."""

# ruff: noqa: F401

from torch_backprop.kernels.cpu import (
    attention,
    cross_entropy,
    embedding,
    fused,
    packing,
    permutation,
    pooling,
    recurrent,
    resampling,
    softmax,
)
from torch_backprop.kernels.cpu.convolution import methods, widening
from torch_backprop.kernels.cpu.matmul import product
from torch_backprop.kernels.cpu.norms import plan as _norms
from torch_backprop.kernels.cpu.pointwise import composition, fusion
from torch_backprop.kernels.cpu.runtime import pages

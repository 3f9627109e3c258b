"""The CUDA back end: Triton kernels. Importing it declares them."""

# ruff: noqa: F401

from torch_backprop.kernels.triton import cross_entropy, masks, pointwise, pooling, softmax
from torch_backprop.kernels.triton.norms import plan

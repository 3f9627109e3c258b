"""Stand-ins made of PyTorch's ops, for any device: its fused ops, and our formulas cut into blocks to save memory."""

# ruff: noqa: F401

from torch_backprop.kernels.aten import (
    attention,
    embedding,
    fused,
    linear,
    margin,
    norms,
    pointwise,
    pooling,
    resampling,
)

"""PyTorch's fused ops, which stand in on an accelerator, where each step of a formula would be a launch."""

# ruff: noqa: F401

from torch_backprop.kernels.aten.fused import activations, cross_entropy, dropout, linear, norms, resampling, sequences

"""Stand-ins made of PyTorch's ops, for any device: its fused ops, and our formulas cut into blocks to save memory."""

from torch_backprop.kernels.aten import attention, embedding, linear, norms, pointwise, pooling, resampling  # noqa: F401

"""`torch.nn.functional`, with our twins in place of PyTorch's. Every other name is PyTorch's own."""

# ruff: noqa: F401, F403
# mypy: disable-error-code="assignment, no-redef"

from torch.nn.functional import *

# isort: split
from torch_backprop.layers.activation import relu, sigmoid, softplus, tanh
from torch_backprop.layers.arithmetic import add, add_, multiply, multiply_
from torch_backprop.layers.convolution import conv1d, conv2d, conv3d
from torch_backprop.layers.dropout import dropout
from torch_backprop.layers.linear import linear
from torch_backprop.layers.normalization import batch_norm
from torch_backprop.layers.padding import pad
from torch_backprop.layers.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from torch_backprop.layers.shape import cat, flatten
from torch_backprop.layers.softmax import log_softmax, softmax
from torch_backprop.losses.binary import binary_cross_entropy, binary_cross_entropy_with_logits
from torch_backprop.losses.classification import cross_entropy, nll_loss
from torch_backprop.losses.divergence import kl_div
from torch_backprop.losses.regression import mse_loss

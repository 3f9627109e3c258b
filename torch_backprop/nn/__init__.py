"""`torch.nn`, with our twins in place of PyTorch's. Every other name is PyTorch's own."""

# ruff: noqa: F401, F403
# mypy: disable-error-code="assignment, no-redef"

from typing import Any

import torch.nn
from torch.nn import *

# isort: split
import torch_backprop.nn.functional as functional
from torch_backprop.layers.activation import ReLU, Sigmoid, Softplus, Tanh
from torch_backprop.layers.arithmetic import Add, Multiply
from torch_backprop.layers.convolution import Conv1d, Conv2d, Conv3d
from torch_backprop.layers.dropout import Dropout
from torch_backprop.layers.linear import Linear
from torch_backprop.layers.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d
from torch_backprop.layers.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from torch_backprop.layers.shape import Flatten
from torch_backprop.layers.softmax import LogSoftmax, Softmax
from torch_backprop.losses.binary import BCELoss, BCEWithLogitsLoss
from torch_backprop.losses.classification import CrossEntropyLoss, NLLLoss
from torch_backprop.losses.divergence import KLDivLoss
from torch_backprop.losses.regression import MSELoss


def __getattr__(name: str) -> Any:
    return getattr(torch.nn, name)

"""`torch.nn`, with our twins in place of PyTorch's. Every other name is PyTorch's own."""

# ruff: noqa: F401, F403
# mypy: disable-error-code="assignment, no-redef"

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # type checkers keep a name's first meaning
    import torch_backprop.nn.functional as functional

import torch.nn
from torch.nn import *

# isort: split
import torch_backprop.nn.functional as functional
from torch_backprop.core.twin_modules import register as _register
from torch_backprop.layers.arithmetic import Add, Multiply
from torch_backprop.layers.average_pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
)
from torch_backprop.layers.clipping import Hardshrink, Hardsigmoid, Hardswish, Hardtanh, ReLU6, Softshrink, Tanhshrink
from torch_backprop.layers.convolution import Conv1d, Conv2d, Conv3d
from torch_backprop.layers.dropout import Dropout, Dropout1d, Dropout2d, Dropout3d
from torch_backprop.layers.embedding import Embedding, EmbeddingBag
from torch_backprop.layers.exponentials import CELU, ELU, SELU, Softplus
from torch_backprop.layers.gates import GELU, GLU, Mish, SiLU
from torch_backprop.layers.interpolation import Upsample, UpsamplingBilinear2d, UpsamplingNearest2d
from torch_backprop.layers.lengths import LocalResponseNorm, PairwiseDistance
from torch_backprop.layers.linear import Bilinear, Linear
from torch_backprop.layers.max_pooling import (
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from torch_backprop.layers.multihead import MultiheadAttention
from torch_backprop.layers.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from torch_backprop.layers.padding import (
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)
from torch_backprop.layers.rectifiers import LeakyReLU, PReLU, ReLU, RReLU, Threshold
from torch_backprop.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from torch_backprop.layers.shape import Flatten, PixelShuffle, PixelUnshuffle
from torch_backprop.layers.sigmoids import LogSigmoid, Sigmoid, Softsign, Tanh
from torch_backprop.layers.softmax import LogSoftmax, Softmax, Softmin
from torch_backprop.layers.steps import Round, Sign, Step
from torch_backprop.layers.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from torch_backprop.layers.transposed_convolution import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from torch_backprop.losses.binary import BCELoss, BCEWithLogitsLoss, MultiLabelSoftMarginLoss
from torch_backprop.losses.classification import CrossEntropyLoss, NLLLoss
from torch_backprop.losses.divergence import KLDivLoss
from torch_backprop.losses.likelihood import GaussianNLLLoss, PoissonNLLLoss
from torch_backprop.losses.margin import MarginRankingLoss, MultiLabelMarginLoss, MultiMarginLoss, SoftMarginLoss
from torch_backprop.losses.regression import HuberLoss, L1Loss, MSELoss, SmoothL1Loss
from torch_backprop.losses.similarity import (
    CosineEmbeddingLoss,
    HingeEmbeddingLoss,
    TripletMarginLoss,
    TripletMarginWithDistanceLoss,
)

if hasattr(torch.nn, "LinearCrossEntropyLoss"):
    from torch_backprop.losses.linear_cross_entropy import LinearCrossEntropyLoss

_register(globals())


def __getattr__(name: str) -> Any:
    return getattr(torch.nn, name)

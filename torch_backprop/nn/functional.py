"""`torch.nn.functional`, with our twins in place of PyTorch's. Every other name is PyTorch's own."""

# ruff: noqa: F401, F403
# mypy: disable-error-code="assignment, no-redef"

from torch.nn.functional import *

# isort: split
from torch_backprop.layers.arithmetic import add, add_, multiply, multiply_
from torch_backprop.layers.attention import scaled_dot_product_attention
from torch_backprop.layers.average_pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
)
from torch_backprop.layers.clipping import hardshrink, hardsigmoid, hardswish, hardtanh, relu6, softshrink, tanhshrink
from torch_backprop.layers.convolution import conv1d, conv2d, conv3d
from torch_backprop.layers.dropout import dropout, dropout1d, dropout2d, dropout3d
from torch_backprop.layers.embedding import embedding, embedding_bag
from torch_backprop.layers.exponentials import celu, elu, selu, softplus
from torch_backprop.layers.gates import gelu, glu, mish, silu
from torch_backprop.layers.interpolation import interpolate
from torch_backprop.layers.lengths import local_response_norm, normalize, pairwise_distance
from torch_backprop.layers.linear import bilinear, linear, matmul
from torch_backprop.layers.max_pooling import (
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from torch_backprop.layers.multihead import multi_head_attention_forward
from torch_backprop.layers.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from torch_backprop.layers.padding import pad
from torch_backprop.layers.rectifiers import leaky_relu, prelu, relu, rrelu, threshold
from torch_backprop.layers.recurrent import (
    gru,
    gru_cell,
    lstm,
    lstm_cell,
    rnn_relu,
    rnn_relu_cell,
    rnn_tanh,
    rnn_tanh_cell,
)
from torch_backprop.layers.shape import cat, flatten, pixel_shuffle, pixel_unshuffle
from torch_backprop.layers.sigmoids import logsigmoid, sigmoid, softsign, tanh
from torch_backprop.layers.softmax import log_softmax, softmax, softmin
from torch_backprop.layers.steps import round, sign, step
from torch_backprop.layers.transposed_convolution import conv_transpose1d, conv_transpose2d, conv_transpose3d
from torch_backprop.losses.binary import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    multilabel_soft_margin_loss,
)
from torch_backprop.losses.classification import cross_entropy, nll_loss
from torch_backprop.losses.divergence import kl_div
from torch_backprop.losses.likelihood import gaussian_nll_loss, poisson_nll_loss
from torch_backprop.losses.linear_cross_entropy import linear_cross_entropy
from torch_backprop.losses.margin import (
    margin_ranking_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    soft_margin_loss,
)
from torch_backprop.losses.regression import huber_loss, l1_loss, mse_loss, smooth_l1_loss
from torch_backprop.losses.similarity import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)

"""`torch.nn.functional`, with our twins in place of PyTorch's. Every other name is PyTorch's own."""

# ruff: noqa: F401, F403
# mypy: disable-error-code="assignment, no-redef"

from torch.nn.functional import *

# isort: split
from torch_backprop.twins.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    round,
    rrelu,
    selu,
    sigmoid,
    sign,
    silu,
    softmax,
    softmin,
    softplus,
    softshrink,
    softsign,
    step,
    tanh,
    tanhshrink,
    threshold,
)
from torch_backprop.twins.arithmetic import add, add_, cat, flatten, multiply, multiply_
from torch_backprop.twins.attention import scaled_dot_product_attention
from torch_backprop.twins.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from torch_backprop.twins.dropout import dropout, dropout1d, dropout2d, dropout3d
from torch_backprop.twins.embedding import embedding, embedding_bag
from torch_backprop.twins.linear import bilinear, linear, matmul
from torch_backprop.twins.losses.classification import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    linear_cross_entropy,
    multilabel_soft_margin_loss,
    nll_loss,
)
from torch_backprop.twins.losses.margin import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    soft_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from torch_backprop.twins.losses.regression import (
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    poisson_nll_loss,
    smooth_l1_loss,
)
from torch_backprop.twins.multihead import multi_head_attention_forward
from torch_backprop.twins.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    normalize,
    pairwise_distance,
    rms_norm,
)
from torch_backprop.twins.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from torch_backprop.twins.recurrent import (
    gru,
    gru_cell,
    lstm,
    lstm_cell,
    rnn_relu,
    rnn_relu_cell,
    rnn_tanh,
    rnn_tanh_cell,
)
from torch_backprop.twins.resampling import interpolate, pad, pixel_shuffle, pixel_unshuffle

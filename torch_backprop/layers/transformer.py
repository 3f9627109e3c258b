"""Transformer layers. They have no backward of their own: every step is one of our Functions."""

import functools
from typing import Any

from torch import nn

from torch_backprop.core import routed
from torch_backprop.layers.dropout import Dropout
from torch_backprop.layers.linear import Linear
from torch_backprop.layers.multihead import MultiheadAttention
from torch_backprop.layers.normalization import LayerNorm


def _with_our_layers(stock: type[nn.Module]) -> Any:
    """PyTorch's constructor, followed by turning the layers that it built into ours."""

    @functools.wraps(stock.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        twins = {kind.__bases__[0]: kind for kind in _PARTS}
        for part in self.modules():
            part.__class__ = twins.get(type(part), type(part))

    return __init__


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    __init__ = _with_our_layers(nn.TransformerEncoderLayer)
    forward = routed(nn.TransformerEncoderLayer)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    __init__ = _with_our_layers(nn.TransformerDecoderLayer)
    forward = routed(nn.TransformerDecoderLayer)


class TransformerEncoder(nn.TransformerEncoder):
    __init__ = _with_our_layers(nn.TransformerEncoder)
    forward = routed(nn.TransformerEncoder)


class TransformerDecoder(nn.TransformerDecoder):
    __init__ = _with_our_layers(nn.TransformerDecoder)


class Transformer(nn.Transformer):
    __init__ = _with_our_layers(nn.Transformer)


_PARTS = (
    Dropout,
    Linear,
    LayerNorm,
    MultiheadAttention,
    TransformerEncoderLayer,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerDecoder,
)

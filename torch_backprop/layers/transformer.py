"""Transformer layers. They have no backward of their own: every step is one of our Functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.core import twin_of, unrouted
from torch_backprop.layers.arithmetic import add
from torch_backprop.layers.dropout import Dropout
from torch_backprop.layers.linear import Linear
from torch_backprop.layers.multihead import MultiheadAttention
from torch_backprop.layers.normalization import LayerNorm


def residual(
    x: Tensor, branch: Callable[[Tensor], Tensor], norm: nn.Module, drop: nn.Module, norm_first: bool
) -> Tensor:
    return add(x, drop(branch(norm(x)))) if norm_first else norm(add(x, drop(branch(x))))


def attending(
    layer: nn.Module, memory: Tensor | None, mask: Any, padding_mask: Any, causal: bool
) -> Callable[[Tensor], Tensor]:
    def branch(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return layer(
            x, source, source, attn_mask=mask, key_padding_mask=padding_mask, need_weights=False, is_causal=causal
        )[0]

    return branch


def feed_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: layer.linear2(layer.dropout(twin_of(layer.activation)(layer.linear1(x))))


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

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if src.is_nested:  # the encoder's inference path
            return unrouted(super().forward, src, src_mask, src_key_padding_mask, is_causal)
        branch = attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = residual(src, branch, self.norm1, self.dropout1, self.norm_first)
        return residual(x, feed_forward(self), self.norm2, self.dropout2, self.norm_first)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    __init__ = _with_our_layers(nn.TransformerDecoderLayer)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        branch = attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = residual(tgt, branch, self.norm1, self.dropout1, self.norm_first)
        branch = attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x = residual(x, branch, self.norm2, self.dropout2, self.norm_first)
        return residual(x, feed_forward(self), self.norm3, self.dropout3, self.norm_first)


class TransformerEncoder(nn.TransformerEncoder):
    """In inference PyTorch skips padded positions and gives zeros there, unless it finds itself under a mode."""

    __init__ = _with_our_layers(nn.TransformerEncoder)

    @functools.wraps(nn.TransformerEncoder.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        tensors = (*args, *kwargs.values(), *self.parameters())
        if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in tensors):
            return super().forward(*args, **kwargs)
        return unrouted(super().forward, *args, **kwargs)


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

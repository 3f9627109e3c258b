"""The multi-label margin loss, so few samples at a time that their C x C pairs stay small."""

import functools

import torch
from torch import Tensor

from torch_backprop.core import formula
from torch_backprop.kernels import implements
from torch_backprop.losses.margin import multilabel_margin, multilabel_margin_slopes


def in_blocks(target: formula[..., Tensor], x: Tensor, labels: Tensor) -> Tensor:
    samples = max((1 << 20) // x.shape[1] ** 2, 1)
    return torch.cat([target.function(*block) for block in zip(x.split(samples), labels.split(samples), strict=True)])


for _target in (multilabel_margin, multilabel_margin_slopes):
    implements(_target, least=1 << 10, differentiable=True)(functools.partial(in_blocks, _target))

"""Each layer's parameter gradients without the sum over the batch, and their norms without the gradients.

N is the batch, and T the rows that one sample puts through a layer: its tokens, or its pixels.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_backprop.layers.convolution import Geometry, weight_gradient
from torch_backprop.layers.embedding import Table


class Samples(NamedTuple):
    """One argument's gradient for each sample, built on request, and perhaps a cheaper way to the squared norms."""

    build: Callable[[], Tensor]
    squares: Callable[[], Tensor] | None = None


def _pairwise(rows: Tensor) -> Tensor:
    return rows @ rows.mT


def linear(x: Tensor, dy: Tensor) -> list[Samples]:
    """x is (N, T, inputs). A sample's dweight is dy' x, and its squared norm is sum((dy dy') * (x x'))."""
    x, dy = (each.reshape(len(each), -1, each.shape[-1]) for each in (x, dy))
    (_, rows, inputs), outputs = x.shape, dy.shape[2]
    cheaper = rows * (inputs + outputs) < inputs * outputs
    squares = (lambda: (_pairwise(dy) * _pairwise(x)).sum((1, 2))) if cheaper else None
    return [Samples(lambda: dy.mT @ x, squares), Samples(lambda: dy.sum(1))]


def convolution(x: Tensor, dy: Tensor, shape: Any, geometry: Geometry) -> Samples:
    """With the samples side by side as groups, one weight gradient keeps them apart."""
    count, groups = len(x), geometry.groups

    def build() -> Tensor:
        one_dy, one_x = (each.contiguous().view(1, -1, *each.shape[2:]) for each in (dy, x))
        apart = Geometry(*geometry[:3], count * groups)
        return weight_gradient(one_dy, one_x, (count * shape[0], *shape[1:]), apart).reshape(count, *shape)

    def squares() -> Tensor:  # a linear layer on the receptive fields
        fields = F.unfold(x, shape[2:], geometry.dilation, geometry.padding, geometry.stride)
        return (_pairwise(dy.flatten(2).mT) * _pairwise(fields.mT)).sum((1, 2))

    rows, inputs = math.prod(dy.shape[2:]), math.prod(shape[1:])
    return Samples(
        build, squares if x.dim() == 4 and groups == 1 and rows * (inputs + shape[0]) < inputs * shape[0] else None
    )


def channel_sums(dy: Tensor) -> Samples:
    return Samples(lambda: dy.flatten(2).sum(2))


def embedding(ids: Tensor, dy: Tensor, table: Table) -> Samples:
    """Two rows of dy meet in the gradient only if they have the same id."""
    ids, dy = ids.reshape(len(ids), -1).long(), dy.reshape(len(dy), -1, dy.shape[-1])
    if table.scale_by_frequency:
        dy = dy / (ids[:, :, None] == ids[:, None]).sum(2, keepdim=True)
    if table.padding is not None:
        dy = torch.where(ids[:, :, None] == table.padding, 0.0, dy)

    def build() -> Tensor:
        return dy.new_zeros(len(dy), table.rows, dy.shape[2]).scatter_add_(1, ids[:, :, None].expand_as(dy), dy)

    def squares() -> Tensor:
        return (_pairwise(dy) * (ids[:, :, None] == ids[:, None])).sum((1, 2))

    return Samples(build, squares if ids.shape[1] ** 2 < table.rows * dy.shape[2] else None)


def norm(z: Tensor, dy: Tensor, shared: tuple[int, ...]) -> list[Samples]:
    """z is the normalised input, and one weight serves all along `shared`, where the batch comes first."""

    def summed(terms: Tensor) -> Tensor:
        return terms.sum(shared[1:]) if shared[1:] else terms

    return [Samples(lambda: summed(dy * z)), Samples(lambda: summed(dy))]

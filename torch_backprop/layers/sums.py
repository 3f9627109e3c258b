"""Sums that several backward passes share. Wherever forward copies a value, backward adds up its gradients."""

from collections.abc import Sequence

from torch import Tensor

from torch_backprop.kernels import pointwise


@pointwise
def itself(x: Tensor) -> Tensor:
    return x


def all_but_channels(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.dim()))


def unbroadcast(dy: Tensor, shape: Sequence[int]) -> Tensor:
    return dy if dy.shape == shape else dy.sum_to_size(shape)


def column_sums(dy: Tensor) -> Tensor:
    return itself.sum(dy, dims=(0,), keepdim=False)

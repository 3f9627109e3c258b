"""Memory layouts. Users call `.view` on outputs, so a twin must give the strides that PyTorch gives."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import private
from torch_backprop.core.paths import cached, eager

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Layout(NamedTuple):
    """The shape and strides of a tensor that fills its memory with no gap or overlap."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def matches(self, tensor: Tensor) -> bool:
        """Do the tensor's elements lie in this order? Strides along dimensions of size 1 mean nothing."""
        if tensor.shape != self.shape:
            return False
        strides = tensor.stride()
        return strides == self.strides or _same_order(self.shape, strides, self.strides)


def _same_order(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return all(size == 1 or one == other for size, one, other in zip(shape, first, second, strict=True))


@functools.lru_cache(maxsize=1024)
def _dense_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Layout, bool]:
    # An expanded dimension says nothing about order, so it keeps its place among the others.
    ordered = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim] > 0]
    moved = dict(zip(ordered, sorted(ordered, key=lambda dim: -strides[dim]), strict=True))
    order = [moved.get(dim, dim) for dim in range(len(shape))]
    channels_last = [0, *range(2, len(shape)), 1]
    if len(shape) in _CHANNELS_LAST and list(moved.values()) != ordered:
        order = channels_last if [dim for dim in channels_last if dim in moved] == list(moved.values()) else order
    dense = _strides(shape, order)
    return Layout(shape, dense), _same_order(shape, strides, dense)


def dense_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    return _dense_layout(shape, strides)[0]


def layout_like(tensor: Tensor) -> Layout:
    """The layout that an elementwise op gives its result."""
    return dense_layout(tuple(tensor.shape), tensor.stride())


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or _dense_layout(tuple(tensor.shape), tensor.stride())[1]


def is_viewable(tensor: Tensor, start: int, stop: int) -> bool:
    """Can dimensions `start` to `stop` be merged into one without a copy?"""
    merged = [dim for dim in range(start, stop) if tensor.shape[dim] > 1]
    steps = itertools.pairwise(merged)
    return all(tensor.stride(outer) == tensor.stride(inner) * tensor.shape[inner] for outer, inner in steps)


def extent(tensor: Tensor) -> int:
    """How many elements of memory lie between the tensor's first and last, both included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum([(size - 1) * stride for size, stride in steps])


def memory_format(tensor: Tensor) -> torch.memory_format:
    """The format that PyTorch's convolutions and pools read off a tensor's strides and give to their result."""
    return _memory_format(tensor.shape, tensor.stride())


@cached
def _memory_format(shape: Sequence[int], strides: Sequence[int]) -> torch.memory_format:
    dims = len(shape)
    if dims not in _CHANNELS_LAST or strides[1] == 0 or 0 in shape:
        return torch.contiguous_format
    spanned = 0
    for dim in (1, *range(dims - 1, 1, -1), 0):
        if strides[dim] < spanned or (dim == 0 and spanned == strides[1]):
            return torch.contiguous_format
        spanned = strides[dim] * shape[dim]
    return _CHANNELS_LAST[dims]


def layout_in(form: torch.memory_format, shape: Sequence[int]) -> Layout:
    dims = len(shape)
    order = range(dims) if form == torch.contiguous_format else (0, *range(2, dims), 1)
    return Layout(tuple(shape), _strides(shape, order))


def ordered_layout(shape: Sequence[int], outermost_first: Sequence[int]) -> Layout:
    return Layout(tuple(shape), _strides(shape, outermost_first))


def _strides(shape: Sequence[int], outermost_first: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(outermost_first):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def joint_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """A convolution's result is channels-last if either operand is."""
    form = memory_format(x)
    return memory_format(weight) if form == torch.contiguous_format else form


def reshaped(temporary: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a contiguous temporary. If a Function returned a true view, its output could not be edited in place."""
    return private.unsafe_view(temporary, shape)


def arranged(tensor: Tensor, form: torch.memory_format, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in this format. It is no view, so a Function may return it."""
    if form != torch.contiguous_format and private.transforms_active():  # vmap knows no other format
        form = torch.contiguous_format
    return tensor.clone(memory_format=form) if dtype in (None, tensor.dtype) else tensor.to(dtype, memory_format=form)


def in_format(temporary: Tensor, form: torch.memory_format) -> Tensor:
    """A contiguous tensor that is no view, or a copy of it, in this format."""
    return temporary if form == torch.contiguous_format else arranged(temporary, form)


def in_its_format(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, that is contiguous or channels-last as `memory_format` decides."""
    if tensor.is_contiguous() or private.transforms_active():
        return tensor
    return tensor.contiguous(memory_format=memory_format(tensor))


def is_channels_last(tensor: Tensor) -> bool:
    """Unlike `memory_format`, this ignores the strides of dimensions of size 1."""
    form = _CHANNELS_LAST.get(tensor.dim())
    return form is not None and not private.transforms_active() and tensor.is_contiguous(memory_format=form)


def zeros_for(shape: Sequence[int], values: Tensor, indices: Tensor) -> Tensor:
    """Zeros to add `values` into, in place, at `indices`. Under vmap they must be batched if either of those is."""
    if private.transforms_active():
        values = values.new_zeros(()) * indices.new_zeros(())
    return values.new_zeros(shape)


def laid_out_like(y: Tensor, leader: Tensor) -> Tensor:
    """`y`, or a copy of it. Of several operands in different layouts, PyTorch's result follows one."""
    if y.shape != leader.shape or not eager() or 0 in leader.stride() or (layout := layout_like(leader)).matches(y):
        return y
    return y.new_empty_strided(*layout).copy_(y)


def in_order(tensor: Tensor, outermost_first: Sequence[int] | None) -> Tensor:
    """A copy, no view, whose dimensions lie in memory in this order. None means contiguous."""
    if outermost_first is None or private.transforms_active():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(tensor.shape, _strides(tensor.shape, outermost_first)).copy_(tensor)

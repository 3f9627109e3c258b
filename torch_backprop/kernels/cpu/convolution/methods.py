"""Which kernel runs a convolution: the one of ours that suits it, if that outruns the library on this machine."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core.layout import joint_format, memory_format
from torch_backprop.kernels import WITH_BFLOAT16, Planner, calibration, implements
from torch_backprop.kernels.aten.linear import vendor_weight_gradient
from torch_backprop.kernels.cpu.convolution import grouped, one_by_one
from torch_backprop.kernels.cpu.convolution.im2col import plan as im2col
from torch_backprop.kernels.cpu.convolution.winograd import plan as winograd
from torch_backprop.kernels.cpu.runtime import choosing
from torch_backprop.kernels.cpu.runtime.images import Images, fresh, images
from torch_backprop.kernels.cpu.runtime.recording import Recorder, recorded
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers import convolution as formulas
from torch_backprop.layers.convolution import Geometry
from torch_backprop.memory.deferred import Deferred

_TRIAL_MULTIPLICATIONS, _TRIAL_ELEMENTS = 1 << 29, 1 << 20  # too large for a core's own cache, as real layers are


def _method(
    x: Tensor, weight_shape: Sequence[int], y_shape: Sequence[int], geometry: Geometry, form: torch.memory_format
) -> Any:
    """The one of ours that suits these shapes best."""
    (outputs, inputs), taps, half = weight_shape[:2], math.prod(weight_shape[2:]), x.dtype is torch.bfloat16
    if geometry.groups > 1 and inputs in grouped.WIDTHS and outputs == inputs * geometry.groups and x.dim() <= 4:
        return grouped
    if winograd.suits(weight_shape, y_shape, geometry):
        return winograd
    is_linear = taps == max(*geometry.stride, geometry.groups) == 1 and not any(geometry.padding)
    if is_linear and not half and (math.prod(y_shape[2:]) == 1 or form != torch.contiguous_format):
        return one_by_one
    return im2col if form == torch.contiguous_format and not half else None


class Kind(NamedTuple):
    """A convolution rounded to one of a few typical ones, on which our method is timed beside the library."""

    method: Any
    dtype: torch.dtype
    form: torch.memory_format
    inputs: int  # in a group
    outputs: int
    groups: int
    taps: int  # along each side, as the rest are
    stride: int
    side: int  # of the output

    def __str__(self) -> str:
        return " ".join([self.method.__name__.partition("convolution.")[2], *map(str, self[1:])])

    def example(self) -> tuple[Tensor, Tensor, Tensor, Geometry]:
        """x, the weight, dy, and their geometry."""
        geometry = Geometry((self.stride,) * 2, ((self.taps - 1) // 2,) * 2, (1, 1), self.groups)
        weight = choosing.noise(self.groups * self.outputs, self.inputs, self.taps, self.taps, dtype=self.dtype)
        channels = self.groups * max(self.inputs * self.stride**2, self.outputs)
        pixels = min(_TRIAL_MULTIPLICATIONS // weight.numel(), _TRIAL_ELEMENTS // channels)
        count = choosing.scaled(min(max(pixels // self.side**2, 2), 128))
        x = choosing.noise(count, self.groups * self.inputs, *[self.side * self.stride] * 2, dtype=self.dtype)
        dy = choosing.noise(*geometry.output_shape(x.shape, weight.shape), dtype=self.dtype)
        return x.contiguous(memory_format=self.form), weight, dy.contiguous(memory_format=self.form), geometry


def _kind(x: Tensor, weight_shape: Sequence[int], y_shape: Sequence[int], geometry: Geometry, form: Any) -> Kind | None:
    if (method := _method(x, weight_shape, y_shape, geometry, form)) is None:
        return None
    nearest, groups, stride = choosing.nearest, geometry.groups, choosing.nearest(max(geometry.stride), 1, 2)
    inputs, outputs = nearest(weight_shape[1], 3, 8, 32, 128), nearest(weight_shape[0] // groups, 8, 32, 128)
    narrow = weight_shape[1], weight_shape[1], 96 // weight_shape[1]
    inputs, outputs, groups = narrow if method is grouped else (inputs, outputs, nearest(groups, 1, 4))
    taps = weight_shape[2] if method is winograd else nearest(math.prod(weight_shape[2:]) ** 0.5, 1, 3, 5, 7)
    form = form if form == torch.contiguous_format else torch.channels_last
    return Kind(
        method, x.dtype, form, inputs, outputs, groups, taps, stride, nearest(math.prod(y_shape[2:]) ** 0.5, 1, 10, 32)
    )


def _run(name: str, method: Any, form: torch.memory_format, first: Tensor, second: Tensor, *rest: Any) -> Tensor:
    """One of the three formulas, by this method."""
    geometry, run = rest[-1], getattr(method, name)
    if name == "weight_gradient":
        return run(_operand(first, method), _operand(second, method), tuple(rest[0]), geometry)
    shape = geometry.output_shape(first.shape, second.shape) if name == "convolve" else rest[1]
    return run(_operand(first, method), second, _bias(rest[0], first), geometry, fresh(shape, form, first.dtype))


def _is_faster(name: str, kind: Kind | None) -> bool:
    def prepare() -> calibration.Contenders:
        assert kind is not None
        x, weight, dy, geometry = kind.example()
        calls: dict[str, Any] = {
            "convolve": ((x, weight, None, geometry), formulas.convolve.function),
            "convolve_transposed": ((dy, weight, None, x.shape, geometry), formulas.convolve_transposed.function),
            "weight_gradient": ((dy, x, weight.shape, geometry), vendor_weight_gradient),
        }
        given, library = calls[name]
        ours = Recorder(functools.partial(_run, name, kind.method, kind.form), ())
        return lambda: ours(*given), lambda: library(*given)

    return kind is not None and choosing.ours_wins(f"{name} {kind}", choosing.FAVOURED, prepare)


def _if_faster(name: str, kind: Kind | None, form: torch.memory_format, *args: Any) -> Tensor:
    return _run(name, kind.method, form, *args) if kind and _is_faster(name, kind) else NotImplemented


def gives_channels_last_lines(weight: Tensor) -> bool:
    """PyTorch convolves lines as images of one row, so such a weight decides the result's strides."""
    return weight.dim() == 3 and memory_format(weight.unsqueeze(2)) == torch.channels_last


def _operand(tensor: Tensor, method: Any) -> Images:
    batch = images(tensor)
    return images(tensor.contiguous()) if method is im2col and batch.pixel_step != 1 else batch


def _bias(bias: Tensor | None, x: Tensor) -> Tensor:
    return x.new_empty(0) if bias is None else bias.contiguous()


@implements(formulas.convolve, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    shape, form = geometry.output_shape(x.shape, weight.shape), joint_format(x, weight)
    kind = None if gives_channels_last_lines(weight) else _kind(x, weight.shape, shape, geometry, form)
    return _if_faster("convolve", kind, form, x, weight, bias, geometry)


@implements(formulas.convolve_transposed, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def convolve_transposed(
    dy: Tensor, weight: Tensor, bias: Tensor | None, shape: Sequence[int], geometry: Geometry
) -> Tensor:
    form = joint_format(dy, weight)
    kind = None if gives_channels_last_lines(weight) else _kind(dy, weight.shape, dy.shape, geometry, form)
    return _if_faster("convolve_transposed", kind, form, dy, weight, bias, shape, geometry)


@implements(formulas.weight_gradient, device="cpu", dtypes=WITH_BFLOAT16, least=1 << 10)
@recorded
def weight_gradient(dy: Tensor, x: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    form = joint_format(x, dy)
    return _if_faster("weight_gradient", _kind(x, shape, dy.shape, geometry, form), form, dy, x, shape, geometry)


@implements(formulas.weight_gradient, device="cpu", dtypes=WITH_BFLOAT16, fuses=True)
@Planner
def fused_weight_gradient(dy: Tensor, x: Deferred, shape: Sequence[int], geometry: Geometry) -> Any:
    """A replayed x is computed a block at a time. One of its operands that lies as it does stands in its place.

    Only that one is prefetched, so a chain with many such is quicker in a pass of its own.
    """
    expression = x.expression
    alike = [isinstance(each, Tensor) and expression.layout.matches(each) for each in x.operands]
    if not 1 <= sum(alike) <= 2 or (like := x.operands[at := alike.index(True)]).dtype is not expression.dtype:
        raise Unsuitable
    kind = _kind(like, shape, dy.shape, geometry, joint_format(like, dy))
    reads_once = math.prod(shape[2:]) == max(geometry.stride) == 1 and not any(geometry.padding)
    method = kind and kind.method
    if not (like.is_contiguous() and (method is grouped or (method is im2col and reads_once))):
        raise Unsuitable
    if not _is_faster("weight_gradient", kind):
        raise Unsuitable

    def kernel(dy: Tensor, like: Tensor, producer: Tensor) -> Tensor:
        return method.weight_gradient(_operand(dy, method), images(like), tuple(shape), geometry, producer)

    recorder = Recorder(kernel, ())
    return lambda dy, x, *_: recorder(dy, x.operands[at], expression.producer(x.operands))

"""Cross-entropy and negative log-likelihood for class labels, on the lines of `softmax.py`."""

from typing import Any, NamedTuple

from torch import Tensor

from torch_backprop.kernels import FLOAT32, implements
from torch_backprop.kernels.cpu.runtime import allocation, simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.launch import Kernel
from torch_backprop.kernels.cpu.runtime.recording import recorded
from torch_backprop.kernels.cpu.runtime.scanning import is_finite
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, Vector, inlined, load, where
from torch_backprop.kernels.cpu.runtime.vector_math import log
from torch_backprop.kernels.cpu.softmax import Line, Lines, along, exponentials, line_at, my_lines, present, read, write
from torch_backprop.losses import classification as formulas
from torch_backprop.losses.classification import Options

_LONG = 1 << 11


class Labels(NamedTuple):
    classes: Any
    weight: Any  # empty for none
    ignored: int
    smoothing: float
    mean: int
    logits: int  # or else x holds log-probabilities


@inlined
def _weight_of(labels: Labels, label: int) -> float:
    return labels.weight[label] if len(labels.weight) else simd.ONE


@inlined
def _class_weights(labels: Labels, line: Line, vector: int) -> Vector:
    if line.shrink and len(labels.weight):
        return load(labels.weight, vector * LANES, len(labels.weight) - vector * LANES)
    return simd.splat(_weight_of(labels, vector))


@inlined
def _in_range(labels: Labels, lines: Lines) -> bool:
    wrong = 0
    for label in labels.classes:
        wrong += (label != labels.ignored) & ((label < 0) | (label >= lines.size))
    return wrong == 0


@inlined
def _divisor(labels: Labels) -> float:
    total = 0.0
    for label in labels.classes:
        total += 0.0 if label == labels.ignored else _weight_of(labels, label)
    return total if labels.mean else 1.0


@inlined
def _samples(lines: Lines, line: Line) -> tuple[int, int]:
    """The line's first label, and how many it has."""
    first = line.start // (lines.size * lines.inner) * lines.inner + line.start % lines.inner
    return first, 1 if line.shrink else min(line.lanes, LANES)


@inlined
def _is_ignored(labels: Labels, lines: Lines, number: int) -> bool:
    return lines.inner == 1 and labels.classes[number] == labels.ignored


@inlined
def _my_lines(lines: Lines, part: int, parts: int) -> tuple[int, int, int]:
    """Ignored labels come in runs, so threads take long rows in turn."""
    if lines.inner == 1 and lines.size >= _LONG:
        return part, lines.outer, parts
    first, last = my_lines(lines, part, parts)
    return first, last, 1


@Kernel
def _losses(
    part: int, parts: int, x: Array, labels: Labels, losses: Array, lines: Lines, buffer: Array, lanes: Array
) -> bool:
    if not _in_range(labels, lines):
        return True
    for number in range(*_my_lines(lines, part, parts)):
        if _is_ignored(labels, lines, number):
            losses[number] = 0.0
            continue
        line = line_at(lines, number)
        peak = log_total = uniform = simd.splat(0.0)
        if labels.logits:
            peak, total = exponentials(x, line, buffer)
            log_total = log(total)
        for vector in range(line.vectors if labels.smoothing else 0):
            log_p = where(present(line, vector), read(x, line, vector) - peak - log_total, 0.0)
            uniform += log_p * _class_weights(labels, line, vector)
        simd.store_each(lanes, 0, LANES, LANES, (peak, log_total, along(line, uniform)))
        first, count = _samples(lines, line)
        for lane in range(count):
            label, loss = labels.classes[first + lane], 0.0
            if label != labels.ignored:
                log_p_label = x[line.start + label * lines.inner + lane] - lanes[lane] - lanes[LANES + lane]
                loss = -(1 - labels.smoothing) * _weight_of(labels, label) * log_p_label
                loss -= labels.smoothing * lanes[2 * LANES + lane] / lines.size
            losses[first + lane] = loss
    return False


@Kernel
def _reduce(part: int, parts: int, losses: Array, labels: Labels, loss: Array) -> None:
    total = 0.0
    for each in losses:
        total += each
    loss[0] = total / _divisor(labels)


@Kernel
def _backward(
    part: int, parts: int, dloss: Array, x: Array, labels: Labels, dx: Array, lines: Lines, buffer: Array, lanes: Array
) -> bool:
    if not _in_range(labels, lines):
        return True
    divisor, all_weights = _divisor(labels), 0.0 if len(labels.weight) else lines.size
    for each in labels.weight:
        all_weights += each
    for number in range(*_my_lines(lines, part, parts)):
        line = line_at(lines, number)
        first, count = _samples(lines, line)
        for lane in range(count):  # the target's mass on the label, and on each class
            label, at = labels.classes[first + lane], first + lane if len(dloss) > 1 else 0
            pull = 0.0 if label == labels.ignored else dloss[at] / divisor
            lanes[lane] = 0.0 if label == labels.ignored else pull * (1 - labels.smoothing) * _weight_of(labels, label)
            lanes[LANES + lane] = pull * labels.smoothing / lines.size
        if labels.logits and not (_is_ignored(labels, lines, number) and is_finite(x, line.start, lines.size)):
            q_label, q_uniform = along(line, load(lanes, 0, count)), along(line, load(lanes, LANES, count))
            scale = (q_label + q_uniform * all_weights) / exponentials(x, line, buffer)[1]
            for vector in range(line.vectors):
                value = load(buffer, vector * LANES, LANES) * scale
                if labels.smoothing:
                    value -= q_uniform * _class_weights(labels, line, vector)
                write(dx, line, vector, value)
        else:
            for vector in range(line.vectors):
                write(dx, line, vector, simd.splat(0.0))
        for lane in range(count):
            if labels.classes[first + lane] != labels.ignored:
                dx[line.start + labels.classes[first + lane] * lines.inner + lane] -= lanes[lane]
    return False


def _labels(like: Tensor, labels: Tensor, weight: Tensor | None, options: Options, logits: bool) -> Labels:
    weight = like.new_empty(0) if weight is None else weight.contiguous()
    smoothing, mean = float(options.smoothing), options.reduction == "mean"
    return Labels(labels.contiguous(), weight, int(options.ignore_index), smoothing, mean, logits)


def _run_forward(x: Tensor, labels: Labels, reduction: str) -> Any:
    lines, losses = Lines.of(x, 1), allocation.dense(*labels.classes.shape)
    if not _losses(lines.parts(), x.contiguous(), labels, losses, lines, lines.scratch(), Scratch(3 * LANES)):
        return NotImplemented
    if reduction == "none":
        return losses
    _reduce(1, losses, labels, loss := allocation.dense())
    return loss


def _run_backward(dloss: Tensor, x: Tensor, shape: Any, labels: Labels) -> Any:
    dx = allocation.dense(*shape)
    lines = Lines.of(dx, 1)
    scratch = lines.scratch(), Scratch(2 * LANES)
    return dx if _backward(lines.parts(), dloss.contiguous(), x, labels, dx, lines, *scratch) else NotImplemented


@implements(formulas.label_cross_entropy, device="cpu", dtypes=FLOAT32, least=1 << 7)
@recorded
def label_cross_entropy(x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    return _run_forward(x, _labels(x, labels, weight, options, logits=True), options.reduction)


@implements(formulas.label_cross_entropy_backward, device="cpu", dtypes=FLOAT32, least=1 << 7)
@recorded
def label_cross_entropy_backward(
    dloss: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    return _run_backward(dloss, x.contiguous(), x.shape, _labels(x, labels, weight, options, logits=True))


@implements(formulas.nll, device="cpu", dtypes=FLOAT32, least=1 << 7)
@recorded
def nll(x: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    if not x.is_contiguous():  # a copy would read far more than the formula does
        return NotImplemented
    return _run_forward(x, _labels(x, labels, weight, options, logits=False), options.reduction)


@implements(formulas.nll_backward, device="cpu", dtypes=FLOAT32, least=16)
@recorded
def nll_backward(dloss: Tensor, shape: Any, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    return _run_backward(dloss, dloss.new_empty(0), shape, _labels(dloss, labels, weight, options, logits=False))

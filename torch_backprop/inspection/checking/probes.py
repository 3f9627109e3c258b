"""What finite differences cannot see: how backward treats state, memory layout, its inputs and a lower precision."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_backprop.inspection.checking.report import Finding, one_line, percent
from torch_backprop.inspection.checking.subject import Gradients, Noise, Point, Subject, size_of


def _tremor(point: Point) -> float:
    """A relative change somewhat above the rounding of the coarsest dtype."""
    floats = [x for x in point if x.is_floating_point()]
    epsilon = max(torch.finfo(x.dtype).eps for x in floats)
    if epsilon > 1e-10 and any(x.is_cuda for x in floats):  # products may round to TF32
        epsilon = max(epsilon, torch.finfo(torch.float16).eps)
    return max(2 * epsilon, epsilon**0.7)


def _unchanged(now: Tensor, before: Tensor) -> bool:
    return now.shape == before.shape and bool(((now == before) | (before != before)).all())


def _with_gaps(dy: Tensor) -> Tensor:
    """The same values, with the dimensions in reverse order in memory, and every other element unused."""
    strided = dy.new_zeros(*reversed(dy.shape), 2)[..., 0]
    return strided.permute(tuple(reversed(range(dy.dim())))).copy_(dy)


class Probes:
    """An honest difference is no larger than what a tremor in the inputs causes, through rounding and kinks."""

    def __init__(self, subject: Subject, point: Point, dy: Point, noise: Noise) -> None:
        self.subject, self.point, self.noise = subject, point, noise
        self.dy = [each.to(y.dtype) for each, y in zip(dy, subject.call(point).outputs, strict=True)]
        self.expected, tremor = subject.gradients(point, self.dy), _tremor(point)
        self.allowed = [4 * tremor * size_of(gradient) for gradient in self.expected]
        for _ in range(2):
            shaken = subject.gradients(self._scaled(point, tremor), [each * (1 - tremor) for each in self.dy])
            self.allowed = [
                allowed if gradient is None or other is None else allowed + 2 * size_of(gradient - other)
                for allowed, gradient, other in zip(self.allowed, self.expected, shaken, strict=True)
            ]

    def _scaled(self, point: Point, most: float) -> Point:
        wanted = self.subject.wanted
        return [
            (x * self.noise.uniform(x, 0, most).neg().add(1)).to(x.dtype) if slot in wanted else x
            for slot, x in enumerate(point)
        ]

    def differences(self, got: Gradients, expected: Gradients, cause: str, words: str) -> Iterator[Finding]:
        for name, one, other, allowed in zip(self.subject.names, got, expected, self.allowed, strict=True):
            if other is not None and other.isfinite().all():
                gap = size_of(other if one is None else one - other)
                if not gap <= allowed and allowed == allowed:
                    error = gap / (size_of(other) or gap)
                    change = f"changes by {percent(error)}" if gap == gap else "becomes NaN"
                    yield Finding(
                        name, cause, f"The gradient of {name} {change} {words}", error if gap == gap else None
                    )

    def run(self) -> Iterator[Finding]:
        probes: list[tuple[Callable[[], Iterator[Finding]], str, str]] = [
            (
                self._writes,
                "writes into a saved tensor",
                "A second backward pass raises {}. The first changed or dropped what was saved.",
            ),
            (self._second_call, "keeps state", "Backward raises {} after a second call. It keeps state between calls."),
            (self._strides, "dy's layout", "Backward raises {} when dy is not contiguous. Use .reshape, not .view."),
            (self._expanded, "dy's layout", "Backward raises {} when dy is expanded, as it is after .sum()."),
        ]
        for probe, cause, message in probes:
            try:
                yield from probe()
            except Exception as error:
                if "donated buffer" not in str(error):  # torch.compile allows one pass only
                    yield Finding("dy" if "dy" in cause else "", cause, message.format(one_line(error)))

    def _writes(self) -> Iterator[Finding]:
        call, dy = self.subject.call(self.point), [each.clone() for each in self.dy]
        names = [*self.subject.names, *["the output"] * len(call.outputs)]
        watched = [*call.given, *call.outputs]
        before = [tensor.detach().clone() for tensor in watched]
        self.subject.backward(call, dy, retain_graph=True)
        if not all(map(_unchanged, dy, self.dy)):
            words = "Backward writes into dy, which other nodes may share, as the two sides of an addition do."
            yield Finding("dy", "writes into dy", words)
        for slot, (name, now, old) in enumerate(zip(names, watched, before, strict=True)):
            is_buffer = self.subject.inputs <= slot < len(call.given) and slot not in self.subject.wanted
            if not (is_buffer or _unchanged(now, old)):
                yield Finding(
                    name, "writes into a saved tensor", f"Backward overwrites {name}, which others may still need."
                )
        again = self.subject.backward(call, [each.clone() for each in self.dy])
        words = "in a second backward pass: the first overwrites a saved tensor."
        yield from self.differences(again, self.expected, "writes into a saved tensor", words)

    def _second_call(self) -> Iterator[Finding]:
        first = self.subject.call(self.point)
        try:
            self.subject.call(self._scaled(self.point, 0.5), seed=1)
        except (RuntimeError, ValueError, AssertionError):  # that left its domain
            self.subject.call(self.point, seed=1)
        got = self.subject.backward(first, [each.clone() for each in self.dy])
        words = "if another call comes before backward. It keeps state between calls, which belongs on ctx."
        yield from self.differences(got, self.expected, "keeps state", words)

    def _strides(self) -> Iterator[Finding]:
        got = self.subject.backward(self.subject.call(self.point), [_with_gaps(each) for each in self.dy])
        yield from self.differences(got, self.expected, "dy's layout", "when dy is not contiguous.")

    def _expanded(self) -> Iterator[Finding]:
        expected = self.subject.gradients(self.point, [torch.ones_like(each) for each in self.dy])
        got = self.subject.backward(
            self.subject.call(self.point), [each.new_ones(()).expand_as(each) for each in self.dy]
        )
        allowed = self.allowed  # a constant dy adds up where a random one cancels
        self.allowed = [
            each + 4 * _tremor(self.point) * size_of(size) for each, size in zip(allowed, expected, strict=True)
        ]
        yield from self.differences(got, expected, "dy's layout", "when dy is expanded, as it is after .sum().")

"""From a wrong gradient to its likely cause. Each guess is a correction, tested against the measured slopes."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.inspection.checking import points
from torch_backprop.inspection.checking.differences import Site, Slopes
from torch_backprop.inspection.checking.subject import replaced, size_of

_DIRECTIONS = 8  # enough that no guess fits by chance
_MOST_OTHERS = 8


class Cause(NamedTuple):
    name: str
    words: str


def likely_cause(site: Site, slot: int, errors: dict[str, float]) -> Cause:
    """`errors` has the argument's error at each point where it is wrong."""
    gradient, slopes = site.gradients[slot], site.compare(slot, _DIRECTIONS).slopes
    if gradient is None:
        return Cause("missing", "Backward returns None for it, or the forward pass detaches it.")
    if not gradient.isfinite().all():
        return Cause("not finite", "Look for 0 * inf, or 0 / 0 in a branch of `where` that is not taken.")
    if not gradient.any():
        return Cause("zero", "Backward gives only zeros for it.")
    guesses = itertools.chain(
        _uses_of_dy(site, slot, gradient),
        _scale(errors),
        _rearrangements(site, slot, gradient, slopes) if slopes else (),
        _forgotten_arguments(site, slot),
        _regions(site, slot),
    )
    if errors[site.where] < 0.05:
        fallback = "Most of it is right: a small term is missing, or has the wrong sign or factor (1/N, N-1 for N)."
    else:
        fallback = "A term is missing, or has the wrong sign or factor (1/N, N-1 for N)."
    return next(guesses, Cause("term", fallback))


def _same(one: Tensor | None, other: Tensor) -> bool:
    return one is not None and size_of(one - other) <= 1e-4 * size_of(other)


def _uses_of_dy(site: Site, slot: int, gradient: Tensor) -> Iterator[Cause]:
    def given(dy: list[Tensor]) -> Tensor | None:
        return site.subject.gradients(site.point, dy)[slot]

    if _same(given([site.noise.signed(dy) for dy in site.dy]), gradient):
        yield Cause("ignores dy", "It ignores dy: the chain rule multiplies by the incoming gradient.")
    if not _same(given([-4 * dy for dy in site.dy]), -4 * gradient):
        yield Cause("ignores dy", "It is not linear in dy: some term ignores dy, clips it or uses it twice.")
    if len(site.dy) == 1 and site.dy[0].dim() > 1 and len(site.dy[0]) > 1:
        for which, row in (("first", 0), ("last", -1)):
            one_row = torch.zeros_like(site.dy[0])
            one_row[row] = site.dy[0][row]
            if _same(given([one_row]), gradient):
                yield Cause("one row", f"It uses only the {which} row of dy, where it should sum over them all.")


def _counts(site: Site, slot: int) -> list[int]:
    """Numbers of elements that a sum might have run over."""
    shapes = [tensor.shape for tensor in (site.point[slot], *site.values, *site.point[: site.subject.inputs])]
    subsets = (each for shape in shapes for size in range(1, 6) for each in itertools.combinations(shape, size))
    return [count for count in dict.fromkeys(map(math.prod, subsets)) if count > 1]


def _constant(factor: float, counts: list[int]) -> Cause:
    def near(value: float) -> bool:
        return abs(abs(factor) - value) <= min(1e-5 * value, abs(value - 1) / 100 or 1)

    if factor < 0 and near(1):
        return Cause("sign", "Its sign is flipped.")
    sign = " Its sign is flipped too." if factor < 0 else ""
    for n in counts:
        for value, words in (
            (n, f"{n} times too large: a missing 1/N, or a sum where a mean belongs"),
            (1 / n, f"{n} times too small: a stray 1/N, or a mean where a sum belongs"),
            (n / (n - 1), f"off by the constant {n}/{n - 1}: N-1 where N belongs"),
            ((n - 1) / n, f"off by the constant {n - 1}/{n}: N where N-1 belongs"),
        ):
            if near(value):
                return Cause("constant", f"It is {words}.{sign}")
    return Cause("constant", f"It is off by a constant: {factor:.6g} times the true gradient.")


def _rearrangements(site: Site, slot: int, gradient: Tensor, slopes: Slopes) -> Iterator[Cause]:
    predicted, true = slopes.of(gradient), slopes.values
    if size_of(true) <= 6 * slopes.doubt:
        yield Cause("not zero", "The true gradient is zero here. A surrogate gradient does this on purpose.")
    factor = ((predicted / size_of(true)) @ (true / size_of(true))).item()
    if factor and slopes.bear_out(predicted / factor):
        yield _constant(factor, _counts(site, slot))
    if gradient.dim() >= 2:
        turned = gradient.reshape(gradient.mT.shape).mT, gradient.mT.reshape(gradient.shape)
        if any(slopes.bear_out(slopes.of(each)) for each in turned):
            yield Cause("transposed", "It is transposed.")
    for name, other in zip(site.subject.names, site.gradients, strict=True):
        if other is not None and other.shape == gradient.shape and slopes.bear_out(slopes.of(other)):
            yield Cause("swapped", f"It is swapped with the gradient of {name}: check the order that backward returns.")


def _scale(errors: dict[str, float]) -> Iterator[Cause]:
    if min(errors.get(points.SMALL, 0) / 300, 0.01) > max(errors.get(points.GIVEN, 0), errors.get(points.MOVED, 0)):
        yield Cause("eps", "The error grows as the inputs shrink: look for a small constant, such as eps, left out.")


def _forgotten_arguments(site: Site, slot: int) -> Iterator[Cause]:
    others = [other for other, x in enumerate(site.point) if x.is_floating_point() and x.numel() and other != slot]
    for other in others if len(others) <= _MOST_OTHERS else ():
        x, name = site.point[other], site.subject.names[other]
        neutral = [
            (torch.ones_like(x), "1", "is left out"),
            (torch.zeros_like(x), "0", "is left out, or does not belong"),
        ]
        if x.dim() == 2 and x.shape[0] == x.shape[1]:
            neutral.insert(0, ((x + x.T) / 2, "symmetric", "is transposed, or should be"))
        for value, described, mistake in neutral:
            try:
                trial = Site(site.subject, replaced(site.point, other, value), site.noise)
            except (RuntimeError, ValueError, AssertionError):
                continue
            if (
                size_of(trial.gradients[slot]) > 1e-6 * size_of(site.gradients[slot])
                and trial.compare(slot).verdict == "right"
            ):
                cause = "transposed" if described == "symmetric" else "forgets an argument"
                yield Cause(cause, f"It is right only when {name} is {described}, so {name} {mistake}.")


def _regions(site: Site, slot: int) -> Iterator[Cause]:
    x, name = site.point[slot], site.subject.names[slot]
    for region, right, wrong in ((x > 0, "positive", "negative"), (x < 0, "negative", "positive")):
        if 0 < region.sum() < x.numel() and site.compare(slot, only=region).verdict == "right":
            yield Cause("branch", f"It is right where {name} is {right}, and wrong where it is {wrong}.")

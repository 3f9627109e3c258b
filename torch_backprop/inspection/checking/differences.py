"""Comparing one argument's gradient with central differences along random directions.

With random signs in dy and in a direction v, the slope of dy . f along v is about as large as the gradient, and its
disagreement with gradient . v is about as large as the gradient's error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.inspection.checking.subject import Noise, Point, Subject, replaced, size_of

TOLERANCE = 1e-6
DIRECTIONS = 3
_STEPS = (1e-7, 1e-9, 1e-5, 1e-3, 3e-2)  # short ones cross fewer kinks, and long ones rise above coarse rounding
_MARGIN = 6
_COARSEST = 0.1  # a comparison that could hide more than this decides nothing


class Slopes(NamedTuple):
    """The slopes of dy . f along some directions, and how far they may be off."""

    directions: list[Tensor]
    values: Tensor
    doubt: float
    rounding: float  # the part of the doubt that even a straight line would have

    def of(self, gradient: Tensor | None) -> Tensor:
        """The slopes that this gradient predicts."""
        if gradient is None:
            return torch.zeros_like(self.values)
        products = [torch.where(direction == 0, 0.0, gradient * direction).sum() for direction in self.directions]
        return torch.stack(products).cpu()

    def gap(self, predicted: Tensor) -> float:
        return size_of(predicted - self.values)

    def bear_out(self, predicted: Tensor) -> bool:
        return self.gap(predicted) <= TOLERANCE * size_of(self.values) + _MARGIN * self.doubt


class Comparison(NamedTuple):
    verdict: str  # "right", "wrong", "undecided", or "flat": zero, as far as rounding can tell
    error: float
    slopes: Slopes | None


def typical_size(tensor: Tensor) -> float:
    return size_of(tensor.nan_to_num(0, 0, 0)) / math.sqrt(tensor.numel()) or 1.0


def is_symmetric(tensor: Tensor | None) -> bool:
    square = tensor is not None and tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1
    return square and tensor is not None and size_of(tensor - tensor.mT) <= 1e-6 * size_of(tensor)


class Site:
    """One point, with a random dy and the gradients that backward gives for it."""

    def __init__(self, subject: Subject, point: Point, noise: Noise, where: str = "") -> None:
        self.subject, self.point, self.noise, self.where = subject, point, noise, where
        outputs = subject.call(point).outputs
        self.values = [y.detach().double() for y in outputs]
        self._epsilon = max(torch.finfo(y.dtype).eps for y in outputs)
        self.dy = [(noise.signed(y) * y.isfinite()).to(y.dtype).double() for y in outputs]
        self.gradients = subject.gradients(point, self.dy)

    def _weighted(self, changes: Point) -> Tensor:
        return torch.cat([torch.where(dy == 0, 0.0, dy * y).flatten() for dy, y in zip(self.dy, changes, strict=True)])

    def _slopes(self, slot: int, directions: list[Tensor], step: float) -> Slopes | None:
        """None if a step leaves the function's domain."""
        x, slopes, bends = self.point[slot], [], []
        for direction in directions:
            try:
                ahead, behind = (
                    self.subject.values(replaced(self.point, slot, (x + sign * step * direction).to(x.dtype)))
                    for sign in (1, -1)
                )
                rise = self._weighted([y - y0 for y, y0 in zip(ahead, self.values, strict=True)])
                fall = self._weighted([y - y0 for y, y0 in zip(behind, self.values, strict=True)])
            except (RuntimeError, ValueError, AssertionError):
                return None
            slopes.append((rise - fall).sum().item() / (2 * step))
            # Kinks, jumps, curvature and rounding all make the two sides disagree.
            bends.append(size_of(rise + fall) / (2 * step))
        rounding = 2 * self._epsilon * size_of(self._weighted(self.values)) / step
        doubt, values = math.hypot(*bends) + rounding, torch.tensor(slopes, dtype=torch.float64, device="cpu")
        return Slopes(directions, values, doubt, rounding) if math.isfinite(doubt) else None

    def direction(self, slot: int) -> Tensor:
        """Elements far smaller than the rest move less, which keeps them on their side of 0."""
        x, size = self.point[slot].double(), typical_size(self.point[slot].double())
        reach = torch.where(x == 0, size, (1e3 * x.abs()).clamp(max=size)).nan_to_num(0) * x.isfinite()
        direction = self.noise.signed(x) * reach
        # Cholesky and its kin read one triangle, and take the other to follow it.
        return (direction + direction.mT) / 2 if self.keeps_symmetry(slot) else direction

    def keeps_symmetry(self, slot: int) -> bool:
        return is_symmetric(self.point[slot]) and is_symmetric(self.gradients[slot])

    def compare(self, slot: int, count: int = DIRECTIONS, only: Tensor | bool = True) -> Comparison:
        """Gives the gradient the benefit of the doubt: it is judged at the step that suits it best."""
        directions, gradient = [self.direction(slot) * only for _ in range(count)], self.gradients[slot]
        measured = []
        for step in _STEPS:
            if slopes := self._slopes(slot, directions, step):
                gap, size = slopes.gap(slopes.of(gradient)), size_of(slopes.values)
                if gap <= TOLERANCE * size and slopes.doubt <= 100 * TOLERANCE * size:
                    return Comparison("right", gap / size if size else 0.0, slopes)
                measured.append((gap + _MARGIN * slopes.doubt if math.isfinite(gap) else slopes.doubt, slopes))
        if not measured:
            return Comparison("undecided", math.nan, None)
        slopes = min(measured, key=lambda pair: pair[0])[1]
        predicted, size = slopes.of(gradient), size_of(slopes.values)
        error = slopes.gap(predicted) / (size if size > _MARGIN * slopes.doubt else size_of(predicted) or 1.0)
        sharp = _MARGIN * slopes.doubt <= _COARSEST * size
        if not slopes.bear_out(predicted):
            return Comparison("wrong" if sharp or predicted.isfinite().all() else "undecided", error, slopes)
        if sharp:
            return Comparison("right", error, slopes)
        flat = max(size, 30 * size_of(predicted), slopes.doubt) <= 30 * slopes.rounding  # as a bias before a norm is
        return Comparison("flat" if flat else "undecided", 0.0, slopes)

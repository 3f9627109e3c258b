"""Points near the caller's. Weights of 1, biases of 0 and identity matrices hide mistakes, as a large scale does."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_backprop.inspection.checking.differences import Site, typical_size
from torch_backprop.inspection.checking.subject import Point, replaced

GIVEN, MOVED, SMALL = "at the given point", "away from the given point", "with inputs 1,000 times smaller"


def _shifted(site: Site, slot: int, amount: float) -> Tensor:
    """Each element keeps its sign and shrinks, so positive numbers and probabilities stay what they are."""
    x = site.point[slot].double()
    share = site.noise.uniform(x)
    share = (share + share.mT) / 2 if site.keeps_symmetry(slot) else share
    moved = torch.where(x == 0, abs(amount) * share * typical_size(x), x * (1 - amount * share))
    return moved.to(site.point[slot].dtype)


def _in_domain(site: Site, point: Point) -> bool:
    try:
        values = site.subject.values(point)
    except (RuntimeError, ValueError, AssertionError):
        return False
    return all(
        y.isfinite().all() or y.isfinite().sum() >= old.isfinite().sum()
        for y, old in zip(values, site.values, strict=True)
    )


def _towards(site: Site, slots: Sequence[int], moves: Sequence[Callable[[int], Tensor]]) -> Point | None:
    """Move every argument the first way. If that leaves the domain, move each the first way that it can go."""
    point = [moves[0](slot) if slot in slots else x for slot, x in enumerate(site.point)]
    if _in_domain(site, point):
        return point
    point = site.point
    for slot in slots:
        tries = (replaced(point, slot, move(slot)) for move in moves)
        point = next((each for each in tries if _in_domain(site, each)), point)
    return None if point is site.point else point


def moved(site: Site, slots: Sequence[int], amount: float = 0.7) -> Point | None:
    ways = [lambda slot, each=each: _shifted(site, slot, each) for each in (amount, -amount, amount / 30)]
    return _towards(site, slots, ways)


def small(site: Site, slots: Sequence[int]) -> Point | None:
    inputs = [slot for slot in slots if slot < site.subject.inputs]
    return _towards(site, inputs or slots, [lambda slot: site.point[slot] * 1e-3])

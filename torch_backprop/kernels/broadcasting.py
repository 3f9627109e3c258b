"""Fitting broadcast and strided operands into three nested loops."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_backprop.core.layout import Layout


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Access(NamedTuple):
    """How the loops walk one operand. Along the innermost it moves by one element or not at all."""

    outer_step: int
    middle_step: int
    moves: bool
    extent: int
    copy: Layout | None  # the layout that it must first be copied into


class Arrangement(NamedTuple):
    sizes: tuple[int, ...]  # outer, middle, inner
    accesses: tuple[Access, ...]


def dense_like(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """A layout for a shape that broadcasts to `layout`, with its dimensions in the same order."""
    skipped = len(layout.shape) - len(shape)
    strides, step = [1] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: layout.strides[skipped + dim]):
        strides[dim], step = step, step * shape[dim]
    return Layout(shape, tuple(strides))


def arrange(layout: Layout, operands: Sequence[Operand]) -> Arrangement | None:
    """Walk `layout` in the order of its memory. None if the operands do not broadcast to it, or need a fourth loop."""
    rank = len(layout.shape)
    for shape, _ in operands:
        if len(shape) > rank or any(
            size not in (1, full) for size, full in zip(shape[::-1], layout.shape[::-1], strict=False)
        ):
            return None
    order = sorted((dim for dim in range(rank) if layout.shape[dim] > 1), key=lambda dim: -layout.strides[dim])

    def steps(operand: Operand | Layout) -> list[int]:
        moving = [stride if size > 1 else 0 for size, stride in zip(*operand, strict=True)]
        return [([0] * (rank - len(moving)) + moving)[dim] for dim in order]

    def attempt(copies: list[Layout | None]) -> Arrangement | None:
        walks = [steps(copy or operand) for operand, copy in zip(operands, copies, strict=True)]
        loops = [(1, [0] * len(walks))] * 3
        for place, dim in enumerate(order):
            size, inner = layout.shape[dim], [walk[place] for walk in walks]
            if place and loops[-1][1] == [step * size for step in inner]:
                size *= loops.pop()[0]
            loops.append((size, inner))
        if len(loops) > 6:
            return None
        sizes, accesses = tuple(size for size, _ in loops[-3:]), []
        for slot, copy in enumerate(copies):
            outer, middle, innermost = walk = [loop[slot] for _, loop in loops[-3:]]
            extent = 1 + sum(step * (size - 1) for step, size in zip(walk, sizes, strict=True))
            accesses.append(Access(outer, middle, innermost == 1, extent, copy))
        return Arrangement(sizes, tuple(accesses))

    # A small operand in an awkward order is cheap to copy. A large one is copied only if nothing else works.
    dense = [dense_like(layout, shape) for shape, _ in operands]
    needed = [copy if order and steps(operand)[-1] > 1 else None for operand, copy in zip(operands, dense, strict=True)]
    return attempt(needed) or attempt(list(dense))

"""A tensor that a backward pass has yet to compute, so that the next formula's kernel can compute it on the way."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.layout import Layout

Spare = list[Tensor]
"""Holds a tensor that nothing but `Deferred`s can see. It is emptied once anything else may."""


class Deferred:
    """Pointwise formulas on some operands, or with no `expression`, just the one operand.

    Only formulas may be given one. `expression(operands, out)` computes it, and has a `layout` and a `dtype`.
    """

    __slots__ = ("expression", "may_wait", "operands", "shape", "spares")

    def __init__(
        self, expression: Any, operands: list[Any], spares: list[Spare], may_wait: bool, shape: tuple[int, ...]
    ) -> None:
        self.expression, self.operands, self.spares, self.shape = expression, operands, spares, shape
        self.may_wait = may_wait  # nothing that runs later in the pass has cause to write to an operand

    @classmethod
    def of(cls, tensor: Tensor, spare: bool) -> Deferred:
        return cls(None, [tensor], [[tensor]] if spare else [], spare, tensor.shape)

    def dim(self) -> int:
        return len(self.shape)

    def spare(self, layout: Layout, dtype: torch.dtype) -> Tensor | None:
        """An operand to write over, which no other `Deferred` reads."""
        spares = self.spares
        for at in range(len(spares)):
            if sys.getrefcount(spares[at]) == 2 and spares[at]:
                tensor = spares[at][0]
                if tensor.dtype is dtype and layout.matches(tensor):
                    return tensor
        return None

    def compute(self) -> None:
        if (expression := self.expression) is not None:
            value = expression(self.operands, self.spare(expression.layout, expression.dtype))
            self.expression, self.operands, self.spares, self.may_wait = None, [value], [[value]], True

    def tensor(self) -> Tensor:
        self.compute()
        for spare in self.spares:
            spare.clear()
        self.may_wait = False
        return self.operands[0]


def computed(value: Any) -> Any:
    return value.tensor() if type(value) is Deferred else value

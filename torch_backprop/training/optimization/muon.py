"""Muon (Jordan et al., 2024) for convolution filters.

`torch.optim.Muon` takes only matrices, and multiplies in bfloat16, which most laptops emulate very slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def orthogonalized(matrix: Tensor, steps: int = 3) -> Tensor:
    """The same singular vectors, with every singular value pushed towards 1 by a polynomial."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T, steps).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Holds the filters at a norm of 1 on average, in place of weight decay, so a norm layer must follow them."""

    def __init__(self, filters: Iterable[Tensor], lr: float, momentum: float = 0.8) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                velocity = self.state[weight]["velocity"]
                velocity.mul_(group["momentum"]).add_(weight.grad)
                ahead = weight.grad.add(velocity, alpha=group["momentum"])
                weight.mul_(len(weight) ** 0.5 / weight.norm())
                weight.sub_(orthogonalized(ahead.flatten(1)).view(weight.shape), alpha=group["lr"])

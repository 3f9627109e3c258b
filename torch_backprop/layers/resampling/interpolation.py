"""Resizing by nearest neighbours or by straight lines between them. x is (N, C, *space)."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.layers.resampling.weighted_sum import ResampleFunction


class NearestWeights(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    step: float  # input cells for each output cell
    shift: float  # 0 measures from the edges of cells, and 1/2 from their centres
    taps: int = 1

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        outputs = outputs[:, None].float()  # PyTorch rounds in float32
        cells = ((outputs + self.shift) * self.step).long().clamp(max=self.size - 1)
        return cells, torch.ones_like(cells, dtype=dtype)


class LinearWeights(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    step: float
    shift: float
    taps: int = 2

    def table(self, outputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        places = ((outputs.to(dtype) + self.shift) * self.step - self.shift).clamp(min=0)
        left = places.long().clamp(max=self.size - 1)
        share = (places - left).clamp(0, 1)
        return torch.stack([left, (left + 1).clamp(max=self.size - 1)], 1), torch.stack([1 - share, share], 1)


class InterpolateFunction(ResampleFunction):
    """Each output is its nearest input, or a mix of the two on either side, weighted by closeness.

    dy goes back to those inputs in the same shares. Saves only shapes.
    """

    replayable = True

"""Running a step again, with every tensor watched, to find where its NaN began."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_backprop.core import private
from torch_backprop.inspection.isolation import isolated, tensors_in


class Rerun(NamedTuple):
    module: nn.Module
    inputs: Any  # (args, kwargs)
    random_state: Tensor
    autocast: torch.dtype | None

    @staticmethod
    def of(module: nn.Module, inputs: Any) -> "Rerun":
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return Rerun(module, inputs, torch.get_rng_state(), autocast)

    def run(self, dy: dict[int, Tensor]) -> None:
        """On copies, so the real step's gradients and statistics stay as they are."""
        detached = private.map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), self.inputs)
        with isolated(self.module, detached) as inputs, torch.enable_grad():
            torch.set_rng_state(self.random_state)
            args, kwargs = private.map_tensors(Tensor.clone, inputs)
            with torch.autocast("cpu", self.autocast, self.autocast is not None):
                outputs = list(tensors_in(self.module(*args, **kwargs)))
            if dy:
                torch.autograd.backward([outputs[place] for place in dy], list(dy.values()))

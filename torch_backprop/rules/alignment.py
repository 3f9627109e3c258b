"""How far a rule's update points from the true gradient."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_backprop.core.devices import in_float64
from torch_backprop.inspection.isolation import isolated
from torch_backprop.rules.interception import suspended
from torch_backprop.rules.perturbation import Estimator


def _by_layer(model: nn.Module, fill: Callable[[], object]) -> dict[str, Tensor]:
    with isolated(model, ()), torch.enable_grad():
        fill()
        found = {
            name: [each.grad for each in layer.parameters(recurse=False) if each.grad is not None]
            for name, layer in model.named_modules()
        }
    return {
        name: in_float64(torch.cat([each.to_dense().flatten() for each in parts]))
        for name, parts in found.items()
        if parts
    }


def angles(model: nn.Module, loss: Callable[[], Tensor], estimator: Estimator | None = None) -> dict[str, float]:
    """By layer, the degrees between the true gradient of `loss().mean()` and the rules' or the estimator's.

    Below 90, a small step lowers the loss. It is NaN where either is zero. The model is left as it was.
    """
    state = estimator.state_dict() if estimator else {}
    theirs = _by_layer(model, lambda: estimator(model, loss) if estimator else loss().mean().backward())
    if estimator:
        estimator.load_state_dict(state)
    with suspended():
        true = _by_layer(model, lambda: loss().mean().backward())
    cosines = {
        name: (each @ true[name] / (each.norm() * true[name].norm())).clamp(-1, 1)
        for name, each in theirs.items()
        if name in true
    }
    return {name: math.degrees(cosine.acos().item()) for name, cosine in cosines.items()}

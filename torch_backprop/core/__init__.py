"""What an op is, and how it is applied: autocast, half precision, in-place calls, torch.func and routing."""

from torch_backprop.core.application import apply
from torch_backprop.core.formulas import Positions, formula, pointwise
from torch_backprop.core.function import Context, Function, destination
from torch_backprop.core.paths import differentiating
from torch_backprop.core.twins import Autocast, twin
from torch_backprop.core.variants import widen

__all__ = [
    "Autocast",
    "Context",
    "Function",
    "Positions",
    "apply",
    "destination",
    "differentiating",
    "formula",
    "pointwise",
    "twin",
    "widen",
]

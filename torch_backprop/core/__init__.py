"""How an op is applied: autocast, half precision, in-place edits, torch.func, replay and the choice of path."""

from torch_backprop.core.application import apply
from torch_backprop.core.function import Context, Function, destination
from torch_backprop.core.layout import arranged, in_its_format, in_order, memory_format, zeros_for
from torch_backprop.core.packing import save_packed, saved_packed
from torch_backprop.core.paths import differentiating, readable, remembered, without_history
from torch_backprop.core.private import reshaped
from torch_backprop.core.recycling import apart
from torch_backprop.core.routing import route, routed, unrouted
from torch_backprop.core.twins import Autocast, autocasting, twin, twin_of, with_autocast
from torch_backprop.core.variants import widen

__all__ = [
    "Autocast",
    "Context",
    "Function",
    "apart",
    "apply",
    "arranged",
    "autocasting",
    "destination",
    "differentiating",
    "in_its_format",
    "in_order",
    "memory_format",
    "readable",
    "remembered",
    "reshaped",
    "route",
    "routed",
    "save_packed",
    "saved_packed",
    "twin",
    "twin_of",
    "unrouted",
    "widen",
    "with_autocast",
    "without_history",
    "zeros_for",
]

"""How an op is applied: autocast, half precision, in-place edits, torch.func, replay and the choice of path."""

from torch_backprop.core.application import apply
from torch_backprop.core.function import Context, Function, Kept, destination
from torch_backprop.core.layout import (
    arranged,
    in_format,
    in_its_format,
    in_order,
    is_channels_last,
    is_viewable,
    laid_out_like,
    memory_format,
    zeros_for,
)
from torch_backprop.core.packing import save_packed, saved_packed
from torch_backprop.core.paths import differentiating, in_blocks, readable, remembered, without_history
from torch_backprop.core.private import reshaped
from torch_backprop.core.recycling import hand_over
from torch_backprop.core.routing import route
from torch_backprop.core.twin_modules import routed
from torch_backprop.core.twins import Autocast, autocasting, twin, with_autocast
from torch_backprop.core.variants import widen

__all__ = [
    "Autocast",
    "Context",
    "Function",
    "Kept",
    "apply",
    "arranged",
    "autocasting",
    "destination",
    "differentiating",
    "hand_over",
    "in_blocks",
    "in_format",
    "in_its_format",
    "in_order",
    "is_channels_last",
    "is_viewable",
    "laid_out_like",
    "memory_format",
    "readable",
    "remembered",
    "reshaped",
    "route",
    "routed",
    "save_packed",
    "saved_packed",
    "twin",
    "widen",
    "with_autocast",
    "without_history",
    "zeros_for",
]

"""How an op is applied: autocast, half precision, in-place edits, torch.func, replay and the choice of path."""

from torch_backprop.core.application import apply
from torch_backprop.core.function import Context, Function, destination
from torch_backprop.core.packing import pack, save_packed, saved_packed, unpack
from torch_backprop.core.paths import differentiating, readable, without_history
from torch_backprop.core.twins import Autocast, twin, with_autocast
from torch_backprop.core.layout import arranged, in_its_format, memory_format
from torch_backprop.core.private import reshaped
from torch_backprop.core.variants import widen

__all__ = [
    "Autocast",
    "Context",
    "Function",
    "apply",
    "arranged",
    "destination",
    "differentiating",
    "in_its_format",
    "memory_format",
    "pack",
    "readable",
    "reshaped",
    "save_packed",
    "saved_packed",
    "twin",
    "unpack",
    "widen",
    "with_autocast",
    "without_history",
]

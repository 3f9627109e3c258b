"""`convert` and `revert`."""

from torch_backprop.conversion.classes import convert, revert

__all__ = ["convert", "revert"]

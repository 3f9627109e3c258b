"""`convert` and `revert`."""

from torch_backprop.conversion import spellings  # noqa: F401 (registers routes)
from torch_backprop.conversion.classes import convert, revert

__all__ = ["convert", "revert"]

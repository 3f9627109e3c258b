"""`convert` and `revert`."""

from torch_backprop.conversion import edits, sizes, spellings  # noqa: F401 (they register what they describe)
from torch_backprop.conversion.models import convert, revert

__all__ = ["convert", "revert"]

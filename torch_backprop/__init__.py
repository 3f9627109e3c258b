"""PyTorch's layers and losses, with hand-coded backward passes."""

from torch_backprop import nn
from torch_backprop.conversion import convert, revert
from torch_backprop.inspection.summary import summary

__version__ = "0.1.0"
__all__ = ["convert", "nn", "revert", "summary"]

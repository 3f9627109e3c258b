"""Loading data sets, and splitting them."""

from torch_backprop.training.data.sets import Data, Split  # pickles name them here

__all__ = ["Data", "Split"]

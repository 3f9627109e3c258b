"""Training image classifiers: the command line, data, models and the loop."""

from torch_backprop.training.data import Data, load
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.loop import train
from torch_backprop.training.models import build_model

__all__ = ["Data", "TrainingError", "build_model", "load", "train"]

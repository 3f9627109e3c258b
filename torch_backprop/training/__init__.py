"""Training image classifiers: the command line, data, models and the loop."""

from torch_backprop.training.data.sets import Data, Split, load
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.experiment import train
from torch_backprop.training.models import build_model
from torch_backprop.training.prediction import predict

__all__ = ["Data", "Split", "TrainingError", "build_model", "load", "predict", "train"]

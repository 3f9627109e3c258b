"""The settings of a run, and their defaults for each kind of data, model and rule."""

import math
from dataclasses import dataclass, replace

from torch import nn

from torch_backprop.training.data.sets import Data
from torch_backprop.training.models import Whitening
from torch_backprop.training.optimization.learning import RULES

RECIPES = ("quick", "long")
_FEWEST_STEPS, _MOST_EPOCHS = 500, 50  # a small folder needs more passes than a large one


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    lr: float
    shift: int = 0
    flip: bool = False
    warm_up: float = 0.2
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    muon: float = 0.0  # if not 0, Muon moves the filters, at this many times `lr`


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result, beside the data. `model` is None for a user's own."""

    model: str | None
    recipe: str
    rule: str
    stock: bool
    amp: bool
    seed: int
    folds: int | None
    values: Recipe

    def as_dict(self) -> dict[str, object]:
        return {**{name: value for name, value in vars(self).items() if name != "values"}, **vars(self.values)}


def default_model(data: Data, recipe: str, rule: str) -> str:
    if data.known_as == "digits" or RULES[rule].make is not None:
        return "mlp"
    return "wide-cnn" if recipe == "long" and data.shape[0] > 1 else "cnn"


def default_values(data: Data, model: nn.Module, recipe: str, rule: str) -> Recipe:
    values, learning = _quick(data, model), RULES[rule]
    if recipe == "long":
        values = replace(values, epochs=6 * values.epochs, shift=2 * values.shift)
        if len(data.train.labels) >= 10_000:  # enough for batches that keep a GPU busy
            values = replace(values, batch_size=4 * values.batch_size, lr=1.5 * values.lr)
    return replace(values, epochs=math.ceil(values.epochs * learning.epoch_factor), lr=values.lr * learning.lr_factor)


def _quick(data: Data, model: nn.Module) -> Recipe:
    (channels, height, width), count = data.shape, len(data.train.labels)
    if data.known_as == "digits":
        return Recipe(epochs=25, batch_size=48, lr=0.01)
    # Colour images are usually photographs. Grey ones are often writing, which a mirror would change.
    flip, shift = channels == 3 or data.known_as == "fashion-mnist", min(height, width) // 16
    batch_size = min(max(count // 16, 8), 128)
    fewest = min(math.ceil(_FEWEST_STEPS * batch_size / count), _MOST_EPOCHS)
    if any(isinstance(layer, Whitening) for layer in model.modules()):
        return Recipe(max(8, fewest), batch_size, 0.01, shift, flip, warm_up=0.05, label_smoothing=0.2, muon=3.5)
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return Recipe(max(16, fewest), batch_size, 0.002, shift, flip)
    epochs = {"mnist": 3, "fashion-mnist": 8}.get(data.known_as or "")
    return Recipe(epochs or max(10, fewest), batch_size, 0.01 if epochs else 0.005, shift, flip)


def share_of_peak(step: int, steps: int, warm_up: float) -> float:
    """The learning rate rises in a straight line, then falls in one to nothing."""
    progress = (step + 0.5) / steps
    return min(progress / warm_up, (1 - progress) / (1 - warm_up))

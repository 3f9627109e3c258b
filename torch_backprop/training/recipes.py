"""Default settings for each kind of data."""

from dataclasses import dataclass

from torch_backprop.training.data import Data


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    lr: float
    shift: int = 0
    flip: bool = False
    weight_decay: float = 0.05
    label_smoothing: float = 0.1


_RECIPES = {
    "digits": Recipe(epochs=25, batch_size=48, lr=0.01),
    "mnist": Recipe(epochs=3, batch_size=128, lr=0.01, shift=1),
    "fashion-mnist": Recipe(epochs=8, batch_size=128, lr=0.01, shift=1, flip=True),
}


def default_recipe(data: Data) -> Recipe:
    if data.name in _RECIPES:
        return _RECIPES[data.name]
    channels, height, width = data.shape
    batch_size = min(max(len(data.train.labels) // 16, 8), 128)
    # Colour images are usually photographs. Grey ones are often writing, which a mirror would change.
    return Recipe(10, batch_size, lr=0.005, shift=min(height, width) // 16, flip=channels == 3)


def default_model(data: Data) -> str:
    return "mlp" if data.name == "digits" else "cnn"

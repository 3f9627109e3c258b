"""Labelling new images with a run's model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_backprop.training import runs
from torch_backprop.training.batches import Scaling
from torch_backprop.training.data import images
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.models import build_model
from torch_backprop.training.optimization.learning import RULES

_BATCH_SIZE = 64


class Prediction(NamedTuple):
    path: Path
    label: str
    probability: float


def predict(run: str | Path, paths: Sequence[str | Path], model: nn.Module | None = None) -> Iterator[Prediction]:
    """For each image, or each one in a folder. A run on your own `model` needs it again. Folds are averaged."""
    checkpoints = runs.load_checkpoints(Path(run).expanduser())
    files = [file for path in paths for file in _images_at(Path(path).expanduser())]
    first = checkpoints[0]
    (channels, height, width), classes = first["input"]["shape"], first["classes"]
    model = (_rebuilt(first, run) if model is None else model).cpu().eval()
    for start in range(0, len(files), _BATCH_SIZE):
        batch = files[start : start + _BATCH_SIZE]
        pixels, each_fold = images.decode(batch, (width, height), grey=channels == 1), []
        for checkpoint in checkpoints:
            model.load_state_dict(checkpoint["model"])
            scaling = Scaling(*(torch.tensor(checkpoint["input"][name]) for name in Scaling._fields))
            with torch.no_grad():
                each_fold.append(model(scaling(pixels)).softmax(1))
        probabilities, labels = torch.stack(each_fold).mean(0).max(1)
        yield from map(Prediction, batch, [classes[label] for label in labels], probabilities.tolist())


def _images_at(path: Path) -> list[Path]:
    if not path.exists():
        raise TrainingError(f"there is no file {path}")
    if not (found := images.listed(path) if path.is_dir() else [path]):
        raise TrainingError(f"the folder {path} holds no images")
    return found


def _rebuilt(checkpoint: dict[str, Any], run: str | Path) -> nn.Module:
    """On PyTorch's own layers, so that labelling a few images compiles nothing."""
    settings, shape, classes = checkpoint["settings"], checkpoint["input"]["shape"], len(checkpoint["classes"])
    if settings["model"] is None:
        raise TrainingError(f"{run} trained a model of your own: pass it to torch_backprop.training.predict")
    with torch.random.fork_rng(devices=[]):
        return build_model(settings["model"], shape, classes, stock=True, activation=RULES[settings["rule"]].activation)

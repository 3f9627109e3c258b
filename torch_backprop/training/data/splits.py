"""Choosing the images that a run validates on, with every class in proportion."""

from collections.abc import Iterator

import torch
from sklearn.model_selection import StratifiedKFold

from torch_backprop.training.data.sets import Data, Split, hold_out
from torch_backprop.training.errors import TrainingError

VALIDATION_SHARE, MOST_VALIDATION_IMAGES = 0.1, 2000


def validation_split(data: Data, seed: int) -> tuple[Split, Split]:
    if data.validation is not None:
        return data.train, data.validation
    rest, validation = hold_out(data.train, VALIDATION_SHARE, MOST_VALIDATION_IMAGES, seed)
    if not len(validation.labels):
        raise TrainingError(f"{data.name} has one training image for each class, which leaves none for validation")
    return rest, validation


def fold_splits(data: Data, folds: int, seed: int) -> Iterator[tuple[Split, Split]]:
    labels = data.train.labels
    fewest, rarest = labels.bincount(minlength=len(data.classes)).min(0)
    if folds < 2:
        raise TrainingError(f"folds must be at least 2, not {folds}")
    if fewest < folds:
        raise TrainingError(f"the class {data.classes[rarest]!r} has {fewest} training images for {folds} folds")
    for rest, held in StratifiedKFold(folds, shuffle=True, random_state=seed % 2**32).split(labels, labels):
        yield data.train.select(torch.from_numpy(rest)), data.train.select(torch.from_numpy(held))

"""Turning stored bytes into a model's input, a batch at a time.

Every random choice follows from the seed and the epoch or step, so a resumed run needs no generator's state.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_backprop.training.data.sets import Split
from torch_backprop.training.optimization.recipes import Recipe


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


def spread_sample(images: Tensor, count: int) -> Tensor:
    return images[:: max(len(images) // count, 1)]


class Scaling(NamedTuple):
    """Each channel's mean and standard deviation over the training images, in bytes."""

    mean: Tensor
    std: Tensor

    @staticmethod
    def of(images: Tensor) -> "Scaling":
        std, mean = torch.std_mean(spread_sample(images, 5000).float(), (0, 2, 3), correction=0)
        return Scaling(mean, std.clamp(min=1))

    def __call__(self, images: Tensor) -> Tensor:
        return (images - self.mean[:, None, None]) / self.std[:, None, None]


def augment(images: Tensor, moves: Tensor, mirrored: Tensor) -> Tensor:
    """Move each image by its (rows, columns), repeating its edge, and mirror those that are marked."""
    count, channels, height, width = images.shape
    rows = (torch.arange(height, device=images.device) + moves[:, :1]).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + moves[:, 1:]).clamp(0, width - 1)
    columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    return images.flatten(2).gather(2, pixels.expand(-1, channels, -1)).view_as(images)


def batch_count(images: int, batch_size: int) -> int:
    """A short last batch is left out: BatchNorm's statistics would be poor. Each epoch leaves out different images."""
    return max(images // batch_size, 1)


class Epoch:
    """The order and augmentation of one pass, drawn at once so that no step copies anything to a GPU."""

    def __init__(self, split: Split, recipe: Recipe, seed: int, number: int) -> None:
        count, device = len(split.labels), split.labels.device
        generator = torch.Generator().manual_seed(seed_from(seed, number))
        self._split = split
        self.batches = torch.randperm(count, generator=generator).to(device).split(recipe.batch_size)
        self._moves = torch.randint(-recipe.shift, recipe.shift + 1, (count, 2), generator=generator).to(device)
        # Each image is mirrored in every other epoch, which shows both sides sooner than chance would.
        turns = torch.randint(2, (count,), generator=generator.manual_seed(seed_from(seed)))
        self._mirrored = ((turns == number % 2) & recipe.flip).to(device)

    def augmented(self, chosen: Tensor) -> Split:
        images, labels = self._split.select(chosen)
        return Split(augment(images, self._moves[chosen], self._mirrored[chosen]), labels)

"""Turning stored bytes into a model's input, a batch at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.training.data import Split


class Scaling(NamedTuple):
    """Each channel's mean and standard deviation over the training images, in bytes."""

    mean: Tensor
    std: Tensor

    @staticmethod
    def of(images: Tensor) -> "Scaling":
        sample = images[:: max(len(images) // 5000, 1)].float()
        std, mean = torch.std_mean(sample, (0, 2, 3), correction=0, keepdim=True)
        return Scaling(mean, std.clamp(min=1))

    def __call__(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def augment(images: Tensor, shift: int, flip: bool, generator: torch.Generator) -> Tensor:
    """Move each image by up to `shift` pixels, repeating its edge, and mirror half of them if `flip`."""
    count, channels, height, width = images.shape
    moves = torch.randint(-shift, shift + 1, (2, count, 1), generator=generator)
    rows = (torch.arange(height) + moves[0]).clamp(0, height - 1)
    columns = (torch.arange(width) + moves[1]).clamp(0, width - 1)
    if flip:
        columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1).to(images.device, non_blocking=True)
    return images.flatten(2).gather(2, pixels.expand(-1, channels, -1)).view_as(images)


def batch_count(images: int, batch_size: int) -> int:
    """A short last batch is left out: BatchNorm's statistics would be poor. Each epoch leaves out different images."""
    return max(images // batch_size, 1)


def shuffled(split: Split, batch_size: int, generator: torch.Generator) -> Iterator[Split]:
    order = torch.randperm(len(split.labels), generator=generator).to(split.labels.device)
    for chosen in order.split(batch_size)[: batch_count(len(order), batch_size)]:
        yield split.select(chosen)

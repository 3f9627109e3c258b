"""Data sets, held in memory as bytes."""

import functools
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_backprop.training.data import folders
from torch_backprop.training.errors import TrainingError

NAMES = ("digits", "mnist", "fashion-mnist", "cifar10")
TEST_SHARE = 0.2  # of data that comes without a test set


class Split(NamedTuple):
    images: Tensor  # (N, C, H, W) bytes
    labels: Tensor

    def select(self, which: Tensor) -> "Split":
        return Split(self.images[which], self.labels[which])

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Data:
    name: str
    classes: list[str]
    train: Split
    test: Split
    validation: Split | None = None  # if None, a run holds some training images out
    source: tuple[str, str] | None = None  # what to give `load` for the same data

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.train.images.shape
        return channels, height, width

    @property
    def known_as(self) -> str | None:
        """Which of `NAMES` it is. A folder of that name is not."""
        return self.source[0] if self.source and self.source[0] in NAMES else None

    @functools.cached_property
    def fingerprint(self) -> int:
        """A checksum of all that training reads, by which a resumed run knows its data."""
        checksum = zlib.crc32(repr(self.classes).encode())
        for tensor in (*self.train, *(self.validation or ())):
            checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
        return checksum


def load(name: str | Path, root: str | Path = "data") -> Data:
    """One of `NAMES`, kept under `root`, or a folder of images with a folder for each class."""
    known = name.lower() if isinstance(name, str) else None
    root = Path(root).expanduser()
    if known in NAMES:
        data = _digits() if known == "digits" else _from_torchvision(known, root)
        return replace(data, source=(known, str(root.resolve())))
    for folder in (Path(name).expanduser(), root / name):
        if folder.is_dir():
            return replace(_from_folder(folder), source=(str(folder.resolve()), str(root.resolve())))
    raise TrainingError(f"{name} is neither a folder nor one of {', '.join(NAMES)}")


def hold_out(split: Split, share: float, most: int, seed: int) -> tuple[Split, Split]:
    """(the rest, a sample with every class in proportion). A class always keeps at least one image in the rest."""
    generator, share = torch.Generator().manual_seed(seed), min(share, most / len(split.labels))
    chosen = torch.zeros(len(split.labels), dtype=torch.bool)
    for label in split.labels.unique():
        members = (split.labels == label).nonzero()[:, 0]
        count = min(max(round(share * len(members)), 1), len(members) - 1)
        chosen[members[torch.randperm(len(members), generator=generator)[:count]]] = True
    return split.select(~chosen), split.select(chosen)


def _from_folder(folder: Path) -> Data:
    """With no test/, the validation folder takes its place, or else a share of the training images does."""
    classes, found = folders.read(folder)
    splits = {name: Split(*each) for name, each in found.items()}
    train, test = splits["train"], splits.get("test") or splits.pop("validation", None)
    if test is None:
        train, test = hold_out(train, TEST_SHARE, len(train.labels), seed=0)
    if not len(test.labels):
        raise TrainingError(f"{folder} has one image for each class, which leaves none for testing")
    return Data(folder.resolve().name, classes, train, test, splits.get("validation"))


def _digits() -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.from_numpy(digits.images * (255 / 16)).round().to(torch.uint8).unsqueeze(1)
    train, test = hold_out(Split(images, torch.from_numpy(digits.target).long()), TEST_SHARE, len(images), seed=0)
    return Data("digits", [str(digit) for digit in digits.target_names], train, test)


def _from_torchvision(name: str, root: Path) -> Data:
    from torchvision import datasets

    kind = {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST, "cifar10": datasets.CIFAR10}[name]
    try:
        train, test = (kind(root, train=training, download=True) for training in (True, False))
    except (OSError, RuntimeError, EOFError, AssertionError) as error:
        if name == "cifar10":
            advice = f"put {kind.filename} from {kind.url} in {root}"
        else:
            files = ", ".join(file.removesuffix(".gz") for file, _ in kind.resources)
            advice = f"unpack {files} (.gz, from {kind.mirrors[0]}) into {root / kind.__name__ / 'raw'}"
        raise TrainingError(
            f"could not download or read {name} ({' '.join(str(error).split())[:200]}); {advice}"
        ) from error
    return Data(name, list(train.classes), _as_split(train), _as_split(test))


def _as_split(dataset: Any) -> Split:
    images = torch.from_numpy(np.asarray(dataset.data))
    images = images.unsqueeze(1) if images.dim() == 3 else images.permute(0, 3, 1, 2).contiguous()
    return Split(images, torch.as_tensor(dataset.targets))

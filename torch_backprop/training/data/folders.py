"""Reading a folder of labelled images, as people really keep them."""

import logging
import unicodedata
from pathlib import Path

import psutil
import torch
from torch import Tensor

from torch_backprop.training.data import images
from torch_backprop.training.errors import TrainingError

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_COPIES = 2  # the images, and the splits that are drawn from them

Classes = dict[str, list[Path]]


def read(folder: Path) -> tuple[list[str], dict[str, tuple[Tensor, Tensor]]]:
    """The class names, and the images and labels of "train" and, where the folder has them, "validation" and "test"."""
    places = _split_folders(folder)
    splits = {name: _list_classes(place) for name, place in places.items()}
    classes = sorted(splits["train"])
    if len(classes) < 2:
        raise TrainingError(f"{places['train']} needs at least two classes, each a folder of images")
    for name, split in splits.items():
        if different := sorted(split.keys() ^ set(classes)):
            raise TrainingError(f"the class {different[0]!r} is in only one of {places['train']} and {places[name]}")
    files = {name: [path for each in classes for path in split[each]] for name, split in splits.items()}
    size = images.common_size(files["train"])
    _check_room(folder, sum(map(len, files.values())), size)
    pixels = {name: images.decode(paths, size) for name, paths in files.items()}
    if all(torch.equal(each[:, :1].expand_as(each), each) for each in pixels.values()):
        pixels = {name: each[:, :1].clone() for name, each in pixels.items()}
    return classes, {
        name: (pixels[name], torch.tensor([label for label, each in enumerate(classes) for _ in split[each]]))
        for name, split in splits.items()
    }


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not images.is_stray(path.name))


def _split_folders(folder: Path) -> dict[str, Path]:
    """Without a train/ that has classes in it, the folder's own folders are the classes. One may be of trains."""
    named = {_SPLIT_NAMES[path.name.lower()]: path for path in _subfolders(folder) if path.name.lower() in _SPLIT_NAMES}
    places = {name: path for name, path in named.items() if _subfolders(path)}
    if "train" not in places:
        if places:
            raise TrainingError(f"{folder} has {next(iter(places.values())).name}/ but no train/ with classes in it")
        if len(named) > 1:
            raise TrainingError(f"{named.get('train', folder)} needs a folder of images for each class")
        return {"train": folder}
    for name in sorted(named.keys() - places.keys()):
        logging.getLogger("torch_backprop").warning(f"{named[name]} has no folders of classes, so it is not used.")
    return places


def _list_classes(split: Path) -> Classes:
    classes: Classes = {}
    for folder in _subfolders(split):
        if not (found := images.listed(folder)):
            raise TrainingError(f"the class folder {folder} holds no images")
        classes.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(found)  # macOS spells accents apart
    return classes


def _check_room(folder: Path, count: int, size: tuple[int, int]) -> None:
    needed, available = _COPIES * count * 3 * size[0] * size[1], psutil.virtual_memory().available
    if needed > available:
        raise TrainingError(
            f"the {count:,} images under {folder} need {needed / 2**20:,.1f} MiB of memory at {size[0]}x{size[1]}, "
            f"and {available / 2**20:,.1f} MiB is free"
        )

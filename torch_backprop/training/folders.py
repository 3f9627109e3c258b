"""Reading a folder of images, as people really keep them."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm.auto import tqdm

from torch_backprop.training.errors import TrainingError

LONGEST_SIDE = 64
_EXTENSIONS = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
    ".avif",
}
_SAMPLE = 256  # images looked at to choose the size


def read(folder: Path) -> tuple[list[str], tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The class names, then the images and labels of `train/` and of `test/`."""
    train, test = (_list_classes(_split_folder(folder, name)) for name in ("train", "test"))
    if len(train) < 2:
        raise TrainingError(f"{folder} needs at least two classes, each a folder of images under train/")
    if different := sorted(train.keys() ^ test.keys()):
        raise TrainingError(f"the class {different[0]!r} is in only one of train/ and test/ under {folder}")
    classes = sorted(train)
    size = _common_size([path for paths in train.values() for path in paths])
    (train_images, train_labels), (test_images, test_labels) = (
        _decode(split, classes, size) for split in (train, test)
    )
    if all(torch.equal(images[:, :1].expand_as(images), images) for images in (train_images, test_images)):
        train_images, test_images = train_images[:, :1].clone(), test_images[:, :1].clone()
    return classes, (train_images, train_labels), (test_images, test_labels)


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_stray(path.name))


def _split_folder(folder: Path, name: str) -> Path:
    for path in _subfolders(folder):
        if path.name.lower() == name:
            return path
    raise TrainingError(
        f"{folder} has no {name}/ folder: it needs train/ and test/, each with a folder for every class"
    )


def _list_classes(split: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for folder in _subfolders(split):
        images = [
            path
            for path in sorted(folder.rglob("*"))
            if path.suffix.lower() in _EXTENSIONS
            and not any(map(_is_stray, path.parts[len(folder.parts) :]))
            and not path.is_dir()
        ]
        if not images:
            raise TrainingError(f"the class folder {folder} holds no images")
        classes.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(images)  # macOS spells accents apart
    return classes


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TrainingError(f"cannot read the image {path}: {error}") from error


def _common_size(paths: list[Path]) -> tuple[int, int]:
    """The most usual (width, height), shrunk to fit `LONGEST_SIDE`."""
    sizes: Counter[tuple[int, int]] = Counter()
    for path in paths[:: max(len(paths) // _SAMPLE, 1)]:
        with _opened(path) as image:
            sizes[image.size] += 1
    width, height = sizes.most_common(1)[0][0]
    scale = min(LONGEST_SIDE / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _as_rgb(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image if image.size == size else ImageOps.fit(image, size)


def _decode(split: dict[str, list[Path]], classes: list[str], size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    files = [(path, label) for label, name in enumerate(classes) for path in split[name]]
    images = np.empty((len(files), 3, size[1], size[0]), np.uint8)
    for number, (path, _) in enumerate(tqdm(files, desc="reading", unit="image", leave=False, delay=1)):
        with _opened(path) as image:
            images[number] = np.asarray(_as_rgb(image, size)).transpose(2, 0, 1)
    return torch.from_numpy(images), torch.tensor([label for _, label in files])

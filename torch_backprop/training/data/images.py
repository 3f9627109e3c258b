"""Finding image files, and decoding any of them to bytes of one size."""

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
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".ppm", ".pgm", ".pbm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # Pillow needs a plug-in for these, and an error is better than leaving them out unseen
}
_SAMPLE = 256  # images looked at to choose the size


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def listed(folder: Path) -> list[Path]:
    """The images in this folder and those below it."""
    return [
        path
        for path in sorted(folder.rglob("*"), key=str)
        if path.suffix.lower() in _EXTENSIONS
        and not any(map(is_stray, path.parts[len(folder.parts) :]))
        and not path.is_dir()
    ]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            image.draft(None, (2 * LONGEST_SIDE, 2 * LONGEST_SIDE))  # a large JPEG decodes much faster at 1/8 size
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TrainingError(f"cannot read the image {path}: {error}") from error


def common_size(paths: list[Path]) -> tuple[int, int]:
    """The most usual (width, height), once each is shrunk to fit `LONGEST_SIDE`."""
    sizes: Counter[tuple[int, int]] = Counter()
    for path in paths[:: max(len(paths) // _SAMPLE, 1)]:
        with _opened(path) as image:
            scale = min(LONGEST_SIDE / max(image.size), 1)
            sizes[max(round(image.width * scale), 1), max(round(image.height * scale), 1)] += 1
    return sizes.most_common(1)[0][0]


def _fitted(image: Image.Image, size: tuple[int, int], mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    return image if image.size == size else ImageOps.fit(image, size)


def decode(paths: list[Path], size: tuple[int, int], grey: bool = False) -> Tensor:
    """(images, channels, height, width), each scaled to cover `size` and cropped to it."""
    pixels = np.empty((len(paths), 1 if grey else 3, size[1], size[0]), np.uint8)
    for number, path in enumerate(tqdm(paths, desc="reading", unit="image", leave=False, delay=1)):
        with _opened(path) as image:
            pixels[number] = np.atleast_3d(np.asarray(_fitted(image, size, "L" if grey else "RGB"))).transpose(2, 0, 1)
    return torch.from_numpy(pixels)

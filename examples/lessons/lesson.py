"""What the lessons share: their options, their data and their picture."""

import argparse
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure


def start(text: str, dataset: str | None = None) -> argparse.Namespace:
    """`dataset` is the real data that --data switches to, in a lesson where that matters."""
    parser = argparse.ArgumentParser(description=text, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=f"{Path(sys.argv[0]).stem}.png", help="where the picture goes")
    if dataset:
        parser.add_argument("--data", metavar="DIR", nargs="?", const="data", help=f"use {dataset}, kept in DIR")
        parser.add_argument("--dataset", default=dataset, help="with --data: another data set, or a folder of images")
    options = parser.parse_args()
    print(text)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)  # for the textbook's digits, and it leaves nearly nothing to compile
    return options


def images(options: argparse.Namespace):
    """The class names, then (images, labels) for training and for testing. Pixels run from 0 to 1."""
    from torch_backprop.training import TrainingError, load

    try:
        data = load(options.dataset, options.data) if options.data else load("digits")
    except TrainingError as error:
        sys.exit(f"error: {error}")
    return data.classes, *((split.images / 255, split.labels) for split in (data.train, data.test))


def panels(columns: int, rows: int = 1, height: float = 3.3):
    figure = Figure(figsize=(11, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).flatten()


def rounded(values, digits: int = 4):
    return (torch.as_tensor(values).detach().round(decimals=digits) + 0.0).tolist()


def finish(figure: Figure, options: argparse.Namespace) -> None:
    figure.savefig(options.out, dpi=90)
    print(f"\nThe picture is in {options.out}")

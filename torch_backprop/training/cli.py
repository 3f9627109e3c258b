"""The `torch-backprop` command."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import torch_backprop
from torch_backprop.training import runs
from torch_backprop.training.data import NAMES, load
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.loop import choose_device, train
from torch_backprop.training.models import MODELS, build_model
from torch_backprop.training.recipes import default_model


def _between(kind: Callable[[str], float], low: float, high: float, wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low < kind(text) < high:
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torch-backprop", description=torch_backprop.__doc__)
    parser.add_argument("--version", action="version", version=torch_backprop.__version__)
    summary = "Train an image classifier. Settings left out get defaults that suit the data."
    add = (
        parser.add_subparsers(dest="command", required=True)
        .add_parser("train", help=summary, description=summary)
        .add_argument
    )
    add(
        "dataset",
        nargs="?",
        default="digits",
        help=f"{', '.join(NAMES)}, or a folder with train/ and test/ (default: digits)",
    )
    add("--data", metavar="DIR", default="data", help="where data sets are kept and downloaded to (default: data)")
    add("--out", metavar="DIR", help="where results go (default: a new folder under runs/)")
    add("--model", type=str.lower, choices=MODELS, help="default: mlp for digits, and otherwise cnn")
    add(
        "--device",
        type=str.lower,
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="default: cuda if there is one",
    )
    add("--epochs", type=_between(int, 0, math.inf, "at least 1"), help="passes over the training images")
    add("--batch-size", type=_between(int, 0, math.inf, "at least 1"), help="images in each step")
    add("--lr", type=_between(float, 0, math.inf, "positive"), help="AdamW's peak learning rate")
    add("--seed", type=_between(int, -1, 2**63, "from 0 to 2^63"), default=0, help="default: 0")
    return parser


def _train(options: argparse.Namespace) -> None:
    choose_device(options.device)  # these two fail before the data takes its time to load
    if options.out is not None:
        runs.check_unused(Path(options.out).expanduser())
    data = load(options.dataset, options.data)
    torch.manual_seed(options.seed)
    model = build_model(options.model or default_model(data), data.shape, len(data.classes))
    settings = {name: getattr(options, name) for name in ("epochs", "batch_size", "lr", "device", "seed")}
    train(model, data, options.out, **settings)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        _train(options)
    except (TrainingError, OSError) as error:
        sys.exit(f"torch-backprop: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

"""The `torch-backprop` command."""

import argparse
import io
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

import torch_backprop
from torch_backprop.rules import RuleError
from torch_backprop.training import ranks, runs
from torch_backprop.training.data.sets import NAMES, load
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.experiment import train
from torch_backprop.training.models import MODELS
from torch_backprop.training.optimization.learning import RULES
from torch_backprop.training.optimization.recipes import RECIPES
from torch_backprop.training.prediction import predict

_DEVICES = ("auto", "cpu", "cuda", "mps")
_SETTINGS = ("model", "recipe", "rule", "stock", "amp", "folds", "epochs", "batch_size", "lr", "seed")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torch-backprop: error: {message} (see {self.prog} --help)\n")


def _between(kind: Callable[[str], float], low: float, high: float, wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low < kind(text) < high:
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-backprop", description=torch_backprop.__doc__)
    parser.add_argument("--version", action="version", version=torch_backprop.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "Train an image classifier. Settings left out get defaults that suit the data, the model and the rule."
    add = commands.add_parser("train", help=summary, description=summary).add_argument
    add("dataset", nargs="?", help=f"{', '.join(NAMES)}, or a folder with one for each class (default: digits)")
    add("--data", metavar="DIR", help="where data sets are kept and downloaded to (default: data)")
    add("--out", metavar="DIR", help="where results go (default: a new folder under runs/)")
    add("--resume", metavar="RUN", nargs="?", const=True, help="go on with RUN, or --out, or the latest stopped run")
    add("--model", type=str.lower, choices=MODELS, help="default: mlp for digits or with a rule, and otherwise cnn")
    add("--recipe", type=str.lower, choices=RECIPES, help="quick (the default) suits a laptop, and long a GPU")
    add("--rule", type=str.lower, choices=RULES, metavar="NAME", help=f"how to learn: {', '.join(RULES)}")
    add("--stock", action="store_true", default=None, help="run on torch.nn, for comparison")
    add("--amp", action="store_true", default=None, help="mixed precision")
    add("--folds", metavar="K", type=_between(int, 1, math.inf, "at least 2"), help="stratified cross-validation")
    add("--device", type=str.lower, choices=_DEVICES, default="auto", help="default: cuda or mps if there is one")
    add("--epochs", type=_between(int, 0, math.inf, "at least 1"), help="passes over the training images")
    add("--batch-size", type=_between(int, 0, math.inf, "at least 1"), help="images in a step, over all processes")
    add("--lr", type=_between(float, 0, math.inf, "positive"), help="AdamW's peak learning rate, which Muon's follows")
    add("--seed", type=_between(int, -1, 2**63, "from 0 to 2^63"), help="default: 0")

    summary = "Label images with a run's model. Prints the file, the class and its probability, with tabs between."
    add = commands.add_parser("predict", help=summary, description=summary).add_argument
    add("run", metavar="RUN", help="the folder that `train` wrote")
    add("images", metavar="IMAGE", nargs="+", help="an image, or a folder of them")
    return parser


def _resumed(options: argparse.Namespace) -> tuple[Path | None, dict[str, Any]]:
    """The run's folder, and the options that it was begun with."""
    out = None if options.out is None else Path(options.out).expanduser()
    if options.resume is None:
        if out is not None:
            runs.check_unused(out)
        return out, {}
    if options.resume is not True:
        named = Path(options.resume).expanduser()
        if out is not None and out.resolve() != named.resolve():
            raise TrainingError("a resumed run stays in its folder, so leave out --out")
        out = named
    elif out is None:
        out = runs.latest_unfinished()
    elif not runs.checkpoints_in(out):  # so one command both begins a job and restarts it
        return out, {}
    saved = runs.load_checkpoints(out)[0]
    if saved["settings"]["model"] is None or saved["source"] is None:
        raise TrainingError(f"{out} has a model or data of your own: call train again, with resume=True")
    dataset, root = saved["source"]
    return out, {**saved["settings"], "dataset": dataset, "data": root}


def _train(options: argparse.Namespace) -> None:
    with ranks.joined(ranks.choose_device(options.device)):
        out, saved = ranks.on_first(lambda: _resumed(options))  # these fail before the data takes its time to load
        given = {name: value for name, value in vars(options).items() if value is not None}
        chosen = {"dataset": "digits", "data": "data", "model": None, **saved, **given}
        data = ranks.first_goes_first(lambda: load(chosen["dataset"], chosen["data"]))
        settings = {name: chosen[name] for name in _SETTINGS if name in chosen}
        train(data=data, out=out, resume=options.resume is not None, device=options.device, **settings)


def _predict(options: argparse.Namespace) -> None:
    for path, label, probability in predict(options.run, options.images):
        print(f"{path}\t{label}\t{probability:.3f}")


def _quiet_about_files(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard writes in a thread, and raises that thread's error again in ours."""
    if not issubclass(failure.exc_type, OSError):
        threading.__excepthook__(failure)


def _allow_any_name(stream: Any) -> None:
    """On Windows, Python writes to a file or a pipe in the local code page, which lacks most of the world's letters."""
    if isinstance(stream, io.TextIOWrapper):
        chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
        stream.reconfigure(encoding=None if chosen else "utf-8", errors="backslashreplace")


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        _allow_any_name(stream)
    options = _parser().parse_args(arguments)
    before, threading.excepthook = threading.excepthook, _quiet_about_files
    try:
        with logging_redirect_tqdm([logging.getLogger("torch_backprop")]):  # or alerts would run into the progress bar
            (_train if options.command == "train" else _predict)(options)
    except (TrainingError, RuleError, OSError) as error:
        sys.exit(f"torch-backprop: error: {' '.join(str(error).splitlines())}")
    except torch.OutOfMemoryError:
        sys.exit("torch-backprop: error: the GPU ran out of memory: try a smaller --batch-size, or --amp")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        threading.excepthook = before

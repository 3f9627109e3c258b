"""`train`: from a model, data and options to one run, or to one for each fold."""

import copy
import dataclasses
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_backprop.conversion import revert
from torch_backprop.core import devices
from torch_backprop.training import ranks, runs
from torch_backprop.training.data.sets import Data, Split
from torch_backprop.training.data.splits import fold_splits, validation_split
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.evaluation import Evaluation, pooled
from torch_backprop.training.loop import Run
from torch_backprop.training.models import build_model
from torch_backprop.training.optimization.learning import BACKPROPAGATION, RULES
from torch_backprop.training.optimization.recipes import RECIPES, Settings, default_model, default_values
from torch_backprop.training.trainer import Trainer


def train(
    model: nn.Module | str | None,
    data: Data,
    out: str | Path | None = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    recipe: str = "quick",
    rule: str = BACKPROPAGATION,
    stock: bool = False,
    amp: bool = False,
    folds: int | None = None,
    resume: bool = False,
    device: str = "auto",
    seed: int = 0,
) -> dict[str, Any]:
    """Train a model, test it once, and return the metrics. The options are those of the command line.

    `model` is a name, None for the default, or a module. A module is trained in place and left in eval mode, and
    `stock` reverts it. Folds train copies.
    """
    given = _checked({"epochs": epochs, "batch_size": batch_size, "lr": lr}, recipe, rule)
    if resume and out is None:
        raise TrainingError("resume needs `out`, the folder of the run")
    where = ranks.choose_device(device)
    with ranks.joined(where), devices.forked_generators([where]):
        name = None if isinstance(model, nn.Module) else model or default_model(data, recipe, rule)
        if not isinstance(model, nn.Module):
            torch.default_generator.manual_seed(seed)
            model = build_model(str(name), data.shape, len(data.classes), activation=RULES[rule].activation)
        values = dataclasses.replace(default_values(data, model, recipe, rule), **given)
        settings = Settings(name, recipe, rule, stock, amp, seed, folds, values)
        splits = [validation_split(data, seed)] if folds is None else fold_splits(data, folds, seed)
        if min(values.batch_size, len(data.train.labels) // 2) < ranks.count():
            raise TrainingError(f"a batch has too few images to give one to each of {ranks.count()} processes")
        model = revert(model) if stock else model

        label = "-".join([data.name, *([rule] if rule != BACKPROPAGATION else []), *(["stock"] if stock else [])])
        place, results = None if out is None else Path(out).expanduser(), []
        for number, (rest, validation) in enumerate(splits, start=1):
            trainer = Trainer(model if folds is None else copy.deepcopy(model), rest, settings, where)
            if number == 1:
                folder = ranks.on_first(lambda: runs.create(place, label, resume, folds))
            results.append(_complete(trainer, data, validation, folder, "" if folds is None else f"fold-{number}"))
        metrics = results[0][0] if folds is None else ranks.on_first(lambda: _across_folds(results, data, folder))
        if ranks.number() == 0:
            _report(metrics, folder, compared=out is None and label != data.name)
    return metrics


def _checked(numbers: dict[str, Any], recipe: str, rule: str) -> dict[str, Any]:
    given = {name: value for name, value in numbers.items() if value is not None}
    for name, value in given.items():
        if not (isinstance(value, (int, float) if name == "lr" else int) and 0 < value < math.inf):
            raise TrainingError(f"{name} must be a positive {'number' if name == 'lr' else 'integer'}, not {value!r}")
    for kind, name, known in (("recipe", recipe, RECIPES), ("rule", rule, RULES)):
        if name not in known:
            raise TrainingError(f"there is no {kind} {name!r}: choose from {', '.join(known)}")
    return given


def _complete(trainer: Trainer, data: Data, validation: Split, folder: Path, fold: str) -> tuple[Any, Evaluation]:
    try:
        return Run(trainer, data, validation, folder / fold).complete()
    except KeyboardInterrupt:
        if ranks.number() == 0 and runs.checkpoints_in(folder):
            print(f"Stopped. To go on, run:\ntorch-backprop train --resume {runs.quoted(folder)}", file=sys.stderr)
        raise
    finally:
        trainer.model.eval()
        if trainer.rule:
            trainer.rule.remove()


def _across_folds(results: list[tuple[Any, Evaluation]], data: Data, folder: Path) -> dict[str, Any]:
    """Every training image was held out once, and the figures for each class come from those predictions."""
    folds, held_out = [metrics for metrics, _ in results], pooled([evaluation for _, evaluation in results])
    averaged = ("test_accuracy", "test_loss", "validation_accuracy")
    metrics = {
        **{name: statistics.mean(fold[name] for fold in folds) for name in averaged},
        "validation_accuracy_std": statistics.stdev(fold["validation_accuracy"] for fold in folds),
        "seconds": sum(fold["seconds"] for fold in folds),
        **{name: folds[0][name] for name in ("data", "classes", "settings")},
        "per_class": held_out.per_class(data.classes),
        "confusion_matrix": held_out.confusion().tolist(),
        "folds": [{name: fold[name] for name in averaged} for fold in folds],
    }
    runs.save_metrics(folder, metrics)
    return metrics


def _report(metrics: dict[str, Any], folder: Path, compared: bool) -> None:
    spread = f" ± {metrics['validation_accuracy_std']:.2%} over the folds" if "folds" in metrics else ""
    print(
        f"validation accuracy {metrics['validation_accuracy']:.2%}{spread}, "
        f"test accuracy {metrics['test_accuracy']:.2%}, in {metrics['seconds']:.1f} s"
    )
    print(f"Results are in {folder}. To see the curves{' beside the other runs' if compared else ''}, run:")
    print(f"tensorboard --logdir {runs.quoted(folder.parent if compared else folder)}")

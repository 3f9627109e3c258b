"""The training loop."""

import dataclasses
import math
import shlex
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm

from torch_backprop.nn import functional as F
from torch_backprop.training import batches, board, runs
from torch_backprop.training.data import MOST_VALIDATION_IMAGES, VALIDATION_SHARE, Data, Split, hold_out
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.recipes import Recipe, default_recipe

LOG_EVERY = 20
WARM_UP = 0.2


class Score(NamedTuple):
    loss: float
    accuracy: float
    predicted: Tensor


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise TrainingError("the device cuda was asked for, but PyTorch finds no GPU")
    return torch.device(name)


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak learning rate: a straight rise, then a straight fall to nothing."""
    progress = (step + 0.5) / steps
    return max(min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP)), 0)


class Trainer:
    def __init__(self, model: torch.nn.Module, train: Split, recipe: Recipe, seed: int, folder: Path) -> None:
        self.model, self.train, self.recipe = model, train, recipe
        self.scaling = batches.Scaling.of(train.images)
        self.generator = torch.Generator().manual_seed(seed)
        self.steps_per_epoch = batches.batch_count(len(train.labels), recipe.batch_size)
        self.step, steps = 0, recipe.epochs * self.steps_per_epoch
        self.optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: one_cycle(step, steps))
        self.writer = SummaryWriter(str(folder))

    def run_epoch(self, progress: Any) -> None:
        self.model.train()
        recipe, losses, hits, started = self.recipe, [], [], time.perf_counter()
        for number, (images, labels) in enumerate(batches.shuffled(self.train, recipe.batch_size, self.generator), 1):
            scores = self.model(self.scaling(batches.augment(images, recipe.shift, recipe.flip, self.generator)))
            loss = F.cross_entropy(scores, labels, label_smoothing=recipe.label_smoothing)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.step += 1
            losses.append(loss.detach())
            hits.append(scores.argmax(1) == labels)
            if number % LOG_EVERY == 0 or number == self.steps_per_epoch:
                progress.set_postfix(self._log(torch.stack(losses), torch.cat(hits), started), refresh=False)
                losses, hits, started = [], [], time.perf_counter()
            self.schedule.step()
            progress.update()

    def _log(self, losses: Tensor, hits: Tensor, started: float) -> dict[str, float]:
        latest = {"loss": losses.mean().item(), "accuracy": hits.float().mean().item()}
        if not math.isfinite(latest["loss"]):
            raise TrainingError(f"the loss became {latest['loss']} by step {self.step}: try a lower --lr")
        for name, value in latest.items():
            self.writer.add_scalar(f"{name}/train", value, self.step)
        self.writer.add_scalar("learning_rate", self.schedule.get_last_lr()[0], self.step)
        self.writer.add_scalar("throughput/images_per_second", len(hits) / (time.perf_counter() - started), self.step)
        board.log_gradient_norms(self.writer, self.model, self.step)
        return latest

    @torch.no_grad()
    def score(self, split: Split, name: str) -> Score:
        self.model.eval()
        scores = torch.cat([self.model(self.scaling(images)) for images in split.images.split(self.recipe.batch_size)])
        predicted = scores.argmax(1)
        hits = (predicted == split.labels).sum().item()
        result = Score(F.cross_entropy(scores, split.labels).item(), hits / len(predicted), predicted)
        self.writer.add_scalar(f"loss/{name}", result.loss, self.step)
        self.writer.add_scalar(f"accuracy/{name}", result.accuracy, self.step)
        return result


def train(
    model: torch.nn.Module,
    data: Data,
    out: str | Path | None = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    device: str = "auto",
    seed: int = 0,
) -> dict[str, Any]:
    """Train the model in place, test it once, and return the metrics. Settings left out get the data's defaults.

    `seed` decides the validation split, the order of the images and their augmentation.
    """
    given = {
        name: value
        for name, value in {"epochs": epochs, "batch_size": batch_size, "lr": lr}.items()
        if value is not None
    }
    for name, value in given.items():
        if not 0 < value < math.inf:
            raise TrainingError(f"{name} must be a positive number, not {value}")
    recipe = dataclasses.replace(default_recipe(data), **given)  # type: ignore[arg-type]
    where = choose_device(device)
    rest, validation = (
        split.to(where) for split in hold_out(data.train, VALIDATION_SHARE, MOST_VALIDATION_IMAGES, seed)
    )
    if not len(validation.labels):
        raise TrainingError(f"{data.name} has one training image for each class, which leaves none for validation")
    folder, started = runs.create(out, data.name), time.perf_counter()
    trainer = Trainer(model.to(where), rest, recipe, seed, folder)

    history = []
    with trainer.writer as writer, tqdm(total=recipe.epochs * trainer.steps_per_epoch, unit="step") as progress:
        for epoch in range(1, recipe.epochs + 1):
            progress.set_description(f"epoch {epoch}/{recipe.epochs}", refresh=False)
            trainer.run_epoch(progress)
            score = trainer.score(validation, "validation")
            history.append({"epoch": epoch, "validation_loss": score.loss, "validation_accuracy": score.accuracy})
            if (recipe.epochs - epoch) % math.ceil(recipe.epochs / 10) == 0:  # ten times at most, the last included
                board.log_histograms(writer, model, trainer.step)
                board.log_predictions(writer, validation, score.predicted, data.classes, trainer.step)
        test = trainer.score(data.test.to(where), "test")

    metrics = {
        "test_accuracy": test.accuracy,
        "test_loss": test.loss,
        "validation_accuracy": score.accuracy,
        "seconds": time.perf_counter() - started,
        "data": data.name,
        "classes": data.classes,
        "images": {"train": len(rest.labels), "validation": len(validation.labels), "test": len(data.test.labels)},
        "input": {
            "shape": data.shape,
            **{name: values.flatten().tolist() for name, values in trainer.scaling._asdict().items()},
        },
        "settings": {**dataclasses.asdict(recipe), "seed": seed, "device": str(where)},
        "history": history,
    }
    runs.save(folder, model, metrics)
    print(f"validation accuracy {score.accuracy:.2%}, test accuracy {test.accuracy:.2%}, in {metrics['seconds']:.1f} s")
    print(f"Results are in {folder}. To see the curves, run:\ntensorboard --logdir {shlex.quote(str(folder))}")
    return metrics

"""One run, from its first step or its checkpoint to its results."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm

from torch_backprop import rules
from torch_backprop.inspection.monitoring import Monitor
from torch_backprop.training import board, ranks, runs
from torch_backprop.training.data.sets import Data, Split
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.evaluation import Evaluation
from torch_backprop.training.trainer import Trainer

LOG_EVERY = 20
MONITORED_STEPS = 40
SECONDS_BETWEEN_CHECKPOINTS = 30.0


class Run:
    """Every rank runs this. Only rank 0 has a writer and a monitor, and touches the folder."""

    def __init__(self, trainer: Trainer, data: Data, validation: Split, folder: Path) -> None:
        self.trainer, self.data, self.validation, self.folder = trainer, data, validation, folder
        self.is_first = ranks.number() == 0
        self.history: list[dict[str, float]] = []
        self.writer: Any = None
        self._monitor: Monitor | None = None
        self._monitor_every = max(trainer.steps // MONITORED_STEPS, LOG_EVERY)
        self._started, self._saved_at, self._saved_step = time.perf_counter(), 0.0, 0
        self._description = {
            "data": data.name,
            "source": data.source,
            "fingerprint": data.fingerprint,
            "classes": data.classes,
            "input": {"shape": data.shape, **{name: each.tolist() for name, each in trainer.scaling._asdict().items()}},
            "settings": trainer.settings.as_dict(),
        }

    def complete(self) -> tuple[dict[str, Any], Evaluation]:
        """Take the remaining steps, and test. Returns the metrics, and the scores on the validation split."""
        if saved := ranks.on_first(self._open_folder):
            self.trainer.load_state_dict(saved)
            self.history, self._saved_step = saved["history"], saved["step"]
            self._started -= saved["seconds"]
        if finished := ranks.on_first(lambda: runs.load_metrics(self.folder)):
            return finished, self.trainer.evaluate(self.validation)
        with contextlib.ExitStack() as stack:
            if self.is_first:  # purging hides what a stopped run logged after its checkpoint
                writer = SummaryWriter(str(self.folder), purge_step=self.trainer.step + 1 if saved else None)
                self.writer = stack.enter_context(writer)
                if self.trainer.estimator is None:
                    self._monitor = stack.enter_context(Monitor(self.trainer.model, writer, self._monitor_every))
                    self._monitor.step = self.trainer.step
            self._take_steps()
            validation, test = self.trainer.evaluate(self.validation), self._evaluate(self.data.test, "test")
            if self.is_first:
                board.log_evaluation(writer, test, self.data.test.images, self.data.classes, self.trainer.step)
                board.log_filters(writer, self.trainer.model, self.data.shape, self.trainer.step)
                board.log_settings(writer, {"data": self.data.name, **self.trainer.settings.as_dict()})
        return ranks.on_first(lambda: self._save_results(validation, test)), validation

    def _open_folder(self) -> dict[str, Any] | None:
        """The checkpoint to go on from. A new run writes one first of all, so it can be resumed whenever it stops."""
        self.folder.mkdir(exist_ok=True)
        runs.remove_partial_files(self.folder)
        if not (self.folder / runs.CHECKPOINT).exists():
            self._save()
            return None
        saved = runs.load_checkpoint(self.folder / runs.CHECKPOINT)
        if saved["fingerprint"] != self.data.fingerprint:
            raise TrainingError(f"{self.folder} was begun on {saved['data']}, and these images or classes differ")
        for name, value in self.trainer.settings.as_dict().items():
            if saved["settings"][name] != value:
                raise TrainingError(f"{self.folder} was begun with {name} {saved['settings'][name]}, not {value}")
        return saved

    def _take_steps(self) -> None:
        trainer, figures, since = self.trainer, [], time.perf_counter()
        trainer.model.train()
        bar = tqdm(total=trainer.steps, initial=trainer.step, unit="step", disable=not self.is_first)
        with bar, _deferred_interrupt() as interrupted:
            while trainer.step < trainer.steps:
                if self.is_first and trainer.step % self._monitor_every == 0:
                    self._log_angles()
                figures.append(trainer.take_step())
                bar.update()
                epoch, place = divmod(trainer.step, trainer.steps_per_epoch)
                stopping = interrupted.is_set()
                if place % LOG_EVERY and not stopping:
                    continue
                bar.set_description(f"epoch {epoch + bool(place)}/{trainer.recipe.epochs}", refresh=False)
                bar.set_postfix(self._log_steps(figures, time.perf_counter() - since), refresh=False)
                if not place:
                    result = self._evaluate(self.validation, "validation")
                    self.history.append(
                        {"epoch": epoch, "validation_loss": result.loss, "validation_accuracy": result.accuracy}
                    )
                overdue = time.perf_counter() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
                if self.is_first and (not place or overdue or stopping) and trainer.is_finite():
                    self._save()
                if stopping:
                    raise KeyboardInterrupt
                figures, since = [], time.perf_counter()

    def _log(self, values: dict[str, float]) -> None:
        for tag, value in values.items() if self.is_first else ():
            self.writer.add_scalar(tag, value, self.trainer.step)

    def _log_steps(self, figures: list[Tensor], seconds: float) -> dict[str, float]:
        ranks.add_up([means := torch.stack(figures).mean(0)])
        loss, accuracy = means.tolist()
        if not math.isfinite(loss):
            self._stop("the loss", loss)
        self._log({"loss/train": loss, "accuracy/train": accuracy, "learning_rate": self.trainer.lr})
        self._log({"throughput/images_per_second": len(figures) * self.trainer.recipe.batch_size / seconds})
        return {"loss": loss, "accuracy": accuracy}

    def _log_angles(self) -> None:
        trainer = self.trainer
        if trainer.rule or trainer.estimator:
            found = rules.angles(trainer.model, trainer.losses_on(trainer.next_batch()[0]), trainer.estimator)
            self._log({f"angle_to_gradient/{name}": each for name, each in found.items() if math.isfinite(each)})

    def _evaluate(self, split: Split, name: str) -> Evaluation:
        result = self.trainer.evaluate(split)
        if not math.isfinite(result.loss):
            self._stop(f"the {name} loss", result.loss)
        self._log({f"loss/{name}": result.loss, f"accuracy/{name}": result.accuracy})
        return result

    def _stop(self, what: str, value: float) -> NoReturn:
        cause = ""
        if self.is_first:
            with self._monitor or Monitor(self.trainer.model, self.writer) as monitor:
                self.trainer.losses_on(self.trainer.next_batch()[0])()  # for a fault that no step has met yet
            cause = next((f" {each}" for each in monitor.alerts if each.kind in ("forward", "backward")), "")
        raise TrainingError(
            f"{what} became {value} by step {self.trainer.step}.{cause} "
            f"{self.folder / runs.CHECKPOINT} keeps step {self._saved_step}. Try a lower --lr."
        )

    def _save(self) -> None:
        if self.writer is not None:
            self.writer.flush()  # so the curves have no gap after a kill
        progress = {"history": self.history, "seconds": time.perf_counter() - self._started}
        runs.save_checkpoint(self.folder, {**self._description, **progress, **self.trainer.state_dict()})
        self._saved_at, self._saved_step = time.perf_counter(), self.trainer.step

    def _save_results(self, validation: Evaluation, test: Evaluation) -> dict[str, Any]:
        splits = {"train": self.trainer.train, "validation": self.validation, "test": self.data.test}
        metrics = {
            "test_accuracy": test.accuracy,
            "test_loss": test.loss,
            "validation_accuracy": validation.accuracy,
            "seconds": time.perf_counter() - self._started,
            **{name: self._description[name] for name in ("data", "classes", "input")},
            "images": {name: len(split.labels) for name, split in splits.items()},
            "settings": {**self.trainer.settings.as_dict(), "device": str(self.trainer.device), "ranks": ranks.count()},
            "per_class": test.per_class(self.data.classes),
            "confusion_matrix": test.confusion().tolist(),
            "history": self.history,
        }
        runs.save_tensors(self.folder / runs.WEIGHTS, self.trainer.state_dict()["model"])
        runs.save_metrics(self.folder, metrics)  # last, because it marks the run as finished
        return metrics


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so the step can finish and be saved. Ranks could not agree on which step."""
    event = threading.Event()
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or ranks.count() > 1 or threading.current_thread() is not threading.main_thread():
        yield event
        return

    def note(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if event.is_set():
        raise KeyboardInterrupt

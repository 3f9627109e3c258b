"""A model in training: its steps, its scores, and all that a checkpoint must hold."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import torch_backprop as tb
from torch_backprop import rules
from torch_backprop.core import devices, private, widen
from torch_backprop.kernels import calibration
from torch_backprop.training import batches, ranks
from torch_backprop.training.data.sets import Split
from torch_backprop.training.errors import TrainingError
from torch_backprop.training.evaluation import Evaluation
from torch_backprop.training.models import Whitening
from torch_backprop.training.optimization.learning import RULES
from torch_backprop.training.optimization.muon import Muon
from torch_backprop.training.optimization.recipes import Recipe, Settings, share_of_peak


class Trainer:
    def __init__(self, model: nn.Module, train: Split, settings: Settings, device: torch.device) -> None:
        self.settings, self.recipe, self.device = settings, settings.values, device
        scaling = batches.Scaling.of(train.images)
        for layer in model.modules():
            if isinstance(layer, Whitening):
                layer.fit(scaling(batches.spread_sample(train.images, 2000)))
        self.model, self.train = model.to(device), train.to(device)
        self.scaling = batches.Scaling(*(each.to(device) for each in scaling))
        self.steps_per_epoch = batches.batch_count(len(train.labels), self.recipe.batch_size)
        self.step, self.steps = 0, self.recipe.epochs * self.steps_per_epoch
        self._epoch: tuple[int, batches.Epoch] | None = None

        method = RULES[settings.rule].method(settings.seed)
        self.estimator = method if isinstance(method, rules.Estimator) else None
        try:
            self.rule = tb.use_rule(model, method) if isinstance(method, rules.Rule) else None
        except ValueError as error:
            raise TrainingError(f"the rule {settings.rule} does not fit this model: {error}") from error
        self.optimizers = _optimizers(model, self.recipe)
        self._cross_entropy = (nn if settings.stock else tb.nn).functional.cross_entropy
        is_old = not devices.has_bfloat16(device)  # it gets float16, whose small gradients need scaling up
        self._half = torch.float16 if is_old else torch.bfloat16
        self._scaler = torch.GradScaler(device.type, enabled=settings.amp and is_old and self.estimator is None)
        is_shared = ranks.count() > 1 and self.estimator is None
        self._shared = nn.parallel.DistributedDataParallel(model) if is_shared else model

    @property
    def lr(self) -> float:
        return self.optimizers[0].param_groups[0]["lr"]

    def next_batch(self) -> tuple[Split, float]:
        """This rank's part of the step's batch, and the share of the batch that it is."""
        number, place = divmod(self.step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != number:
            self._epoch = number, batches.Epoch(self.train, self.recipe, self.settings.seed, number)
        whole = self._epoch[1].batches[place]
        mine = ranks.share(whole)
        return self._epoch[1].augmented(mine), len(mine) / len(whole)

    def _scores(self, model: nn.Module, images: Tensor) -> Tensor:
        try:
            with torch.autocast(self.device.type, self._half) if self.settings.amp else contextlib.nullcontext():
                return widen(model(self.scaling(images)))
        except ValueError as error:
            if len(images) > 1 or not model.training:
                raise
            raise TrainingError(f"one image is too few for this model, so raise --batch-size: {error}") from error

    def _losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self._cross_entropy(scores, labels, reduction="none", label_smoothing=self.recipe.label_smoothing)

    def losses_on(self, batch: Split) -> Callable[[], Tensor]:
        return lambda: self._losses(self._scores(self.model, batch.images), batch.labels)

    def fill_gradients(self) -> Tensor:
        """Returns this rank's part of the batch's loss and accuracy. Nothing here waits for a GPU."""
        seed = batches.seed_from(self.settings.seed, self.step, ranks.number())
        devices.seed(self.device, seed)
        batch, share = self.next_batch()
        self.model.zero_grad()
        scores = torch.empty(0)

        def losses() -> Tensor:
            nonlocal scores  # an estimator's last pass is the one without noise
            scores = self._scores(self._shared, batch.images)
            return self._losses(scores, batch.labels)

        if self.estimator is None:
            loss = losses().mean()
            self._scaler.scale(loss * (share * ranks.count())).backward()  # the ranks' gradients are averaged
        else:
            self.estimator.generator.manual_seed(seed + 1)
            loss = self.estimator(self.model, losses)
            ranks.add_up([each.grad.mul_(share) for each in self.model.parameters() if each.grad is not None])
        return torch.stack([loss.detach(), (scores.argmax(1) == batch.labels).float().mean()]) * share

    def take_step(self) -> Tensor:
        figures = self.fill_gradients()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * share_of_peak(self.step, self.steps, self.recipe.warm_up)
            self._scaler.step(optimizer)
        self._scaler.update()
        self.step += 1
        return figures

    @torch.no_grad()
    def evaluate(self, split: Split) -> Evaluation:
        """Each rank scores its own share, with rank 0's running statistics, and all get every score."""
        ranks.copy_from_first(list(self.model.buffers()))
        self.model.eval()
        parts = ranks.share(split.images).split(self.recipe.batch_size)
        scores = [self._scores(self.model, part.to(self.device)).cpu() for part in parts if len(part)]
        self.model.train()
        return Evaluation(torch.cat([part for each in ranks.gathered(scores) for part in each]), split.labels)

    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in self.model.parameters())

    def state_dict(self) -> dict[str, Any]:
        state = {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "rule": self.rule.state_dict() if self.rule else {},
            "scaler": self._scaler.state_dict(),
            "kernels": dict(calibration.choices),
        }
        return private.map_tensors(Tensor.cpu, state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        calibration.choices.update(state.get("kernels", {}))  # the first release stored none
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise TrainingError(f"the checkpoint is of another model: {error}") from error
        for optimizer, each in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(each)
        if self.rule:
            self.rule.load_state_dict(state["rule"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _optimizers(model: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    learned = [each for each in model.parameters() if each.requires_grad]
    filters = [each for each in learned if recipe.muon and each.dim() == 4]
    others = [each for each in learned if not (recipe.muon and each.dim() == 4)]
    adam = torch.optim.AdamW(others, recipe.lr, weight_decay=recipe.weight_decay, fused=True)
    return [adam, Muon(filters, recipe.lr * recipe.muon)] if filters else [adam]

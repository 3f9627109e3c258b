"""How good a model's scores are: overall, and for each class."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import Tensor


class Evaluation(NamedTuple):
    scores: Tensor  # (images, classes), before the softmax
    labels: Tensor

    @property
    def loss(self) -> float:
        return F.cross_entropy(self.scores.double(), self.labels).item()

    @property
    def accuracy(self) -> float:
        return (self.predicted == self.labels).sum().item() / len(self.labels)

    @property
    def predicted(self) -> Tensor:
        return self.scores.argmax(1)

    @property
    def probabilities(self) -> Tensor:
        return self.scores.double().softmax(1)

    def confusion(self) -> Any:
        """A row for each true class, and a column for each predicted one."""
        return metrics.confusion_matrix(self.labels, self.predicted, labels=range(self.scores.shape[1]))

    def per_class(self, classes: list[str]) -> dict[str, dict[str, float | None]]:
        """Each class against all the others. A figure that would divide by zero is None."""
        figures, probabilities, predicted = {}, self.probabilities.numpy(), self.predicted.numpy()
        for label, name in enumerate(classes):
            truth = self.labels.numpy() == label
            # The recall of "any other class" is the specificity.
            (_, precision), (specificity, recall), _, (others, images) = metrics.precision_recall_fscore_support(
                truth, predicted == label, labels=[False, True], average=None, zero_division=np.nan
            )
            auc = metrics.roc_auc_score(truth, probabilities[:, label]) if images and others else np.nan
            found = {"precision": precision, "recall": recall, "specificity": specificity, "auc": auc}
            figures[name] = {key: None if np.isnan(value) else float(value) for key, value in found.items()}
            figures[name]["images"] = int(images)
        return figures

    def worst_mistakes(self, most: int) -> list[int]:
        """The wrongly labelled images that give their true class the least probability."""
        order = F.cross_entropy(self.scores, self.labels, reduction="none").argsort(descending=True, stable=True)
        return order[(self.predicted != self.labels)[order]][:most].tolist()


def pooled(evaluations: list[Evaluation]) -> Evaluation:
    return Evaluation(*map(torch.cat, zip(*evaluations, strict=True)))

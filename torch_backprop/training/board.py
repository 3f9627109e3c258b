"""What a finished run shows in TensorBoard, beside its curves and the monitor's."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torch_backprop.inspection.text import as_markdown
from torch_backprop.training.evaluation import Evaluation

_MOST_NAMED, _MOST_COUNTED, _MOST_CURVES = 40, 15, 100


def log_evaluation(writer: SummaryWriter, result: Evaluation, images: Tensor, classes: list[str], step: int) -> None:
    per_class, probabilities = result.per_class(classes), result.probabilities
    columns = ["class", *per_class[classes[0]]]
    rows = [[as_markdown(name), *map(_cell, figures.values())] for name, figures in per_class.items()]
    writer.add_text("per_class", "\n".join(" | ".join(row) for row in [columns, ["---"] * len(columns), *rows]), step)
    for label, name in enumerate(classes[:_MOST_CURVES]):
        writer.add_pr_curve(f"precision_recall/{name}", result.labels == label, probabilities[:, label], step)

    def captioned(chosen: Sequence[int]) -> Figure:
        guesses, truths = ([classes[each[index]] for index in chosen] for each in (result.predicted, result.labels))
        captions = [
            f"{_short(guess)} {probabilities[index].max():.0%}" + ("" if guess == truth else f"\nis {_short(truth)}")
            for index, guess, truth in zip(chosen, guesses, truths, strict=True)
        ]
        return _gallery(images[list(chosen)] / 255, captions)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table has every name in full
        writer.add_figure("confusion_matrix", _confusion(result.confusion(), classes), step)
        writer.add_figure("predictions", captioned(range(0, len(images), max(len(images) // 18, 1))[:18]), step)
        if mistakes := result.worst_mistakes(18):
            writer.add_figure("worst_mistakes", captioned(mistakes), step)


def log_filters(writer: SummaryWriter, model: nn.Module, shape: tuple[int, int, int], step: int) -> None:
    """The first layer's weights as pictures, each scaled on its own about a grey 0."""
    first = next((layer.weight for layer in model.modules() if isinstance(layer, (nn.Conv2d, nn.Linear))), None)
    if first is not None and first.shape[1] == (shape[0] if first.dim() == 4 else math.prod(shape)):
        filters = first.detach()[:36].float().cpu()
        filters = filters if filters.dim() == 4 else filters.view(-1, *shape)
        peaks = filters.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
        writer.add_figure("first_layer_filters", _gallery(filters / peaks / 2 + 0.5, None), step)


def log_settings(writer: Any, settings: dict[str, object]) -> None:
    """For the HParams tab. `add_hparams` would put them in a second run."""
    given = {name: value for name, value in settings.items() if value is not None}
    for summary in hparams(given, dict.fromkeys(["accuracy/validation", "accuracy/test"], 0.0)):
        writer.file_writer.add_summary(summary)


def _cell(value: float | None) -> str:
    return "n/a" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"


def _short(name: str) -> str:
    return name if len(name) <= 14 else f"{name[:13]}…"


def _gallery(images: Tensor, captions: list[str] | None) -> Figure:
    rows = math.ceil(len(images) / 6)
    figure = Figure(figsize=(7, rows * (1.5 if captions else 1.15)), layout="constrained")
    for place, image in enumerate(images):
        axes = figure.add_subplot(rows, 6, place + 1)
        axes.imshow(image.permute(1, 2, 0).squeeze(2), cmap="gray", vmin=0, vmax=1)
        axes.axis("off")
        if captions:  # a class name is text, even with $ in it
            colour = "crimson" if "\n" in captions[place] else "black"
            axes.set_title(captions[place], color=colour, fontsize=9, parse_math=False)
    return figure


def _confusion(counts: Any, classes: list[str]) -> Figure:
    figure = Figure(figsize=(6.5, 6), layout="constrained")
    axes, shares = figure.add_subplot(), counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_NAMED:
        places, names = range(len(classes)), [_short(name) for name in classes]
        axes.set_xticks(places, names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(places, names, parse_math=False)
    for row, column in zip(*counts.nonzero(), strict=True) if len(classes) <= _MOST_COUNTED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=9)
    return figure

"""What a run writes to TensorBoard, beyond plain numbers."""

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from torch_backprop.training.data import Split


def log_gradient_norms(writer: SummaryWriter, model: torch.nn.Module, step: int) -> None:
    for name, layer in model.named_modules():
        gradients = [parameter.grad for parameter in layer.parameters(recurse=False) if parameter.grad is not None]
        if gradients:
            writer.add_scalar(f"gradient_norm/{name or 'model'}", torch.nn.utils.get_total_norm(gradients), step)


def log_histograms(writer: SummaryWriter, model: torch.nn.Module, step: int) -> None:
    for name, parameter in model.named_parameters():
        writer.add_histogram(f"weights/{name}", parameter, step)
        if parameter.grad is not None:
            writer.add_histogram(f"gradients/{name}", parameter.grad, step)


def log_predictions(writer: SummaryWriter, split: Split, predicted: Tensor, classes: list[str], step: int) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    shown = torch.arange(0, len(predicted), max(len(predicted) // 16, 1))[:16].tolist()
    for place, index in enumerate(shown, start=1):
        axes = figure.add_subplot(2, 8, place)
        axes.imshow(split.images[index].permute(1, 2, 0).squeeze(2).cpu(), cmap="gray", vmin=0, vmax=255)
        guess, truth = classes[predicted[index]], classes[split.labels[index]]
        title, colour = (guess, "black") if guess == truth else (f"{guess}\n(is {truth})", "crimson")
        axes.set_title(title, color=colour, fontsize=9, parse_math=False)  # a class name is text, even with $ in it
        axes.axis("off")
    writer.add_figure("predictions", figure, step)

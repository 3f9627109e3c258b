"""The models that the command line offers, written in PyTorch's own layers."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.conversion import convert
from torch_backprop.training.errors import TrainingError

Shape = tuple[int, int, int]


def linear(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def mlp(shape: Shape, classes: int) -> nn.Module:
    width = min(2 * math.prod(shape), 512)
    hidden = [nn.Linear(math.prod(shape), width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, classes))


def cnn(shape: Shape, classes: int) -> nn.Module:
    return _narrow_cnn(shape, classes) if shape[0] == 1 else _whitened_cnn(shape, classes, (64, 128, 192))


def _narrow_cnn(shape: Shape, classes: int) -> nn.Module:
    """For grey images. Its head sees where each feature is, which matters in writing."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for stage in (16,), (32, 32), (64,):
        for outputs in stage:
            layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
            channels = outputs
        if min(height, width) >= 4:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            height, width = math.ceil(height / 2), math.ceil(width / 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(channels * height * width, classes))


class Whitening(nn.Conv2d):
    """Fixed filters that decorrelate 2x2 patches. Each comes in both signs, so a rectifier after it loses nothing."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 8 * channels, 2, bias=False)
        self.requires_grad_(False)

    def fit(self, images: Tensor) -> None:
        patches = F.unfold(F.pad(images, (0, 1, 0, 1), "replicate"), 2).transpose(0, 1).flatten(1).double()
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (directions / (variances + 5e-4).sqrt()).T
        self.weight.copy_(torch.cat([filters, -filters]).view_as(self.weight))


def _near_identity(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    layer.weight.detach().add_(nn.init.dirac_(torch.empty_like(layer.weight)))
    return layer


def _whitened_cnn(shape: Shape, classes: int, widths: tuple[int, ...]) -> nn.Module:
    """After airbench (Jordan, 2024). Pooling comes before the norm, which leaves that a quarter of the work."""
    layers = [nn.ReplicationPad2d((0, 1, 0, 1)), Whitening(shape[0]), nn.GELU()]
    channels, side = 8 * shape[0], min(shape[1:])
    for width in widths:
        layers += [_near_identity(channels, width), nn.MaxPool2d(2) if side >= 4 else nn.Identity()]
        layers += [nn.BatchNorm2d(width, momentum=0.3), nn.GELU()]
        layers += [_near_identity(width, width), nn.BatchNorm2d(width, momentum=0.3), nn.GELU()]
        channels, side = width, side // 2
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def resnet18(shape: Shape, classes: int) -> nn.Module:
    """torchvision's, with the usual stem for small images."""
    import torchvision

    model = torchvision.models.resnet18(num_classes=classes)
    model.conv1, model.maxpool = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False), nn.Identity()
    return model


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
    "wide-cnn": functools.partial(_whitened_cnn, widths=(128, 384, 512)),
    "resnet18": resnet18,
}


def build_model(
    name: str, shape: Shape, classes: int, *, stock: bool = False, activation: type[nn.Module] | None = None
) -> nn.Module:
    """One of `MODELS`, for images of this (channels, height, width). It is converted, unless `stock`."""
    if name not in MODELS:
        raise TrainingError(f"there is no model {name!r}: choose from {', '.join(MODELS)}")
    model = MODELS[name](shape, classes)
    for path, layer in list(model.named_modules()):
        if activation is not None and isinstance(layer, (nn.ReLU, nn.GELU)):
            model.set_submodule(path, activation())
    return model if stock else convert(model)

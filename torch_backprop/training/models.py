"""The models that the command line offers."""

import math

import torch

from torch_backprop import nn
from torch_backprop.conversion import convert
from torch_backprop.training.errors import TrainingError

Shape = tuple[int, int, int]


def linear(shape: Shape, classes: int) -> torch.nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def mlp(shape: Shape, classes: int) -> torch.nn.Module:
    width = min(2 * math.prod(shape), 512)
    hidden = [nn.Linear(math.prod(shape), width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, classes))


def _convolution(inputs: int, outputs: int) -> list[torch.nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def cnn(shape: Shape, classes: int) -> torch.nn.Module:
    """Three stages, each halving the image. Grey images get a narrower net."""
    channels, height, width = shape
    stages = [(16,), (32, 32), (64,)] if channels == 1 else [(32, 64), (128, 128), (256, 256)]
    layers: list[torch.nn.Module] = []
    for stage in stages:
        for outputs in stage:
            layers += _convolution(channels, outputs)
            channels = outputs
        if min(height, width) >= 4:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            height, width = math.ceil(height / 2), math.ceil(width / 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(channels * height * width, classes))


def resnet18(shape: Shape, classes: int) -> torch.nn.Module:
    """torchvision's, with the usual stem for small images."""
    import torchvision

    model = torchvision.models.resnet18(num_classes=classes)
    model.conv1, model.maxpool = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False), nn.Identity()
    return model


MODELS = {build.__name__: build for build in (linear, mlp, cnn, resnet18)}


def build_model(name: str, shape: Shape, classes: int) -> torch.nn.Module:
    """One of `MODELS`, for images of this (channels, height, width)."""
    if name not in MODELS:
        raise TrainingError(f"there is no model {name!r}: choose from {', '.join(MODELS)}")
    return convert(MODELS[name](shape, classes))

"""Train a VGG-style CNN on CIFAR-10, or on a folder of colour images: python examples/cifar10.py [FOLDER]"""

import argparse

import torch

from torch_backprop import nn
from torch_backprop.training import load, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", nargs="?", default="cifar10")
parser.add_argument("--data", default="data", help="where CIFAR-10 is kept, or downloaded to")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--out")
options = parser.parse_args()


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


data = load(options.dataset, options.data)
torch.manual_seed(0)
model = nn.Sequential(
    block(3, 32),
    block(32, 64),
    nn.MaxPool2d(2),
    block(64, 128),
    block(128, 128),
    nn.MaxPool2d(2),
    block(128, 256),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(256, len(data.classes)),
)
train(model, data, options.out, epochs=options.epochs)

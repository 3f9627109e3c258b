"""Train a small CNN on MNIST: python examples/mnist.py [--data DIR]"""

import argparse

import torch

from torch_backprop import nn
from torch_backprop.training import load, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="data", help="where MNIST is kept, or downloaded to")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out")
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3, padding=1, bias=False),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(32 * 7 * 7, 10),
)
train(model, load("mnist", options.data), options.out, epochs=options.epochs)

"""The six training steps that the speed and memory goals are stated on, in stock PyTorch.

Each builder returns (model, inputs, targets). A step is
``cross_entropy(model(inputs), targets).backward()`` in float32 and train mode.
"""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

Workload = tuple[nn.Module, Tensor, Tensor | None]


def mlp() -> Workload:
    hidden = [(784, 1024), (1024, 1024)]
    layers = [m for i, o in hidden for m in (nn.Linear(i, o), nn.ReLU(), nn.Dropout(0.2))]
    return nn.Sequential(*layers, nn.Linear(1024, 10)), torch.randn(256, 784), torch.randint(10, (256,))


class MnistCnn(nn.Module):
    """Written the way tutorials write it: activations and pooling are functional calls."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.hidden, self.scores = nn.Linear(64 * 12 * 12, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.second(F.relu(self.first(x)))), 2)
        x = F.dropout(x, 0.25, self.training).view(len(x), -1)
        return self.scores(F.dropout(F.relu(self.hidden(x)), 0.5, self.training))


def mnist_cnn() -> Workload:
    return MnistCnn(), torch.randn(128, 1, 28, 28), torch.randint(10, (128,))


def vgg() -> Workload:
    def block(i: int, o: int) -> list[nn.Module]:
        return [nn.Conv2d(i, o, 3, padding=1, bias=False), nn.BatchNorm2d(o), nn.ReLU()]

    stages = [(3, 64), (64, 128), (128, 256)]
    layers = [m for i, o in stages for m in (*block(i, o), *block(o, o), nn.MaxPool2d(2))]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 10))
    return model, torch.randn(128, 3, 32, 32), torch.randint(10, (128,))


def resnet18() -> Workload:
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model, torch.randn(128, 3, 32, 32), torch.randint(10, (128,))


def transformer() -> Workload:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(4096, 256), encoder, nn.Flatten(0, 1), nn.Linear(256, 4096))
    return model, torch.randint(4096, (16, 128)), torch.randint(4096, (16 * 128,))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.scores = nn.Embedding(256, 128), nn.Linear(256, 256)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scores(self.lstm(self.embed(tokens))[0]).flatten(0, 1)


def lstm() -> Workload:
    return Tagger(), torch.randint(256, (64, 64)), torch.randint(256, (64 * 64,))


def residual(blocks: int) -> Workload:
    """One unbroken chain of residual blocks, for showing how cost grows with depth."""
    body = [torchvision.models.resnet.BasicBlock(32, 32) for _ in range(blocks)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), *body, *head)
    return model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def placed(workload: Workload, device: str, batches: int = 1) -> Workload:
    """On the device, with a batch this many times as large."""
    model, x, targets = workload
    if targets is None:  # x holds several tensors of the batch, one after another
        return model.to(device), torch.cat([x] * batches, 1).to(device), None
    return model.to(device), torch.cat([x] * batches).to(device), torch.cat([targets] * batches).to(device)


WORKLOADS = {build.__name__: build for build in (mlp, mnist_cnn, vgg, resnet18, transformer, lstm)}
